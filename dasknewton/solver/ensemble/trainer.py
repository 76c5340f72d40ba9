"""Rounds of training for an ensemble: groups of members advance together, and a race reallocates the budget."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple, Protocol

import numpy as np

from dasknewton.graphs.placement import assign_workers
from dasknewton.kernels.blas import single_blas_thread
from dasknewton.model import Member, Model
from dasknewton.model.member import strip_fold_statistics
from dasknewton.model.weights import requires_weight_store
from dasknewton.runtime.compilation import list_blocks
from dasknewton.session import Session
from dasknewton.solver.ensemble.blending import Blend, allocate_groups, blend_members
from dasknewton.solver.ensemble.cost import count_group_threads
from dasknewton.solver.ensemble.network_group import NetworkGroupTrainer
from dasknewton.solver.ensemble.problem import EnsembleProblem
from dasknewton.solver.ensemble.stacked_group import StackedGroupTrainer
from dasknewton.solver.loop import BlockReader, TrainingResult
from dasknewton.solver.state import Record

_RACE_FRACTION = 0.375  # of the steps, after which the types are compared
_MIN_TYPE_WEIGHT = 0.04


class GroupTrainer[S](Protocol):
    def attach_workers(self, session: Session, worker_indices: range, thread_count: int) -> None: ...

    def init_state(self) -> S: ...

    def submit_round(self, state: S, iterations: range) -> Callable[[], tuple[S, list[Record]]]:
        """Queue `iterations`, counted from the group's start. Return a function that waits for them."""

    def get_stop_reason(self, state: S, iteration: int) -> str | None: ...

    def read_members(self, state: S, read_blocks: BlockReader) -> list[tuple[Member, int]]:
        """Return each member with its best weights, and their iteration."""


class GroupSlot(NamedTuple):
    """One of `EnsembleProblem.groups`. After the race, another type may start in it at `first_iteration`."""

    type_index: int
    first_iteration: int = 0
    state: Any = None  # None before the first round


type EnsembleState = list[GroupSlot]


class EnsembleTrainer:
    """Implements `solver.loop.Trainer`."""

    def __init__(self, problem: EnsembleProblem) -> None:
        self._problem, schedule = problem, problem.plan_schedule(0, first_iteration=0)
        self.step_count, self.round_length, self.score_name = (
            schedule.step_count,
            schedule.round_length,
            problem.score_name,
        )
        folds = f"one of {problem.folds.fold_count} folds of {problem.training.source.name} for each member"
        self.validation_name: str | None = problem.validation.source.name if problem.validation else folds
        self.has_large_state = any(
            requires_weight_store(item.member.grid, problem.settings.dtype) for item in problem.types
        )
        self._batch_size = schedule.batch.row_count
        self._race_iteration = self.round_length * max(round(_RACE_FRACTION * self.step_count / self.round_length), 1)
        self._trainers: dict[tuple[int, int], GroupTrainer[Any]] = {}  # by slot index and type index
        self._attachments: dict[GroupTrainer[Any], range] = {}

    def attach_session(self, session: Session) -> None:
        self._session = session
        self._attachments.clear()

    def init_state(self) -> EnsembleState:
        return [GroupSlot(plan.type_index) for plan in self._problem.groups]

    def run_round(self, slots: EnsembleState, iterations: range) -> tuple[EnsembleState, list[Record]]:
        if iterations.start == self._race_iteration and self._problem.has_race:
            slots = self._run_race(slots)
        trainers, costs = self._list_trainers(slots), self._estimate_costs(slots)
        self._attach_trainers(trainers, costs)
        pending = {}
        for index in sorted(range(len(slots)), key=costs.__getitem__):
            start, state = (
                iterations.start - slots[index].first_iteration,
                slots[index].state or trainers[index].init_state(),
            )
            if not trainers[index].get_stop_reason(state, start):
                pending[index] = trainers[index].submit_round(state, range(start, start + len(iterations)))
        results = {index: pending[index]() for index in sorted(pending)}
        slots = [
            slot._replace(state=results[index][0]) if index in results else slot for index, slot in enumerate(slots)
        ]
        records = map(_merge_records, zip(*(group_records for _, group_records in results.values())))
        return slots, [record | {"rows": (index + 1) * self._batch_size} for index, record in zip(iterations, records)]

    def get_stop_reason(self, slots: EnsembleState, iteration: int) -> str | None:
        """The ensemble stops when all of its groups have."""
        reasons = [
            slot.state and trainer.get_stop_reason(slot.state, iteration - slot.first_iteration)
            for slot, trainer in zip(slots, self._list_trainers(slots))
        ]
        return reasons[0] if all(reasons) else None

    def finish_training(self, slots: EnsembleState, last_record: Record) -> EnsembleState:
        return slots

    def build_result(self, slots: EnsembleState, read_blocks: BlockReader) -> TrainingResult:
        blend, best_iteration = self._blend_slots(slots, read_blocks)
        members, weights = strip_fold_statistics(blend.members), tuple(blend.member_weights)
        return TrainingResult(
            replace(self._problem.model, members=members, member_weights=weights), best_iteration, blend.score
        )

    def build_current_model(self, slots: EnsembleState, read_blocks: BlockReader) -> Model:
        return self.build_result(slots, read_blocks).model

    def _run_race(self, slots: EnsembleState) -> EnsembleState:
        """Give the slots of the types with little weight to new groups of the others."""
        gather = self._session.runtime.gather_values
        weights = self._blend_slots(slots, lambda subtree: gather(list_blocks(subtree)))[0].type_weights
        is_kept = [weights[slot.type_index] >= _MIN_TYPE_WEIGHT for slot in slots]
        counts = np.bincount([slot.type_index for slot in slots], is_kept)
        winners = iter(allocate_groups(weights * (counts > 0), counts, is_kept.count(False)))
        return [slot if keep else GroupSlot(next(winners), self._race_iteration) for slot, keep in zip(slots, is_kept)]

    def _blend_slots(self, slots: EnsembleState, read_blocks: BlockReader) -> tuple[Blend, int | None]:
        """Return the blend of all members, and the median iteration of their best weights."""
        members_by_type: dict[int, list[Member]] = {}
        best_iterations = []
        for slot, trainer in zip(slots, self._list_trainers(slots)):
            for member, iteration in trainer.read_members(slot.state, read_blocks):
                members_by_type.setdefault(slot.type_index, []).append(member)
                best_iterations.append(slot.first_iteration + iteration)
        with single_blas_thread, np.errstate(all="ignore"):
            return blend_members(self._problem, members_by_type), median_low(best_iterations) or None

    def _list_trainers(self, slots: EnsembleState) -> list[GroupTrainer[Any]]:
        keys = [(index, slot.type_index) for index, slot in enumerate(slots)]
        self._trainers = {key: self._trainers.get(key) or self._create_trainer(key[0], slots[key[0]]) for key in keys}
        return list(self._trainers.values())

    def _create_trainer(self, slot_index: int, slot: GroupSlot) -> GroupTrainer[Any]:
        group = self._problem.build_group(slot_index, slot.type_index, slot.first_iteration)
        if self._problem.is_stacked:
            return StackedGroupTrainer(self._problem, group)
        return NetworkGroupTrainer(self._session, self._problem, group)

    def _estimate_costs(self, slots: EnsembleState) -> list[int]:
        groups, types = self._problem.groups, self._problem.types
        return [plan.count_weights(types[slot.type_index].member.grid) for slot, plan in zip(slots, groups)]

    def _attach_trainers(self, trainers: list[GroupTrainer[Any]], costs: list[int]) -> None:
        """Spread the groups over the workers. They exchange no data."""
        runtime = self._session.runtime
        attachments = dict(zip(trainers, assign_workers(costs, runtime.worker_count)))
        for trainer, worker_indices in attachments.items():
            if self._attachments.get(trainer) != worker_indices:
                thread_count = count_group_threads(worker_indices, runtime.worker_count, runtime.thread_count)
                trainer.attach_workers(self._session, worker_indices, thread_count)
        self._attachments = attachments


def _merge_records(records: tuple[Record, ...]) -> Record:
    """Return the mean over the groups of each float of one iteration, and the maximum of any other entry."""
    merged: Record = {}
    for key in dict.fromkeys(key for record in records for key in record):
        values = [record[key] for record in records if key in record]
        merged[key] = sum(values) / len(values) if isinstance(values[0], float) else max(values)
    return merged
