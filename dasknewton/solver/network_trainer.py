"""Rounds of training for one network, with rollback and selection of the best weights."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dasknewton.graphs.ops import Vector
from dasknewton.graphs.placement import Placement
from dasknewton.graphs.sampling import derive_seed
from dasknewton.model import Model
from dasknewton.model.member import strip_fold_statistics
from dasknewton.model.weights import requires_weight_store
from dasknewton.runtime import Executor
from dasknewton.session import Session
from dasknewton.solver.convergence import ConvergenceMonitor
from dasknewton.solver.loader import DataLoader
from dasknewton.solver.loop import BlockReader, TrainingResult
from dasknewton.solver.problem import NetworkProblem
from dasknewton.solver.state import Record, TrainingContext, TrainingState
from dasknewton.solver.validation import get_score_name, submit_validation

_VALIDATION_COST_FRACTION = 0.015  # of the arithmetic
_MIN_VALIDATION_COUNT = 4


class NetworkState(NamedTuple):
    training: TrainingState[Any]
    rollback_weights: Vector
    best_weights: Vector
    monitor: ConvergenceMonitor


class NetworkTrainer:
    """Implements `solver.loop.Trainer`."""

    def __init__(self, problem: NetworkProblem) -> None:
        self.problem, self._rule = problem, problem.settings.step
        self.step_count, self.round_length = problem.schedule.step_count, problem.schedule.round_length
        self.score_name = get_score_name(problem.model.schema)
        self.validation_name = problem.validation.source.name if problem.validation else None
        self.has_large_state = requires_weight_store(problem.network.grid, problem.settings.dtype)

    def attach_session(self, session: Session) -> None:
        self.attach_workers(session, range(session.runtime.worker_count), session.runtime.thread_count)

    def attach_workers(self, session: Session, worker_indices: range, thread_count: int) -> None:
        problem, preprocessor = self.problem, self.problem.model.preprocessor
        solver, schedule, seed = problem.settings.method, problem.schedule, derive_seed(problem.seed, 6)
        resources = worker_indices, thread_count, schedule.is_small_step, solver.spreads_partitions
        placement = Placement.from_resources(problem.network.grid, *resources)
        loader = DataLoader(session, placement, problem.training, preprocessor, seed, schedule.buffer_count)
        executor = Executor(session.runtime, problem.network, placement)
        self._context = TrainingContext(executor, loader, solver, schedule, problem.settings.C, problem.baseline)
        self._validation_loader = problem.validation and DataLoader(
            session, placement, problem.validation, preprocessor, seed
        )

    def init_state(self) -> NetworkState:
        executor, initializer = self._context.executor, self.problem.initializer
        read_block = self.problem.model.members[0].read_block
        weights = executor.compute_vector(initializer) if initializer else executor.scatter_vector(read_block)
        return NetworkState(self._rule.init_state(self._context, weights), weights, weights, ConvergenceMonitor())

    def run_round(self, state: NetworkState, iterations: range) -> tuple[NetworkState, list[Record]]:
        return self.submit_round(state, iterations)()

    def submit_round(self, state: NetworkState, iterations: range) -> Callable[[], tuple[NetworkState, list[Record]]]:
        training, gather_records = self._rule.run_iterations(
            self._context, state.training, iterations, state.monitor.restart
        )
        validation = self._submit_validation(training.weights) if self._is_validation_due(iterations) else None
        return lambda: self._finish_round(state, training, validation, iterations, gather_records())

    def _finish_round(
        self,
        state: NetworkState,
        training: TrainingState[Any],
        validation: Any,
        iterations: range,
        records: list[Record],
    ) -> tuple[NetworkState, list[Record]]:
        context, batch_size = self._context, self._context.schedule.batch.row_count
        records = [{"rows": (index + 1) * batch_size} | record for index, record in zip(iterations, records)]
        monitor, has_diverged = state.monitor.detect_divergence(records, context.baseline, iterations.stop)
        if has_diverged:
            records[-1]["rolled_back"] = True
            state = state._replace(training=self._rule.init_state(context, state.rollback_weights), monitor=monitor)
        else:  # Keep the round's initial weights for rollback: no loss has been computed at its final weights.
            state = NetworkState(training, state.training.weights, state.best_weights, monitor)
            state = self._update_best_weights(state, validation, iterations.stop, records[-1])
        if state.monitor.best_iteration is None:
            state = state._replace(best_weights=state.training.weights)
        return state, records

    def get_stop_reason(self, state: NetworkState, iteration: int) -> str | None:
        return self._rule.get_stop_reason(state.training) or state.monitor.get_stop_reason(iteration >= self.step_count)

    def finish_training(self, state: NetworkState, last_record: Record) -> NetworkState:
        if "validation_loss" in last_record:
            return state
        validation = self._submit_validation(state.training.weights)
        return self._update_best_weights(state, validation, last_record["iteration"], last_record)

    def build_result(self, state: NetworkState, read_blocks: BlockReader) -> TrainingResult:
        return TrainingResult(self._build_model(read_blocks(state.best_weights)), state.monitor.best_iteration)

    def build_current_model(self, state: NetworkState, read_blocks: BlockReader) -> Model:
        return self._build_model(read_blocks(state.training.weights))

    def _build_model(self, blocks: Iterable[np.ndarray]) -> Model:
        return replace(
            self.problem.model, members=strip_fold_statistics([self.problem.model.members[0].replace_blocks(blocks)])
        )

    def _is_validation_due(self, iterations: range) -> bool:
        """Validate after the last round, and before it as often as is cheap. A forward pass is a third of a step."""
        if self._validation_loader is None:
            return False
        cost = self._validation_loader.row_count / 3 / _VALIDATION_COST_FRACTION / self.problem.schedule.batch.row_count
        interval = min(math.ceil(cost), math.ceil(self.step_count / _MIN_VALIDATION_COUNT))
        return iterations.stop == self.step_count or iterations.stop // interval > iterations.start // interval

    def _submit_validation(self, weights: Vector) -> Any:
        loader = self._validation_loader
        return loader and submit_validation(self._context.executor, loader, weights, self.score_name)

    def _update_best_weights(
        self, state: NetworkState, validation: Any, iteration: int, record: Record
    ) -> NetworkState:
        if validation is None:
            return state
        record |= self._context.executor.gather_values(validation)[0]
        monitor = state.monitor.record_validation(record["validation_loss"], iteration)
        is_best = monitor.best_loss != state.monitor.best_loss
        return state._replace(best_weights=state.training.weights if is_best else state.best_weights, monitor=monitor)
