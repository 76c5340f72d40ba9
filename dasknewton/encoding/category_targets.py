"""Weighted target sums by fold and level, computed per block and merged. `TargetEncoding` is fitted on them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dasknewton.data import Rows, Schema
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.hashing import get_float_bits, mix_bits
from dasknewton.encoding.levels import build_level_keys, split_level_keys
from dasknewton.encoding.spec import MIN_LEVEL_ROWS, EncodingSpec
from dasknewton.encoding.summary import Summary

MAX_TARGET_DIMENSIONS = 8
MAX_TARGET_ENCODING_WIDTH = 1024
_MIN_NUMERIC_LEVELS = 32
_FOLD_BITS = 7
_MAX_COLUMN_COUNT = 2 ** (31 - _FOLD_BITS) - 1  # A key must fit in int64.


class FoldMoments(NamedTuple):
    """Weighted moments of the targets in each fold. Deviations are from the fold's mean, to avoid cancellation."""

    weights: np.ndarray  # (folds + 1, 1)
    means: np.ndarray  # (folds + 1, k)
    squared_deviations: np.ndarray  # (folds + 1, k)

    def merge(self, other: FoldMoments) -> FoldMoments:
        weights, difference = self.weights + other.weights, other.means - self.means
        fraction = other.weights / np.where(weights > 0, weights, 1)
        squares = self.squared_deviations + other.squared_deviations + self.weights * fraction * np.square(difference)
        return FoldMoments(weights, self.means + fraction * difference, squares)

    def combine_folds(self, fold_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of the targets in the folds of `fold_mask`."""
        weights, means, squares = (values[fold_mask] for values in self)
        total_weight = weights.sum() or 1.0
        mean = (weights * means).sum(axis=0) / total_weight
        return mean, (squares + weights * np.square(means - mean)).sum(axis=0) / total_weight


class LevelStatistics(NamedTuple):
    """The sums of one column. The last fold is fold -1."""

    levels: np.ndarray  # (levels,) float32, in the order of their keys.
    row_counts: np.ndarray  # (folds + 1, levels)
    weights: np.ndarray
    squared_weights: np.ndarray
    target_sums: np.ndarray  # (folds + 1, levels, k)
    moments: FoldMoments
    validation_fold_count: int


class CategoryTargets(NamedTuple):
    """Sums for each (column, level, fold) that occurs. Weights count by their magnitude."""

    columns: frozenset[int]
    keys: np.ndarray  # Sorted int64: the level key, shifted left by `_FOLD_BITS`, plus the fold.
    sums: np.ndarray  # (keys, 3 + k): row count, weight, squared weight and weighted targets.
    moments: FoldMoments
    validation_fold_count: int = 0  # The labels of this many first folds enter no training row's inputs.

    @classmethod
    def from_rows(
        cls,
        schema: Schema,
        rows: Rows,
        fold_indices: np.ndarray,
        fold_count: int,
        numeric_levels: dict[int, np.ndarray] | None = None,
    ) -> CategoryTargets:
        """Sum a labelled block by the levels of every categorical column, and those from `find_numeric_levels`."""
        if rows.y is None:
            raise ValueError("rows.y must hold the labels for target encoding, got None")
        numeric_levels = numeric_levels or {}
        weights = np.ones(len(rows.y)) if rows.w is None else np.abs(rows.w)
        targets, folds = build_targets(schema, rows.y), fold_indices.astype(np.int64) % (fold_count + 1)
        values = np.column_stack([weights > 0, weights, np.square(weights), weights[:, None] * targets])

        fold_sums = _sum_rows(folds, np.arange(len(folds)), values, fold_count + 1)
        means = fold_sums[:, 3:] / np.where(fold_sums[:, 1:2] > 0, fold_sums[:, 1:2], 1)
        deviations = weights[:, None] * np.square(targets - means[folds])
        moments = FoldMoments(fold_sums[:, 1:2], means, _sum_rows(folds, np.arange(len(folds)), deviations, len(means)))

        columns = np.array([*schema.categorical, *numeric_levels], np.int64)
        x = rows.x[:, columns].toarray() if schema.sparse else rows.x[:, columns]
        is_level = x >= 0
        for index, levels in enumerate(numeric_levels.values(), len(schema.categorical)):
            is_level[:, index] = np.isin(get_float_bits(x[:, index]), get_float_bits(levels))
        keys = (build_level_keys(columns, x) << _FOLD_BITS | folds[:, None])[is_level]
        keys, key_indices = np.unique(keys, return_inverse=True)
        sums = _sum_rows(key_indices, is_level.nonzero()[0], values, len(keys))
        return cls(frozenset(columns.tolist()), keys, sums, moments)

    def merge(self, other: CategoryTargets) -> CategoryTargets:
        keys, key_indices = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        sums = np.zeros((len(keys), self.sums.shape[1]))
        sums[key_indices[: len(self.keys)]] = self.sums
        sums[key_indices[len(self.keys) :]] += other.sums
        return self._replace(keys=keys, sums=sums, moments=self.moments.merge(other.moments))

    def get_level_statistics(self, column: int) -> LevelStatistics:
        start, stop = self.keys.searchsorted(np.array([column, column + 1]) << (32 + _FOLD_BITS))
        keys = self.keys[start:stop]
        level_keys, level_indices = np.unique(keys >> _FOLD_BITS, return_inverse=True)
        sums = np.zeros((len(self.moments.weights), len(level_keys), self.sums.shape[1]))
        sums[keys % (1 << _FOLD_BITS), level_indices] = self.sums[start:stop]
        levels = split_level_keys(level_keys)[1]
        parts = sums[..., 0], sums[..., 1], sums[..., 2], sums[..., 3:]
        return LevelStatistics(levels, *parts, self.moments, self.validation_fold_count)


def needs_category_targets(schema: Schema, summary: Summary, spec: EncodingSpec) -> bool:
    """Return whether `Encoder.fit` requires `category_targets` for `spec`."""
    return bool(select_categorical_columns(schema, summary, spec) or find_numeric_levels(schema, summary, [spec]))


def find_numeric_levels(schema: Schema, summary: Summary, specs: Iterable[EncodingSpec]) -> dict[int, np.ndarray]:
    """Return, by raw column, the numeric values that any of `specs` target-encodes."""
    spec = next((spec for spec in specs if spec.numeric_target_scale), None)
    return {} if spec is None else select_numeric_levels(FitContext(schema, summary, spec))


def count_target_dimensions(schema: Schema) -> int:
    """Return k, the number of target means of a level."""
    if schema.classes is None:
        return min(schema.n_targets, MAX_TARGET_DIMENSIONS)
    return 1 if len(schema.classes) <= 2 else min(len(schema.classes), MAX_TARGET_DIMENSIONS)


def select_categorical_columns(schema: Schema, summary: Summary, spec: EncodingSpec) -> list[int]:
    """Return the categorical columns that `spec` target-encodes."""
    if spec.target_encoding_levels is None:
        return []
    return [
        column
        for column, counts in zip(schema.categorical, summary.category_counts)
        if np.count_nonzero(counts) > spec.target_encoding_levels and counts.max() >= MIN_LEVEL_ROWS
    ]


def select_numeric_levels(context: FitContext) -> dict[int, np.ndarray]:
    """Return the repeated values of each numeric column that has many levels, and four sample rows per level."""
    if not context.spec.numeric_target_scale:
        return {}
    level_counts = context.level_counts
    has_repeats = (level_counts > _MIN_NUMERIC_LEVELS) & (4 * level_counts <= len(context.sample))
    columns = np.flatnonzero(
        context.is_numeric & ~context.is_date & has_repeats & (context.dense_columns < _MAX_COLUMN_COUNT)
    )
    if len(columns) * (count_target_dimensions(context.schema) + 1) > MAX_TARGET_ENCODING_WIDTH:
        return {}
    levels = {int(context.dense_columns[column]): np.unique(context.sorted_columns[column]) for column in columns}
    return {column: values[~np.isnan(values)].astype(np.float32) for column, values in levels.items()}


def build_targets(schema: Schema, y: np.ndarray) -> np.ndarray:
    """Return (n, k) targets: class indicators, a fixed random projection of them, or the first regression targets."""
    dimension_count = count_target_dimensions(schema)
    if schema.classes is None:
        return y.reshape(len(y), schema.n_targets)[:, :dimension_count]
    if len(schema.classes) > dimension_count > 1:
        return np.asarray(mix_bits(y[:, None] * dimension_count + np.arange(dimension_count)) / 2.0**64)
    return np.asarray(y[:, None] == np.arange(len(schema.classes))[-dimension_count:], np.float64)


def _sum_rows(group_indices: np.ndarray, row_indices: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return, for each group g, the sum of `values[row_indices[i]]` over the i with `group_indices[i] == g`."""
    entries = np.ones(len(row_indices)), (group_indices, row_indices)
    return np.asarray(sparse.coo_array(entries, shape=(group_count, len(values))).tocsc() @ values)
