"""The names and variables of format 1 checkpoints."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.tokenize import tokenize

from dasknewton.data import Rows, Schema, Source
from dasknewton.kernels.spectrum import PRODUCT_EIGENVALUES
from dasknewton.model import Model
from dasknewton.runtime.compilation import BlockArray, replace_blocks
from dasknewton.runtime.snapshot import PartEntry, PartReader, Snapshot
from dasknewton.session import Session
from dasknewton.solver.checkpoint import LoopProgress
from dasknewton.solver.convergence import ConvergenceMonitor
from dasknewton.solver.kronecker import Kronecker
from dasknewton.solver.line_search import CG_SAMPLE, LineSearch, LineSearchState
from dasknewton.solver.network_trainer import NetworkState
from dasknewton.solver.settings import Settings, serialize_parameter
from dasknewton.solver.state import KroneckerState, Restart, TrainingState
from dasknewton.solver.statistics import compute_digest
from dasknewton.solver.step import MomentumState

# A name hashes these values by position.
_SETTINGS = (
    "task hidden_layer_sizes method step init split activation loss C scale max_iter max_epochs max_time "
    "validation_fraction class_weight dtype"
)
_SCHEMA_KEYS = (
    "n_features task classes n_targets flat_target sparse columns named labels weight header missing_values options"
)
_COLUMN_KEYS = "name kind categories date_format"


def compute_checkpoint_name(
    settings: Settings, seed: int | None, warm_start: Model | None, sources: Sequence[tuple[str, Schema]]
) -> str:
    if isinstance(settings.method, Kronecker) and isinstance(rule := settings.step, LineSearch):
        # The default sample is named as 0.2 for every method, so an explicit 0.2 has the name of None.
        swapped: dict[float | None, float | None] = {None: CG_SAMPLE, CG_SAMPLE: None}
        settings = replace(settings, step=replace(rule, sample=swapped.get(rule.sample, rule.sample)))
    settings = replace(settings, max_time=None)
    description: list[Any] = [seed, [_describe_value(getattr(settings, name)) for name in _SETTINGS.split()]]
    if warm_start is not None:
        description.append([tokenize(block) for block in warm_start.members[0].iterate_blocks()])
    description += [[digest, _describe_schema(schema)] for digest, schema in sources]
    return f"fit-{hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]}"


def describe_sources(
    session: Session, sources: Sequence[Source], descriptions: Sequence[tuple[str, Schema]]
) -> list[tuple[str, Schema]]:
    """Return `descriptions` with the digests of format 1, which numbered a frame's rare values by first occurrence."""
    results = []
    for source, (digest, schema) in zip(sources, descriptions, strict=True):
        blocks = [block for block in source.blocks if isinstance(block, Rows)]
        if blocks and any(source.rare.values()):
            columns = {index: np.concatenate([block.x[:, index] for block in blocks]) for index in source.rare}
            orders = {index: pd.Index(pd.unique(codes[codes <= -2])) for index, codes in columns.items()}
            digest = compute_digest(session, replace(source, select=partial(_renumber_block, source.select, orders)))
        results.append((digest, schema))
    return results


def _renumber_block(select: Callable[[Rows, int], Rows], orders: dict[int, pd.Index], rows: Rows, index: int) -> Rows:
    x = rows.x.copy()
    for column_index, order in orders.items():
        is_rare = x[:, column_index] <= -2
        x[is_rare, column_index] = -2 - order.get_indexer(x[is_rare, column_index])
    return select(rows._replace(x=x), index)


def read_snapshot(
    manifest: dict[str, Any], open_part: Callable[[int], PartReader]
) -> tuple[Snapshot[NetworkState], LoopProgress]:
    saved, worker_indices = manifest["progress"], manifest["snapshot"]["seats"]
    variables = {name: _parse_variable(tree) for name, tree in manifest["snapshot"]["layout"].items()}
    snapshot: Snapshot[Any] = Snapshot(variables, list(map(open_part, range(len(worker_indices)))), worker_indices)

    def read_scalar(name: str) -> Any:
        return next(snapshot.read_blocks(variables[name]))

    def fill_missing_vector(name: str) -> Any:  # None stands for a vector of zeros.
        if read_scalar(name) is not None:
            return variables[name]
        return replace_blocks(variables[name], map(np.zeros_like, snapshot.read_blocks(variables["weights"])))

    rule_state: MomentumState | LineSearchState
    if "velocity" in variables:
        spectrum = np.zeros_like(PRODUCT_EIGENVALUES) if (spectrum := read_scalar("spectrum")) is None else spectrum
        first_loss, smoothed_loss = read_scalar("recent") or (np.nan, 0.0)
        rule_state = MomentumState(
            fill_missing_vector("velocity"), first_loss, smoothed_loss, read_scalar("ridge"), spectrum
        )
    else:
        rule_state = LineSearchState(
            fill_missing_vector("previous"), None, saved["memory"]["damping"], saved["memory"]["failures"]
        )
    curvature = (
        KroneckerState(variables["factors"][0], variables["factors"][1], variables["inverses"])
        if "factors" in variables
        else None
    )
    restart = Restart(saved["iteration"] if saved["memory"].get("fresh") else 0, saved["rollbacks"])
    monitor_keys = "first_loss", "lowest_loss", "best_iteration", "best_loss", "checks_overfit"
    monitor = ConvergenceMonitor(restart, *(saved[key] for key in monitor_keys))
    training = TrainingState(variables["weights"], read_scalar("decay"), rule_state, curvature)
    layout = NetworkState(training, variables["safe"], variables["best"], monitor)
    return replace(snapshot, layout=layout), LoopProgress(
        saved["seed"], saved["iteration"], saved["seconds"], saved["history"]
    )


def _parse_variable(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_parse_variable, tree))
    return BlockArray(tuple(map(tuple, tree["chunks"])), [PartEntry(*entry) for entry in tree["items"]])


def _describe_value(value: Any) -> Any:
    try:
        return serialize_parameter(value)
    except TypeError:
        return tokenize(value)


def _describe_schema(schema: Schema) -> dict[str, Any]:
    def select_keys(fields: dict[str, Any], keys: str) -> dict[str, Any]:
        return {key: fields.get(key) for key in keys.split()}

    saved = select_keys(schema.to_json(), _SCHEMA_KEYS)
    return saved | {"columns": [select_keys(column, _COLUMN_KEYS) for column in saved["columns"]]}
