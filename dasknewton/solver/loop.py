"""The training loop: rounds of iterations, with callbacks, snapshots and recovery from lost workers between them."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from dasknewton import config
from dasknewton.model import Model
from dasknewton.runtime import WorkersLost
from dasknewton.runtime.compilation import list_blocks
from dasknewton.runtime.snapshot import Snapshot
from dasknewton.session import Session
from dasknewton.solver.checkpoint import Checkpoint, LoopProgress
from dasknewton.solver.state import Record

INTERRUPTED = "interrupted: the model is the best so far"
_MAX_SNAPSHOT_TIME_FRACTION = 0.05

type BlockReader = Callable[[Any], Iterable[Any]]  # returns the values of the blocks of a part of the state


@dataclass(frozen=True)
class Event:
    """The argument of a callback, after each round. `model()` fetches the current weights."""

    records: list[Record]
    iteration: int
    max_iter: int
    fraction: float  # of the budget, by iterations or by time
    score_name: str
    validation_rows: str | None
    model: Callable[[], Model]


class TrainingResult(NamedTuple):
    model: Model
    best_iteration: int | None  # by validation loss
    out_of_fold_score: float | None = None


class Trainer[S](Protocol):
    """What the loop trains. Its state `S` is a pytree of handles and numbers, which a snapshot stores."""

    step_count: int
    round_length: int
    score_name: str
    validation_name: str | None
    has_large_state: bool  # The client holds only one block of the state at a time.

    def attach_session(self, session: Session) -> None:
        """Use the session's current runtime from now on."""

    def init_state(self) -> S: ...

    def run_round(self, state: S, iterations: range) -> tuple[S, list[Record]]: ...

    def get_stop_reason(self, state: S, iteration: int) -> str | None: ...

    def finish_training(self, state: S, last_record: Record) -> S:
        """Validate the final weights if the last round did not, and add the scores to `last_record`."""

    def build_result(self, state: S, read_blocks: BlockReader) -> TrainingResult: ...

    def build_current_model(self, state: S, read_blocks: BlockReader) -> Model: ...


class Outcome(NamedTuple):
    result: TrainingResult
    progress: LoopProgress
    stop_reason: str


class TrainingLoop[S]:
    """`snapshot` is the state at `progress`, or None at the start of a fit."""

    def __init__(
        self,
        session: Session,
        trainer: Trainer[S],
        callbacks: Sequence[Callable[[Event], Any]],
        max_time: float | None,
        checkpoint: Checkpoint | None,
        snapshot: Snapshot[S] | None,
        progress: LoopProgress,
    ) -> None:
        self._session, self._trainer, self._callbacks, self._checkpoint = session, trainer, callbacks, checkpoint
        self._snapshot, self._snapshot_progress, self._max_time = snapshot, progress, max_time or math.inf
        self._latest: tuple[S, LoopProgress] | None = None  # after the last complete round
        self._reported_iteration = 0
        self._start_time = time.perf_counter() - progress.seconds
        self._snapshot_seconds = config.get_snapshot_seconds()
        self._next_snapshot_time = time.perf_counter() + self._snapshot_seconds
        self._spill: Checkpoint | None = None

    def run_training(self) -> Outcome:
        """On `KeyboardInterrupt`, return the best model so far if a round has finished."""
        try:
            while not (outcome := self._session.run_with_retries(self._run_from_snapshot)):
                self._session.discard_runtime()
            return outcome
        except KeyboardInterrupt:
            if outcome := self._recover_best_model():
                return outcome
            raise

    def _run_from_snapshot(self) -> Outcome | None:
        """Train on the current workers until the end, or until new workers have joined, which returns None."""
        self._latest, runtime, trainer = None, self._session.runtime, self._trainer
        trainer.attach_session(self._session)
        state = self._snapshot.restore_state(runtime) if self._snapshot else trainer.init_state()
        progress = self._snapshot_progress
        while not (stop_reason := self._get_stop_reason(state, progress)):
            iterations = range(progress.iteration, min(progress.iteration + trainer.round_length, trainer.step_count))
            state, records = trainer.run_round(state, iterations)
            progress = _append_records(progress, records, time.perf_counter() - self._start_time)
            self._latest = state, progress
            if self._report_round(state, progress, progress.history[-len(records) :]):
                stop_reason = "callback: it returned True"
                break
            is_due = time.perf_counter() >= self._next_snapshot_time and progress.iteration < trainer.step_count
            if is_due and (runtime.is_remote or self._checkpoint):
                start_time = time.perf_counter()
                snapshot = self._take_snapshot(state, progress)
                if runtime.has_new_workers():
                    return None
                if runtime.is_remote:  # The scheduler can then forget the tasks that computed the state.
                    self._latest = (state := snapshot.restore_state(runtime)), progress
                self._schedule_snapshot(time.perf_counter() - start_time)
        state = trainer.finish_training(state, progress.history[-1])
        return Outcome(trainer.build_result(state, self._gather_blocks), progress, stop_reason)

    def _get_stop_reason(self, state: S, progress: LoopProgress) -> str | None:
        step_count = self._trainer.step_count
        if reason := self._trainer.get_stop_reason(state, progress.iteration):
            return reason
        if progress.iteration >= step_count:
            return f"budget: all {step_count} iterations are done; max_epochs or max_iter sets how many"
        if progress.seconds >= self._max_time:
            return (
                f"max_time: stopped at iteration {progress.iteration} of {step_count}. Steps shorten towards the end "
                "of the budget, so a max_epochs that fits the time gives a better model"
            )
        return None

    def _report_round(self, state: S, progress: LoopProgress, records: list[Record]) -> bool:
        """Report a round unless it repeats one after a lost worker. Return whether a callback requested a stop."""
        if progress.iteration <= self._reported_iteration:
            return False
        self._reported_iteration, self._session.retry_count, trainer = progress.iteration, 0, self._trainer
        self._session.runtime.publish_records(records)
        event = Event(
            records,
            progress.iteration,
            trainer.step_count,
            max(progress.iteration / trainer.step_count, min(progress.seconds / self._max_time, 1.0)),
            trainer.score_name,
            trainer.validation_name,
            partial(trainer.build_current_model, state, self._gather_blocks),
        )
        results = [callback(event) for callback in self._callbacks]
        return any(isinstance(result, bool | np.bool_) and result for result in results)

    def _take_snapshot(self, state: S, progress: LoopProgress) -> Snapshot[S]:
        take_snapshot, snapshot = partial(Snapshot.from_state, self._session.runtime, state), None
        if self._checkpoint:
            try:
                snapshot = self._checkpoint.write_snapshot(take_snapshot, progress)
            except ConnectionError:
                raise
            except OSError as error:
                self._session.log_message(
                    f"could not write the checkpoint ({error}); training continues with the last one"
                )
        if snapshot is None and self._trainer.has_large_state:
            self._spill = self._spill or Checkpoint(self._session.create_temporary_directory(), "snapshot")
            snapshot = self._spill.write_snapshot(take_snapshot, progress)
        self._snapshot, self._snapshot_progress = snapshot or take_snapshot(), progress
        return self._snapshot

    def _schedule_snapshot(self, last_duration: float) -> None:
        interval = self._snapshot_seconds and max(self._snapshot_seconds, last_duration / _MAX_SNAPSHOT_TIME_FRACTION)
        self._next_snapshot_time = time.perf_counter() + interval

    def _gather_blocks(self, subtree: Any) -> Iterable[Any]:
        gather, blocks = self._session.runtime.gather_values, list_blocks(subtree)
        return (gather([block])[0] for block in blocks) if self._trainer.has_large_state else gather(blocks)

    def _recover_best_model(self) -> Outcome | None:
        if self._latest:
            with suppress(WorkersLost, ConnectionError):  # The interrupt may have reached the workers too.
                self._session.prepare_exit()
                state, progress = self._latest
                if self._checkpoint:
                    self._take_snapshot(state, progress)
                return Outcome(self._trainer.build_result(state, self._gather_blocks), progress, INTERRUPTED)
        if self._snapshot is None:
            return None
        result = self._trainer.build_result(self._snapshot.layout, self._snapshot.read_blocks)
        return Outcome(result, self._snapshot_progress, INTERRUPTED)


def _append_records(progress: LoopProgress, records: list[Record], seconds: float) -> LoopProgress:
    """Number the records of a round, and interpolate their times up to `seconds`."""
    seconds_per_step = (seconds - progress.seconds) / len(records)
    numbered = [
        {"iteration": progress.iteration + count, "seconds": progress.seconds + count * seconds_per_step} | record
        for count, record in enumerate(records, 1)
    ]
    return replace(
        progress, iteration=progress.iteration + len(records), seconds=seconds, history=progress.history + numbered
    )
