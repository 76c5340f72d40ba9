"""Passes over the rows before training: statistics of features, targets and weights, and a digest."""

import hashlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dasknewton.data import Rows, Schema, Source, concatenate
from dasknewton.encoding import CategoryTargets, Folds, Summary
from dasknewton.kernels.losses import Huber, Loss
from dasknewton.session import Session

_TARGET_SAMPLE_SIZE = 4096
_MAD_TO_STANDARD_DEVIATION = 1.4826
_CONSTANT_TARGET_SCALE = 1e-6  # relative to the constant, so that the network's outputs do not disturb it


class TargetStatistics(NamedTuple):
    """Sums over the rows of non-zero weight: for each class, or over all rows in regression."""

    row_count: int
    weight_sums: np.ndarray
    weight_magnitudes: np.ndarray
    weight_squares: np.ndarray
    mean: Any = 0.0  # This and the following fields describe the regression targets.
    square_sum: Any = 0.0  # about the mean
    minimum: Any = np.inf
    maximum: Any = -np.inf
    sample: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_rows(cls, schema: Schema, rows: Rows, block_count: int) -> TargetStatistics:
        assert rows.y is not None
        y, w = rows.y, np.ones(len(rows.y)) if rows.w is None else rows.w
        if schema.classes is not None:
            return cls(
                int(np.count_nonzero(w)), *(np.bincount(y, part, len(schema.classes)) for part in (w, np.abs(w), w * w))
            )
        y, magnitudes = y[w != 0], np.abs(w[w != 0])
        if not len(y):
            return cls(0, np.zeros(1), np.zeros(1), np.zeros(1))
        mean, sample = np.average(y, axis=0, weights=magnitudes), y[:: -(-len(y) * block_count // _TARGET_SAMPLE_SIZE)]
        weight_sums = w.sum(keepdims=True), magnitudes.sum(keepdims=True), np.square(w).sum(keepdims=True)
        return cls(len(y), *weight_sums, mean, magnitudes @ (y - mean) ** 2, y.min(), y.max(), (sample,))

    def merge(self, other: TargetStatistics) -> TargetStatistics:
        weight, other_weight = self.weight_magnitudes.sum(), other.weight_magnitudes.sum()
        fraction, difference = other_weight / (weight + other_weight) if other_weight else 0.0, other.mean - self.mean
        return TargetStatistics(
            self.row_count + other.row_count,
            self.weight_sums + other.weight_sums,
            self.weight_magnitudes + other.weight_magnitudes,
            self.weight_squares + other.weight_squares,
            self.mean + fraction * difference,
            self.square_sum + other.square_sum + weight * fraction * difference**2,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.sample + other.sample,
        )

    def compute_scaling(self, loss: Loss, scale: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift and the scale that bring regression targets to the range that suits `loss`."""
        shift, spread = np.asarray(self.mean), np.sqrt(self.square_sum / self.weight_magnitudes.sum())
        if getattr(loss, "link", None) == "exp":
            if self.minimum < 0:
                raise ValueError(f"the Poisson loss needs targets of at least 0, got {self.minimum:g} in y")
            shift, spread = np.zeros_like(shift), shift
        elif isinstance(loss, Huber):  # Outliers must not widen the range in which the loss is quadratic.
            shift = np.median(sample := np.concatenate(self.sample), axis=0)
            robust_spread = _MAD_TO_STANDARD_DEVIATION * np.median(np.abs(sample - shift), axis=0)
            spread = np.where(robust_spread > 0, robust_spread, spread)
        if not scale or not hasattr(loss, "link"):  # A user's loss without a link gets the targets unchanged.
            return np.zeros_like(shift), np.ones_like(shift)
        return shift, np.where(spread > 0, spread, _CONSTANT_TARGET_SCALE * np.where(shift == 0, 1.0, np.abs(shift)))


class SourceStatistics(NamedTuple):
    features: Summary
    targets: TargetStatistics


class LabelledSource(NamedTuple):
    source: Source
    targets: TargetStatistics
    folds: Folds | None = None  # With folds, each row is target-encoded from the other folds.


class FoldRows(NamedTuple):
    rows: Rows
    fold_indices: np.ndarray


def summarize_folds(
    session: Session, source: Source, folds: Folds, kept_fold_count: int, numeric_levels: dict[int, np.ndarray] | None
) -> tuple[CategoryTargets | None, FoldRows]:
    """Return the sums for target encoding, unless `numeric_levels` is None, and the rows of the first folds."""
    summarize_block = partial(_summarize_block_folds, source.schema, folds, kept_fold_count, numeric_levels)
    return session.runtime.gather_values([session.reduce_source("survey", source, summarize_block, _merge_folds)])[0]


def summarize_source(session: Session, source: Source) -> SourceStatistics:
    """Return the statistics of features and targets. This also validates every row."""
    summarize_block = partial(_summarize_block, source.schema, len(source.blocks))
    return session.runtime.gather_values([session.reduce_source("survey", source, summarize_block, _merge_statistics)])[
        0
    ]


def summarize_targets(session: Session, source: Source) -> TargetStatistics:
    summarize_block = partial(_summarize_block_targets, source.schema, len(source.blocks))
    handle = session.reduce_source("survey", source, summarize_block, TargetStatistics.merge)
    return session.runtime.gather_values([handle])[0]


def compute_digest(session: Session, source: Source) -> str:
    """Return a hash of every value of the rows, in order."""
    return session.runtime.gather_values([session.reduce_source("digest", source, _hash_block, _hash_parts)])[0].hex()


def _summarize_block_targets(schema: Schema, block_count: int, rows: Rows, index: int) -> TargetStatistics:
    return TargetStatistics.from_rows(schema, rows, block_count)


def _summarize_block(schema: Schema, block_count: int, rows: Rows, index: int) -> SourceStatistics:
    features = Summary.from_rows(schema, rows, index, block_count)
    return SourceStatistics(features, TargetStatistics.from_rows(schema, rows, block_count))


def _summarize_block_folds(
    schema: Schema, folds: Folds, kept_fold_count: int, numeric_levels: Any, rows: Rows, index: int
) -> tuple[CategoryTargets | None, FoldRows]:
    fold_indices, targets = folds.assign(rows, index), None
    if numeric_levels is not None:
        targets = CategoryTargets.from_rows(schema, rows, fold_indices, folds.fold_count, numeric_levels)
        targets = targets._replace(validation_fold_count=kept_fold_count)
    kept = np.flatnonzero((fold_indices >= 0) & (fold_indices < kept_fold_count) & (rows.w is None or rows.w != 0))
    return targets, FoldRows(rows.take(kept), fold_indices[kept])


def _merge_folds(left: tuple[Any, FoldRows], right: tuple[Any, FoldRows]) -> tuple[CategoryTargets | None, FoldRows]:
    rows, fold_indices = zip(left[1], right[1])
    return left[0] and left[0].merge(right[0]), FoldRows(concatenate(rows), np.concatenate(fold_indices))


def _merge_statistics(left: SourceStatistics, right: SourceStatistics) -> SourceStatistics:
    return SourceStatistics(left.features.merge(right.features), left.targets.merge(right.targets))


def _hash_parts(*parts: Any) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.digest()


def _hash_block(rows: Rows, index: int) -> bytes:
    x = (rows.x.data, rows.x.indices, rows.x.indptr) if sparse.issparse(rows.x) else (rows.x,)
    return _hash_parts(*(np.ascontiguousarray(part) for part in (*x, rows.y, rows.w) if part is not None))
