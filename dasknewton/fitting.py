"""A whole fit: the checkpoint, the statistics, the memory check, and signals and progress around the training loop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import dask
import numpy as np

from dasknewton.data import Source
from dasknewton.locations import Location, redact_credentials
from dasknewton.model import Model
from dasknewton.progress import Progress
from dasknewton.session import Session
from dasknewton.solver.checkpoint import LoopProgress
from dasknewton.solver.ensemble.cost import check_ensemble_memory
from dasknewton.solver.ensemble.problem import EnsembleProblem
from dasknewton.solver.ensemble.trainer import EnsembleTrainer
from dasknewton.solver.loop import Event, Outcome, Trainer, TrainingLoop
from dasknewton.solver.memory import check_memory
from dasknewton.solver.network_trainer import NetworkTrainer
from dasknewton.solver.preparation import list_workloads, prepare_problem
from dasknewton.solver.problem import NetworkProblem
from dasknewton.solver.resumption import find_checkpoint, read_saved_state
from dasknewton.solver.settings import Settings

_AUTO_PROGRESS_DELAY = 3.0


class FitResult(NamedTuple):
    outcome: Outcome
    validation_name: str | None
    checkpoint_location: str | None


def fit_model(
    settings: Settings,
    source: Source,
    validation: Source | None,
    *,
    seed: int | None,
    warm_start: Model | None,
    checkpoint_directory: Location | None,
    callbacks: Sequence[Callable[[Event], Any]],
    verbose: bool | str,
) -> FitResult:
    if dask.config.get("array.query-planning", False):
        raise ValueError("the Dask setting array.query-planning must be False, since dasknewton builds its own graphs")
    with ExitStack() as stack:
        stack.enter_context(_treat_sigterm_as_interrupt())
        display = stack.enter_context(Progress(_AUTO_PROGRESS_DELAY if verbose == "auto" else 0.0))
        stack.enter_context(_add_resume_advice(checkpoint_directory))
        session = stack.enter_context(Session(display.log_message))
        source, validation = session.spill_source(source), validation and session.spill_source(validation)

        checkpoint, snapshot = None, None
        progress = LoopProgress(int(np.random.default_rng().integers(1 << 62)) if seed is None else seed)
        if checkpoint_directory is not None:
            identity = checkpoint_directory, settings, seed, warm_start, [source, *filter(None, [validation])]
            checkpoint, settings = session.run_with_retries(lambda: find_checkpoint(session, *identity))
            if saved := read_saved_state(stack.enter_context(checkpoint)):
                snapshot, progress = saved
                session.log_message(
                    f"resuming from iteration {progress.iteration} of the checkpoint {checkpoint.display_name}"
                )

        arguments = session, settings, source, validation, progress.seed, warm_start
        trainer = session.run_with_retries(lambda: _create_trainer(session, prepare_problem(*arguments)))
        callbacks = [*callbacks, display] if verbose else callbacks
        outcome = TrainingLoop(
            session, trainer, callbacks, settings.max_time, checkpoint, snapshot, progress
        ).run_training()
        return FitResult(outcome, trainer.validation_name, checkpoint.location if checkpoint else None)


def _create_trainer(session: Session, problem: NetworkProblem | EnsembleProblem) -> Trainer[Any]:
    workloads = list_workloads(problem)
    if isinstance(problem, NetworkProblem):
        check_memory(workloads[0], session.runtime)
        return NetworkTrainer(problem)
    check_ensemble_memory(workloads, problem.groups, problem.is_stacked, session.runtime)
    return EnsembleTrainer(problem)


@contextmanager
def _add_resume_advice(checkpoint_directory: Location | None) -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        advice = (
            f"To resume from {redact_credentials(checkpoint_directory)}, run the same fit again on a working cluster."
            if checkpoint_directory
            else "This fit had no checkpoint; with checkpoint=DIR, running it again would resume it."
        )
        raise ConnectionError(f"{error} {advice}") from error


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """SIGTERM, which a batch queue sends, keeps the best model as Ctrl-C does. A caller's handler is not replaced."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
