"""Finding and reading the checkpoint of a fit, in any format version."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dasknewton.data import Source
from dasknewton.encoding import STANDARD_SPEC
from dasknewton.locations import Location
from dasknewton.model import Model
from dasknewton.runtime.snapshot import Snapshot, parse_layout
from dasknewton.session import Session
from dasknewton.solver import fingerprint, format_v1
from dasknewton.solver.checkpoint import Checkpoint, LoopProgress
from dasknewton.solver.convergence import ConvergenceMonitor
from dasknewton.solver.ensemble.member_steps import MemberState
from dasknewton.solver.ensemble.stacked_group import GroupState
from dasknewton.solver.ensemble.trainer import GroupSlot
from dasknewton.solver.line_search import LineSearchState
from dasknewton.solver.network_trainer import NetworkState
from dasknewton.solver.objective import Objective
from dasknewton.solver.settings import Settings
from dasknewton.solver.state import KroneckerState, Restart, TrainingState
from dasknewton.solver.statistics import compute_digest
from dasknewton.solver.step import MomentumState

# The names of these classes and of their fields are part of the checkpoint format.
_RECORD_TYPES = (
    ConvergenceMonitor,
    GroupSlot,
    GroupState,
    KroneckerState,
    LineSearchState,
    MemberState,
    MomentumState,
    NetworkState,
    Objective,
    Restart,
    TrainingState,
)


class SavedState(NamedTuple):
    snapshot: Snapshot[Any]
    progress: LoopProgress


def find_checkpoint(
    session: Session,
    directory: Location,
    settings: Settings,
    seed: int | None,
    warm_start: Model | None,
    sources: list[Source],
) -> tuple[Checkpoint, Settings]:
    """Return the fit's checkpoint in `directory`, which need not exist, and the settings that it is trained with."""
    identity = seed, warm_start, [(compute_digest(session, source), source.schema) for source in sources]
    if settings.n_estimators in (None, 1) and settings.encoding in (None, STANDARD_SPEC):
        released = replace(
            settings,
            n_estimators=1,
            hidden_layer_sizes=settings.single_layer_sizes,
            encoding=STANDARD_SPEC,
            counts_effective_rows=False,
        )
        name = format_v1.compute_checkpoint_name(
            released, seed, warm_start, format_v1.describe_sources(session, sources, identity[2])
        )
        if (checkpoint := Checkpoint(directory, name)).exists():
            return checkpoint, released
    return Checkpoint(directory, fingerprint.compute_checkpoint_name(settings, *identity)), settings


def read_saved_state(checkpoint: Checkpoint) -> SavedState | None:
    if (manifest := checkpoint.read_manifest()) is None:
        return None
    open_part = partial(checkpoint.open_part, manifest["generation"])
    if manifest["version"] == 1:
        return SavedState(*format_v1.read_snapshot(manifest, open_part))
    layout = parse_layout(manifest["snapshot"]["layout"], {record.__name__: record for record in _RECORD_TYPES})
    worker_indices = manifest["snapshot"]["worker_indices"]
    snapshot = Snapshot(layout, list(map(open_part, range(len(worker_indices)))), worker_indices)
    return SavedState(snapshot, LoopProgress(**manifest["progress"]))
