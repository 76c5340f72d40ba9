"""The member types of an ensemble and its size, as rules of the data's shape. docs/method.md gives the reasons."""

import math
from dataclasses import dataclass, replace
from itertools import batched
from typing import NamedTuple

from dasknewton.data import Schema
from dasknewton.encoding import EncodingSpec
from dasknewton.graphs.grid import Grid, divide_evenly
from dasknewton.solver.kronecker import Kronecker
from dasknewton.solver.settings import Settings
from dasknewton.solver.trust_region import TrustRegion

_MIN_ENSEMBLE_ROWS, _MAX_ENSEMBLE_ROWS = 30, 400_000
_MAX_ENSEMBLE_FEATURES = 2048
_MAX_ENSEMBLE_VALUES = 2e7  # rows times features
_MAX_VALIDATION_FOLDS = 5  # The booster is fitted on the other folds.
_MAX_GROUP_SIZE = 4
_REFERENCE_ROWS = 20_000  # the row count at which a member type's bins and rules have their nominal number
_SMALL_TABLE_ROWS, _MEDIUM_TABLE_ROWS = 1500, 5000
_ROW_BUDGET_FACTOR, _ROW_BUDGET_EXPONENT = 700, 0.6  # the rows that a member processes, as a power of the row count
_STEP_COUNT_FACTOR = 5.0  # times the cube root of the row budget
_MIN_BATCH_ROWS = 200


@dataclass(frozen=True)
class MemberTuning:
    """How the steps of a member type differ from those of a single network."""

    initial_penalty: float = 3.0  # l / C
    penalty_ramp: float = 0.0  # the fraction of the steps over which the penalty is phased in
    radius_factor: float = 1.0
    damping_exponent: float = 0.0  # The damping is multiplied by this power of the noise.
    input_relevance: float = 0.5  # the exponent of an input's own relevance; its column's has the remainder


@dataclass(frozen=True)
class MemberType:
    encoding: EncodingSpec
    hidden_layer_sizes: tuple[int, ...]
    activation: str = "silu"
    input_gain: float = 2.5  # of the first layer's initial weights
    zero_input_kinds: tuple[str, ...] = ()  # the transformers whose inputs start with weight zero
    transforms_target: bool = True
    tuning: MemberTuning = MemberTuning()


class GroupPlan(NamedTuple):
    """Members of one type that are trained together. Each validates on one of `fold_indices`."""

    type_index: int
    first_member_index: int  # among the members of its type
    fold_indices: tuple[int, ...]

    def count_weights(self, grid: Grid) -> int:
        """Return the weights of all members on `grid`: the cost by which groups are assigned to workers."""
        return len(self.fold_indices) * grid.weight_count


def uses_ensemble(settings: Settings, schema: Schema, row_count: int) -> bool:
    """With plentiful rows, one larger network is as accurate as an ensemble, and its steps divide among cores."""
    if settings.n_estimators is not None:
        return settings.n_estimators > 1
    max_feature_count = min(_MAX_ENSEMBLE_FEATURES, _MAX_ENSEMBLE_VALUES / max(row_count, 1))
    return _MIN_ENSEMBLE_ROWS <= row_count <= _MAX_ENSEMBLE_ROWS and schema.n_features <= max_feature_count


def list_member_types(settings: Settings, row_count: int) -> tuple[MemberType, ...]:
    types = _build_default_types(row_count)
    if settings.hidden_layer_sizes is not None or settings.split is not None:
        types = (
            MemberType(settings.single_encoding, settings.single_layer_sizes, input_gain=1.0, transforms_target=False),
        )
    if settings.encoding is not None:
        types = tuple(replace(member_type, encoding=settings.encoding) for member_type in types)
    if settings.activation != "auto":
        types = tuple(replace(member_type, activation=settings.activation) for member_type in types)
    return types[: settings.n_estimators]


def _build_default_types(row_count: int) -> tuple[MemberType, ...]:
    is_small, size = row_count < _SMALL_TABLE_ROWS, min(row_count / _REFERENCE_ROWS, 5) ** 0.25
    binned = EncodingSpec(bin_budget=512, bin_scale=0.8 * size, numeric_target_scale=0.5, importance_power=0.25)
    ranked = replace(binned, score_scale=0.7, rank_scale=0.7)
    deep = MemberType(
        replace(ranked, bin_count=24, bin_scale=0.7),
        (32 if is_small else 48,) * 3,
        tuning=MemberTuning(initial_penalty=5, penalty_ramp=0.2, damping_exponent=0.3),
    )
    rules = MemberType(
        replace(binned, bin_count=round(16 * size), rule_count=round(400 * size)),
        (64,) if is_small else (48, 48),
        "relu",
        zero_input_kinds=("rules", "piecewise_linear"),
    )
    smooth = MemberType(
        EncodingSpec(bin_count=0, soft_clip=4, one_hot_with_targets=False),
        (48,) * 3 if is_small else (80,) * 4,
        input_gain=1,
        transforms_target=False,
        tuning=MemberTuning(initial_penalty=0.03, radius_factor=2, damping_exponent=0.5, input_relevance=0),
    )
    shallow = MemberType(replace(ranked, bin_count=round(32 * size)), (96,), "relu", input_gain=4)
    return deep, smooth, rules, shallow


def _get_members_per_type(row_count: int) -> int:
    return 4 if row_count < _SMALL_TABLE_ROWS else 3 if row_count < _MEDIUM_TABLE_ROWS else 2


def assign_folds(settings: Settings, type_count: int, fold_count: int, row_count: int) -> list[list[int]]:
    """Return the validation fold of each member of each type. All types use the same first folds."""
    counts = divide_evenly(settings.n_estimators or _get_members_per_type(row_count) * type_count, type_count)
    return [[index % min(fold_count, _MAX_VALIDATION_FOLDS) for index in range(count)] for count in counts]


def is_stackable(settings: Settings, grid: Grid, is_sparse: bool) -> bool:
    """Return whether members can be trained along a member axis, by `solver.ensemble.member_steps`."""
    return (
        settings.method == Kronecker() and isinstance(settings.step, TrustRegion) and not (grid.is_split or is_sparse)
    )


def plan_groups(fold_indices: list[list[int]], is_stacked: bool) -> list[GroupPlan]:
    """Divide each type's members into groups. There are at least two groups, so that two cores are used."""
    group_size = min(_MAX_GROUP_SIZE, math.ceil(sum(map(len, fold_indices)) / 2)) if is_stacked else 1
    return [
        GroupPlan(type_index, index * group_size, folds)
        for type_index, type_folds in enumerate(fold_indices)
        for index, folds in enumerate(batched(type_folds, group_size, strict=False))
    ]


def resolve_member_settings(settings: Settings, row_count: int) -> Settings:
    """Return `settings` with the step count and the batch size of a member, which are equal for all types."""
    if not isinstance(rule := settings.step, TrustRegion):
        return settings
    default_budget = _ROW_BUDGET_FACTOR * row_count**_ROW_BUDGET_EXPONENT
    row_budget = default_budget if settings.max_epochs is None else settings.max_epochs * row_count
    max_step_count = row_budget / min(row_count, _MIN_BATCH_ROWS)
    step_count = max(round(min(_STEP_COUNT_FACTOR * row_budget ** (1 / 3), max_step_count)), 1)
    batch_size = min(rule.batch_size or math.ceil(row_budget / step_count), row_count)
    step_count = max(round(row_budget / batch_size), 1) if rule.batch_size else step_count
    if settings.max_iter is not None:
        step_count = settings.max_iter if settings.max_epochs is None else min(step_count, settings.max_iter)
    return replace(settings, step=replace(rule, batch_size=batch_size), max_iter=step_count, max_epochs=None)
