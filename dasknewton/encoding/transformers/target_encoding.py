"""Out-of-fold target encoding and count encoding of columns with many levels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.category_targets import (
    CategoryTargets,
    LevelStatistics,
    select_categorical_columns,
    select_numeric_levels,
)
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.levels import build_level_keys, find_level_indices, split_level_keys
from dasknewton.encoding.serialization import TRANSIENT
from dasknewton.encoding.spec import MIN_LEVEL_ROWS
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

_PRIOR_COUNT_RANGE = (1, 200)


@dataclass(frozen=True, eq=False)
class TargetEncoding(FeatureTransformer):
    """For each column, the standardized, shrunk target means of the value's level, and its standardized log count.

    Rare, unseen and missing values share one row of `table`, in which the target means are 0.
    """

    kind = "target_encoding"
    is_centered = True

    level_keys: np.ndarray  # (levels,) sorted; see `build_level_keys`.
    table: np.ndarray  # (levels + source columns, k + 1) float32. The last rows are the default of each column.
    scales: np.ndarray  # (source columns,) The factor of each column's scores.
    soft_clip: float
    # (folds + 1, *table.shape). Table f uses no label of fold f or of a validation fold; the last is for fold -1.
    fold_tables: np.ndarray | None = field(default=None, metadata=TRANSIENT)

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        spec = context.spec
        scales = dict.fromkeys(select_categorical_columns(context.schema, context.summary, spec), 1.0)
        scales |= dict.fromkeys(select_numeric_levels(context), spec.numeric_target_scale)
        if not scales:
            return None
        targets = _check_targets(context.category_targets, sorted(scales))
        raw_columns, keys, tables = sorted(scales), [], []
        columns = np.searchsorted(context.dense_columns, raw_columns)
        for column, raw_column in zip(columns.tolist(), raw_columns):
            statistics = targets.get_level_statistics(raw_column)
            is_frequent = statistics.row_counts.sum(axis=0) >= MIN_LEVEL_ROWS
            scores = _compute_scores(statistics, is_frequent, context.summary.row_count)
            keys.append(build_level_keys(column, statistics.levels[is_frequent]))
            tables.append(_clip_scores(scores, scales[raw_column], spec.soft_clip))
        stacked = np.concatenate([table[:, :-1] for table in tables] + [table[:, -1:] for table in tables], axis=1)
        column_scales = np.array([scales[column] for column in raw_columns])
        outputs, table = columns.repeat(stacked.shape[2]), stacked[0].copy()
        return cls(outputs, np.concatenate(keys), table, column_scales, spec.soft_clip, stacked[1:])

    def with_fold_statistics(self, targets: CategoryTargets, raw_columns: np.ndarray) -> Self:
        """Re-estimate the target means of the levels that are frequent in `targets`, and keep all other values.

        `raw_columns` maps the columns of the dense matrix to those of `targets`.
        """
        tables = np.repeat(self.table[None], len(targets.moments.weights) + 1, axis=0)
        for column, scale in zip(self._source_columns.tolist(), self.scales):
            _check_targets(targets, [int(raw_columns[column])])
            statistics = targets.get_level_statistics(raw_columns[column])
            indices = find_level_indices(self.level_keys, build_level_keys(column, statistics.levels))
            is_updated = (indices >= 0) & (statistics.row_counts.sum(axis=0) >= MIN_LEVEL_ROWS)
            scores = _score_all_folds(statistics, is_updated)
            tables[:, indices[is_updated], :-1] = _clip_scores(scores, scale, self.soft_clip)
        return replace(self, table=tables[0].copy(), fold_tables=tables[1:])

    @cached_property
    def _source_columns(self) -> np.ndarray:
        return self.columns[:: self.table.shape[1]]

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        columns = self._source_columns
        indices = find_level_indices(self.level_keys, build_level_keys(columns, batch.x.take(columns, axis=1)))
        indices = np.where(indices < 0, np.arange(len(self.level_keys), len(self.table)), indices)
        if batch.fold_indices is None:
            values = self.table.take(indices, axis=0)
        elif self.fold_tables is None:
            raise ValueError("fold_indices must be None for an encoder without fold statistics")
        else:
            values = self.fold_tables[batch.fold_indices[:, None], indices]
        out[...] = values.reshape(out.shape)

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        key_columns, levels = split_level_keys(self.level_keys)
        indices = []
        for default_index, column in enumerate(self._source_columns, len(self.level_keys)):
            values = graph.add_cast(graph.select_columns(batch.x, np.array([column])), np.float32)
            rows = np.flatnonzero(key_columns == column)
            indices.append(
                graph.add_node(
                    "LabelEncoder",
                    values,
                    domain="ai.onnx.ml",
                    keys_floats=[*levels[rows].tolist(), np.inf],  # The list must not be empty.
                    values_int64s=[*rows.tolist(), default_index],
                    default_int64=default_index,
                )
            )
        rows_by_column = graph.add_node("Gather", self.table, graph.add_node("Concat", *indices, axis=1))
        return graph.add_node("Flatten", rows_by_column, axis=1)

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        suffixes = [*(f"target{index}" for index in range(self.table.shape[1] - 1)), "count"]
        return [f"{column.name}:{suffixes[index % len(suffixes)]}" for index, column in enumerate(columns)]

    def get_group_keys(self) -> np.ndarray:
        is_count = np.arange(1, self.width + 1) % self.table.shape[1] == 0
        return np.asarray(2 * self.columns + is_count)

    def get_used_levels(self) -> dict[int, np.ndarray]:
        key_columns, levels = split_level_keys(self.level_keys)
        return {column: levels[key_columns == column] for column in self._source_columns.tolist()}

    def without_fold_statistics(self) -> Self:
        return replace(self, fold_tables=None)


def _check_targets(targets: CategoryTargets | None, columns: list[int]) -> CategoryTargets:
    if targets is None or not targets.columns.issuperset(columns):
        provided = None if targets is None else sorted(targets.columns)
        raise ValueError(f"category_targets must cover the target-encoded columns {columns}, got {provided}")
    return targets


def _clip_scores(scores: np.ndarray, scale: float, soft_clip: float) -> np.ndarray:
    return np.asarray(scale * scores / np.sqrt(1 + np.square(scores / soft_clip)), np.float32)


def _score_all_folds(statistics: LevelStatistics, is_frequent: np.ndarray) -> np.ndarray:
    """Return (2 + folds, frequent levels, k) target scores: from all folds, then excluding each fold in turn.

    The latter also exclude the validation folds. A network that can identify a level would otherwise learn its total,
    and recover a validation row's label by subtracting that row's out-of-fold mean.
    """
    fold_indices = np.arange(len(statistics.row_counts))
    is_training = fold_indices >= statistics.validation_fold_count
    fold_masks = [fold_indices >= 0, *(is_training & (fold_indices != excluded) for excluded in fold_indices)]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.array([_score_target_means(statistics, fold_mask, is_frequent) for fold_mask in fold_masks])


def _compute_scores(statistics: LevelStatistics, is_frequent: np.ndarray, row_count: int) -> np.ndarray:
    """Return the scores of `_score_all_folds`, with a last row for other values and a last column for the count."""
    means = _score_all_folds(statistics, is_frequent)
    counts = statistics.row_counts.sum(axis=0)[is_frequent]
    log_counts, frequencies = np.append(np.log(counts), 0), np.append(counts, max(row_count - counts.sum(), 0))
    log_counts = log_counts.clip(log_counts[frequencies > 0].min())  # An unseen value stays in the training range.
    log_counts -= np.average(log_counts, weights=frequencies)
    # The lower bound prevents amplification when all levels are about equally frequent.
    log_counts /= max(np.sqrt(np.average(np.square(log_counts), weights=frequencies)), 1.0)
    count_scores = np.broadcast_to(log_counts[:, None], (len(means), len(log_counts), 1))
    return np.concatenate([np.pad(means, [(0, 0), (0, 1), (0, 0)]), count_scores], axis=2)


def _score_target_means(statistics: LevelStatistics, fold_mask: np.ndarray, is_frequent: np.ndarray) -> np.ndarray:
    """Return the (frequent levels, k) shrunk target means of the folds in `fold_mask`, scaled to unit variance.

    In a one-way random-effects model, the posterior mean of a level with n rows and centred mean m is
    m n / (n + σ² / τ²), where σ² and τ² are the variances within and between levels. With weights, n is Kish's
    effective sample size.
    """
    row_counts, weights, squared_weights, target_sums = (values[fold_mask].sum(axis=0) for values in statistics[1:5])
    target_mean, variance = statistics.moments.combine_folds(fold_mask)
    is_observed = squared_weights > 0
    effective_counts = np.divide(np.square(weights), squared_weights, np.zeros(len(weights)), where=is_observed)[
        :, None
    ]
    means = np.where(is_observed[:, None], target_sums / np.where(is_observed, weights, 1)[:, None] - target_mean, 0)
    means *= variance > 0
    level_count = is_observed.sum()
    excess = (effective_counts * np.square(means)).sum(axis=0) - level_count * variance
    between_variance = excess / max(effective_counts.sum() - level_count, 1)
    prior_counts = np.where(between_variance > 0, variance / between_variance - 1, np.inf).clip(*_PRIOR_COUNT_RANGE)
    shrunk_means = (means * effective_counts / (effective_counts + prior_counts))[is_frequent]
    frequencies = row_counts[is_frequent] / max(row_counts[is_frequent].sum(), 1)
    deviation = np.sqrt((frequencies[:, None] * np.square(shrunk_means)).sum(axis=0))
    return np.asarray(shrunk_means / np.where(deviation > 0, deviation, 1))
