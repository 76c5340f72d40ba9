"""What an ensemble's training needs: its member types with their encoders, its groups, and the validation folds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dasknewton.data import Rows
from dasknewton.encoding import Folds, Summary
from dasknewton.graphs.sampling import Tiling, derive_seed, encode_one_hot
from dasknewton.kernels.blas import single_blas_thread
from dasknewton.kernels.kronecker import KroneckerFactors
from dasknewton.kernels.losses import Loss
from dasknewton.kernels.tiles import Tile
from dasknewton.model import Member, Model
from dasknewton.solver.ensemble.member_steps import GroupData
from dasknewton.solver.ensemble.portfolio import GroupPlan, MemberTuning, resolve_member_settings
from dasknewton.solver.initialization import WeightInitializer
from dasknewton.solver.settings import Settings
from dasknewton.solver.state import Baseline, Schedule
from dasknewton.solver.statistics import FoldRows, LabelledSource
from dasknewton.solver.trust_region import TrustRegion
from dasknewton.solver.validation import get_score_name

_MAX_INPUT_FACTOR_ROWS = 8192
_MAX_TILE_ROWS = 1024
_ROUND_COUNT, _MAX_ROUND_LENGTH = 8, 100

type Initializer = Callable[[int, int, int], np.ndarray]


class TypeProblem(NamedTuple):
    member: Member  # without weights
    start: WeightInitializer | list[Member]  # the fitted members, with `warm_start`
    tuning: MemberTuning


class GroupProblem(NamedTuple):
    type_index: int
    fold_indices: tuple[int, ...]
    initializers: list[Initializer]
    schedule: Schedule


@dataclass(frozen=True)
class EnsembleProblem:
    settings: Settings
    seed: int
    types: list[TypeProblem]
    groups: list[GroupPlan]
    is_stacked: bool  # Otherwise each group is one member, which is trained as a single network.
    training: LabelledSource
    validation: LabelledSource | None
    summary: Summary
    folds: Folds
    fold_rows: FoldRows
    validation_rows: Rows | None  # a sample of `validation`
    model: Model  # without members
    loss: Loss
    baseline: Baseline
    _fold_tiles: dict[tuple[int, int], Tile] = field(default_factory=dict)

    @property
    def score_name(self) -> str:
        return get_score_name(self.model.schema)

    @property
    def has_race(self) -> bool:
        return self.settings.n_estimators is None and isinstance(self.types[0].start, WeightInitializer)

    def plan_schedule(self, type_index: int, first_iteration: int) -> Schedule:
        """Every type has the same step count. A group that starts at `first_iteration` takes the remaining steps."""
        grid, row_count = self.types[type_index].member.grid, self.training.targets.row_count
        settings = resolve_member_settings(self.settings, row_count)
        schedule = settings.step.plan_schedule(grid, row_count, settings.max_iter, settings.max_epochs)
        if not isinstance(settings.step, TrustRegion):
            return schedule
        round_length = min(-(-schedule.step_count // _ROUND_COUNT), _MAX_ROUND_LENGTH)
        schedule = replace(schedule, step_count=schedule.step_count - first_iteration, round_length=round_length)
        if not self.is_stacked:
            return schedule
        batch_size = settings.step.batch_size or row_count
        tile_count = 1 << (-(-batch_size // _MAX_TILE_ROWS) - 1).bit_length()
        batch, sample = Tiling(tile_count, -(-batch_size // tile_count)), Tiling(1, schedule.sample.row_count)
        return replace(schedule, batch=batch, sample=sample, buffer_count=tile_count)

    def build_group(self, group_index: int, type_index: int, first_iteration: int) -> GroupProblem:
        plan, start = self.groups[group_index], self.types[type_index].start
        initializers: list[Initializer] = [
            start[plan.first_member_index + index].read_block
            if isinstance(start, list)
            else replace(start, seed=derive_seed(self.seed, 7, group_index, index))
            for index in range(len(plan.fold_indices))
        ]
        return GroupProblem(
            type_index, plan.fold_indices, initializers, self.plan_schedule(type_index, first_iteration)
        )

    def build_group_data(self, group: GroupProblem) -> GroupData:
        preprocessor, sample = self.types[group.type_index].member.preprocessor, self.summary.sample.x
        x = preprocessor.encoder.transform(sample[:: -(-sample.shape[0] // _MAX_INPUT_FACTOR_ROWS)], preprocessor.dtype)
        with single_blas_thread:
            input_factor = [block / len(x) for block in KroneckerFactors().summarize(x.T)]
        tiles = [self.encode_fold(group.type_index, fold_index) for fold_index in group.fold_indices]
        row_count = max(1, *(len(tile.w) for tile in tiles))
        fold_tile = Tile(*(np.stack([_pad_rows(tile[index], row_count) for tile in tiles]) for index in range(3)))
        selection_tile = self.validation_rows and self._encode_rows(group.type_index, self.validation_rows, None)
        return GroupData(
            self.types[group.type_index].tuning,
            input_factor,
            preprocessor.encoder.group_indices,
            fold_tile,
            selection_tile,
        )

    def encode_fold(self, type_index: int, fold_index: int) -> Tile:
        if (type_index, fold_index) not in self._fold_tiles:
            rows = self._select_folds([fold_index])
            self._fold_tiles[type_index, fold_index] = self._encode_rows(
                type_index, rows, np.full(rows.x.shape[0], fold_index, np.int8)
            )
        return self._fold_tiles[type_index, fold_index]

    def get_fold_labels(self, fold_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the class indices or the scaled targets of some folds, and their normalised weights."""
        rows = self._select_folds(fold_indices)
        return self.types[0].member.preprocessor.scale_targets(rows.y), self._normalize_weights(rows)

    def _select_folds(self, fold_indices: list[int]) -> Rows:
        return self.fold_rows.rows.take(
            np.concatenate([np.flatnonzero(self.fold_rows.fold_indices == index) for index in fold_indices])
        )

    def _encode_rows(self, type_index: int, rows: Rows, fold_indices: np.ndarray | None) -> Tile:
        member = self.types[type_index].member
        preprocessor, dtype = member.preprocessor, member.preprocessor.dtype
        y = encode_one_hot(preprocessor.transform_targets(rows.y), member.grid.widths[-1], dtype)
        return Tile(
            preprocessor.encoder.transform(rows.x, dtype, fold_indices), y, self._normalize_weights(rows).astype(dtype)
        )

    def _normalize_weights(self, rows: Rows) -> np.ndarray:
        """Return weights whose magnitudes sum to 1."""
        weights = self.types[0].member.preprocessor.compute_weights(rows)
        weights = np.ones(rows.x.shape[0]) if weights is None else weights
        return weights / (np.abs(weights).sum() or 1)


def _pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)])
