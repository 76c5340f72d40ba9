"""Assignment of rows to cross-validation folds, one block at a time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dasknewton.data import Rows, Schema
from dasknewton.encoding.hashing import compute_row_ids, get_float_bits, hash_rows, mix_bits
from dasknewton.encoding.missing_values import MissingMarkers
from dasknewton.encoding.summary import Summary

NO_FOLD = -1
_MAX_FOLD_COUNT = 127
_KEY_LIMIT = 2**63


@dataclass(frozen=True, eq=False)
class Folds:
    """Each row has a pseudo-random key, and its fold is the number of its class's thresholds that the key reaches.

    The key is a hash of the row's features, so that copies of a row share a fold. Rows whose features are equal by
    chance are independent observations: their key is a hash of their index, which spreads them over the folds.
    """

    fold_count: int
    seed: int
    markers: MissingMarkers
    groups_duplicates: bool  # If false, every key is a hash of the index.
    spread_hashes: np.ndarray  # The feature hashes that are too frequent for one fold.
    thresholds: np.ndarray  # (classes, fold_count - 1) uint64
    is_held_out: np.ndarray  # (classes,) False for a class whose rows all have `NO_FOLD`.

    @classmethod
    def from_summary(cls, schema: Schema, summary: Summary, fold_count: int, seed: int) -> Folds:
        """If `summary.sample` holds every row, the folds of each class differ by at most one row, duplicates aside.

        Otherwise each key is uniformly distributed over the folds.
        """
        if not 1 <= fold_count <= _MAX_FOLD_COUNT:
            raise ValueError(f"fold_count must be between 1 and {_MAX_FOLD_COUNT}, got {fold_count!r}")
        markers, sample, class_counts = MissingMarkers.from_schema(schema), summary.sample, summary.class_counts
        x = _normalize_features(markers, sample.x)
        hashes = hash_rows(x)
        distinct_hashes, counts = np.unique(hashes, return_counts=True)
        uniform_thresholds = np.arange(1, fold_count, dtype=np.uint64) * np.uint64(_KEY_LIMIT // fold_count)
        folds = cls(
            fold_count,
            seed,
            markers,
            groups_duplicates=not _are_duplicates_independent(x, sample.y, hashes, counts),
            spread_hashes=distinct_hashes[counts > max(len(hashes) / fold_count, 1)],
            thresholds=np.tile(uniform_thresholds, (len(class_counts), 1)),
            is_held_out=class_counts > 1,
        )
        if len(hashes) < summary.row_count or not len(hashes):
            return folds
        keys, classes = folds._compute_keys(hashes, summary.sample_ids), folds._get_classes(sample)
        sorted_keys = np.append(keys[np.lexsort((keys, classes))], np.uint64(_KEY_LIMIT))
        stops = class_counts.cumsum()[:, None]
        starts = stops - class_counts[:, None]
        # The fold sizes of a round-robin assignment of all rows, sorted by class: balanced per class and in total.
        sizes = (starts - np.arange(fold_count)) // -fold_count - (stops - np.arange(fold_count)) // -fold_count
        boundaries = starts + sizes.cumsum(axis=1)[:, :-1]
        thresholds = sorted_keys[np.where(boundaries < stops, boundaries, -1)]
        has_several_keys = sorted_keys[starts[:, 0]] < sorted_keys[stops[:, 0] - 1]
        return replace(folds, thresholds=thresholds, is_held_out=folds.is_held_out & has_several_keys)

    def assign(self, rows: Rows, block_index: int) -> np.ndarray:
        """Return the (n,) int8 fold of each row of block `block_index`, or `NO_FOLD` if it is never held out."""
        return self._assign_rows(rows, compute_row_ids(block_index, rows.x.shape[0]))

    def assign_sample(self, summary: Summary) -> np.ndarray:
        """Return the folds that `assign` gives to the rows of `summary.sample`."""
        return self._assign_rows(summary.sample, summary.sample_ids)

    def _assign_rows(self, rows: Rows, row_ids: np.ndarray) -> np.ndarray:
        hashes = hash_rows(_normalize_features(self.markers, rows.x)) if self.groups_duplicates else None
        keys, classes = self._compute_keys(hashes, row_ids), self._get_classes(rows)
        fold_indices = np.zeros(len(keys), np.int8)
        for thresholds in self.thresholds.T:
            fold_indices += keys >= thresholds[classes]
        fold_indices[~self.is_held_out[classes]] = NO_FOLD
        return fold_indices

    def _get_classes(self, rows: Rows) -> np.ndarray:
        return np.zeros(rows.x.shape[0], np.intp) if rows.y is None or len(self.thresholds) == 1 else rows.y

    def _compute_keys(self, hashes: np.ndarray | None, row_ids: np.ndarray) -> np.ndarray:
        if self.groups_duplicates and hashes is not None:
            row_ids = np.where(np.isin(hashes, self.spread_hashes), row_ids, hashes)
        return mix_bits(row_ids ^ mix_bits(np.array([self.seed % 2**64], np.uint64))) >> 1


def _normalize_features(markers: MissingMarkers, x: Any) -> Any:
    """Return `x` with NaN for every missing value, and one code for all values that are not categories."""
    x = markers.replace_markers(x)
    if len(columns := markers.categorical_columns):
        x = x.copy()
        x[:, columns] = np.maximum(x[:, columns], -1)
    return x


def _are_duplicates_independent(x: Any, y: np.ndarray | None, hashes: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the rows with equal features are separate observations, not copies.

    They are if they make up most of the table and their labels often differ, or if independent columns would give
    about as many equal pairs.
    """
    if len(counts) == len(hashes):
        return False
    if y is not None and 2 * len(counts) <= len(hashes):
        order = np.argsort(hashes, kind="stable")
        is_duplicate = np.diff(hashes[order]) == 0
        labels = y.reshape(len(y), -1)[order]
        is_different = (labels[1:] != labels[:-1]).any(axis=1)
        if is_different[is_duplicate].mean() > 0.1 * (is_different[~is_duplicate].mean() if len(counts) > 1 else 1):
            return True
    observed_probability = (counts * (counts - 1.0)).sum() / (len(hashes) * (len(hashes) - 1.0))
    return bool(np.log(observed_probability / 2) <= _compute_log_collision_probability(x))


def _compute_log_collision_probability(x: Any) -> float:
    """Return the log probability that two rows of `x` would be equal if its columns were independent."""
    entries, row_count = sparse.coo_array(x), x.shape[0]
    keys, counts = np.unique(entries.col.astype(np.int64) << 32 | get_float_bits(entries.data), return_counts=True)
    _, columns = np.unique(keys >> 32, return_inverse=True)
    zero_counts = row_count - np.bincount(columns, counts)
    pair_counts = np.bincount(columns, counts * (counts - 1.0)) + zero_counts * (zero_counts - 1)
    return float(np.log(np.maximum(pair_counts, 1) / (row_count * (row_count - 1.0))).sum())
