"""A group of members that share a batch, trained along a leading member axis with one task for each round."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dasknewton.graphs.grid import Network
from dasknewton.graphs.ops import Vector
from dasknewton.graphs.placement import Placement
from dasknewton.graphs.sampling import derive_seed
from dasknewton.model import Member
from dasknewton.runtime import Executor
from dasknewton.session import Session
from dasknewton.solver.convergence import ConvergenceMonitor
from dasknewton.solver.ensemble.member_steps import MemberSchedule, MemberState, run_member_steps
from dasknewton.solver.ensemble.problem import EnsembleProblem, GroupProblem
from dasknewton.solver.loader import DataLoader
from dasknewton.solver.loop import BlockReader
from dasknewton.solver.state import Record, Restart, TrainingContext
from dasknewton.solver.step import METRIC_NAMES, State, StepInputs
from dasknewton.solver.trust_region import TrustRegion, build_records
from dasknewton.solver.validation import score_outputs

_AVERAGING_FRACTION = 0.1  # the time constant of the weight average, as a fraction of the steps
_RELEVANCE_INTERVAL = 3  # curvature updates between two estimates of the inputs' relevance
_RELEVANCE_FRACTION = 0.8  # of the steps, after which the relevance is fixed
_WARM_UP_UPDATES = 2  # curvature updates before the first change of 1 / C


class GroupState(NamedTuple):
    members: MemberState
    monitor: ConvergenceMonitor


class StackedGroupTrainer:
    """Implements `solver.ensemble.trainer.GroupTrainer`."""

    def __init__(self, ensemble: EnsembleProblem, group: GroupProblem) -> None:
        assert isinstance(ensemble.settings.step, TrustRegion)
        self._ensemble, self._group, self._rule = ensemble, group, ensemble.settings.step
        self._member = ensemble.types[group.type_index].member
        self._tuning = ensemble.types[group.type_index].tuning
        self._network = Network(self._member.grid, self._member.activation, ensemble.loss, (len(group.fold_indices),))
        self._data = ensemble.build_group_data(group)

    def attach_workers(self, session: Session, worker_indices: range, thread_count: int) -> None:
        ensemble, runtime, settings = self._ensemble, session.runtime, self._ensemble.settings
        placement = Placement.from_resources(self._network.grid, worker_indices, thread_count, is_small_step=True)
        schedule, preprocessor = self._group.schedule, self._member.preprocessor
        loader = DataLoader(
            session, placement, ensemble.training, preprocessor, derive_seed(ensemble.seed, 6), schedule.buffer_count
        )
        executor = Executor(runtime, self._network, placement)
        self._context = TrainingContext(executor, loader, settings.method, schedule, settings.C, ensemble.baseline)
        self._scattered_data = runtime.scatter_value(self._data, placement.worker_offset)

    def init_state(self) -> GroupState:
        weights = self._context.executor.compute_vector(partial(_stack_blocks, self._group.initializers))
        shape = self._network.member_shape
        members = MemberState(
            self._init_training(weights), weights, weights, np.full(shape, np.inf), np.zeros(shape), np.empty(0)
        )
        return GroupState(members, ConvergenceMonitor())

    def submit_round(self, state: GroupState, iterations: range) -> Callable[[], tuple[GroupState, list[Record]]]:
        context, restart = self._context, state.monitor.restart
        executor, batch = context.executor, context.schedule.batch
        carry = state.members, np.zeros((len(iterations), len(METRIC_NAMES), *self._network.member_shape))
        for _, indices in groupby(iterations, lambda index: context.loader.locate_batch(batch, index)[0]):
            steps = [self._plan_step(index, iterations, restart) for index in indices]
            carry = executor.run_loop("members", run_member_steps, carry, self._scattered_data, steps)
        members, metrics = carry

        def finish_round() -> tuple[GroupState, list[Record]]:
            metric_values, outputs = executor.gather_values(metrics, members.validation_outputs)
            records = build_records(metric_values, is_iterative=False)
            monitor, has_diverged = state.monitor.detect_divergence(records, context.baseline, iterations.stop)
            if has_diverged:
                records[-1]["rolled_back"] = True
                weights = members.best_weights
                return GroupState(
                    members._replace(training=self._init_training(weights), averaged_weights=weights), monitor
                ), records
            records[-1] |= self._score_validation(outputs)
            return GroupState(members, monitor), records

        return finish_round

    def get_stop_reason(self, state: GroupState, iteration: int) -> str | None:
        return state.monitor.get_stop_reason(iteration >= self._group.schedule.step_count)

    def read_members(self, state: GroupState, read_blocks: BlockReader) -> list[tuple[Member, int]]:
        *matrices, iterations = read_blocks([state.members.best_weights, state.members.best_iterations])
        return [
            (
                replace(self._member, weights=[matrix[index].copy() for matrix in matrices], fold_index=fold_index),
                int(iterations[index]),
            )
            for index, fold_index in enumerate(self._group.fold_indices)
        ]

    def _init_training(self, weights: Vector) -> State:
        state = self._rule.init_state(self._context, weights)
        if self._context.C is not None:
            return state
        scales = [np.ones(1 + width) for width in self._network.grid.widths[:-1]]
        rule_state = state.rule_state._replace(penalty_scales=scales)
        return state._replace(
            l2_penalty=self._tuning.initial_penalty * (1 + self._ensemble.baseline.is_regression) * state.l2_penalty,
            rule_state=rule_state,
        )

    def _plan_step(self, index: int, iterations: range, restart: Restart) -> tuple[StepInputs, MemberSchedule]:
        inputs, tuning = self._rule.plan_inputs(self._context, index, index - iterations.start, restart), self._tuning
        training_fraction = 1 - 1 / self._ensemble.folds.fold_count
        cursor = replace(
            inputs.batch.cursor,
            held_out_folds=self._group.fold_indices,
            row_coefficient=inputs.batch.cursor.row_coefficient / training_fraction,
        )
        ramp_steps = tuning.penalty_ramp * self._context.schedule.step_count
        schedule = replace(
            inputs.schedule,
            radius=tuning.radius_factor * inputs.schedule.radius,
            penalty_fraction=(index / ramp_steps) ** 2 if index < ramp_steps else 1.0,
        )
        inputs = inputs._replace(batch=inputs.batch._replace(cursor=cursor), schedule=schedule)
        return inputs, self._plan_updates(index, iterations, restart)

    def _plan_updates(self, index: int, iterations: range, restart: Restart) -> MemberSchedule:
        schedule, is_adaptive = self._context.schedule, self._context.C is None
        update_count, offset = divmod(index - restart.iteration, schedule.refresh_interval)
        is_last_before_update = offset == schedule.refresh_interval - 1
        is_relevance_due = (
            update_count % _RELEVANCE_INTERVAL == _RELEVANCE_INTERVAL - 1
            and index < _RELEVANCE_FRACTION * schedule.step_count
        )
        return MemberSchedule(
            iteration=index + 1,
            averaging_rate=min(max(1 / (_AVERAGING_FRACTION * schedule.step_count), 4 / (index + 4)), 1),
            updates_curvature=offset == 0,
            validates=is_last_before_update or index == iterations[-1],
            updates_penalty=is_adaptive and is_last_before_update and update_count + 1 >= _WARM_UP_UPDATES,
            updates_relevance=is_adaptive and offset == 0 and is_relevance_due,
        )

    def _score_validation(self, outputs: np.ndarray) -> Record:
        """Return the loss and the score of all members' validation rows together."""
        tile, (member_count, output_count, row_count) = self._data.selection_tile or self._data.fold_tile, outputs.shape
        y = np.broadcast_to(tile.y, (member_count, row_count, output_count)).reshape(-1, output_count)
        w = np.broadcast_to(tile.w, (member_count, row_count)).ravel() / member_count
        arrays = outputs.mT.reshape(-1, output_count), y, w
        return score_outputs(
            self._ensemble.loss, self._ensemble.score_name, *(array.astype(np.float64) for array in arrays)
        )


def _stack_blocks(initializers: list[Callable[..., np.ndarray]], *partition: int) -> np.ndarray:
    return np.stack([initializer(*partition) for initializer in initializers])
