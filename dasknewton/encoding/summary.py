"""Bounded statistics of the training rows, computed per block and merged."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dasknewton.data import Rows, Schema
from dasknewton.encoding.hashing import compute_row_ids
from dasknewton.encoding.missing_values import MissingMarkers

MAX_SAMPLE_ROWS = 20_480
_MAX_STANDARD_SAMPLE_ROWS = 4096
_MIN_SAMPLE_ROWS = 512
_BLOCK_OVERSAMPLING = 4  # A block contributes up to this multiple of an equal share, since block sizes differ.


class Summary(NamedTuple):
    """Exact ranges and counts, and samples for all other statistics. Rows of weight zero are excluded."""

    row_count: int
    low: np.ndarray  # (d,) float64; +inf for a column without values.
    high: np.ndarray  # (d,) float64; -inf for a column without values.
    has_missing: np.ndarray  # (d,) bool
    category_counts: tuple[np.ndarray, ...]  # One array for each categorical column.
    class_counts: np.ndarray  # Rows of each class; (row_count,) as one element if there are no class labels.
    standard_sample: tuple[Any, ...]  # Raw matrices: the sample that `STANDARD_SPEC` is fitted on.
    sample: Rows  # The rows with the `sample_capacity` smallest ids, in source order.
    sample_ids: np.ndarray  # See `compute_row_ids`.
    sample_capacity: int

    @classmethod
    def from_rows(cls, schema: Schema, rows: Rows, index: int, n_blocks: int) -> Summary:
        """Summarize block `index` of `n_blocks`. Raise `ValueError` if a feature is infinite."""
        row_ids = compute_row_ids(index, rows.x.shape[0])
        if rows.w is not None and not rows.w.all():
            row_ids, rows = row_ids[rows.w != 0], _take_rows(rows, rows.w != 0)
        x = MissingMarkers.from_schema(schema).replace_markers(rows.x)
        low, high, has_missing = _compute_sparse_ranges(x) if schema.sparse else _compute_dense_ranges(x)
        if (is_infinite := np.isneginf(low) | np.isposinf(high)).any():
            column = int(is_infinite.argmax())
            raise ValueError(
                f"X contains infinity in column {repr(schema.columns[column].name) if schema.columns else column}: "
                "replace it by a finite number, or by NaN if the value is missing"
            )
        category_counts = tuple(
            np.bincount(x[x[:, column] >= 0, column].astype(np.intp), minlength=len(schema.columns[column].categories))
            for column in schema.categorical
        )
        if schema.classes is None or rows.y is None:
            class_counts = np.array([x.shape[0]])
        else:
            class_counts = np.bincount(rows.y, minlength=len(schema.classes))
        standard_sample = _draw_standard_sample(x, index, n_blocks)
        min_capacity = _MAX_STANDARD_SAMPLE_ROWS if schema.sparse else _MIN_SAMPLE_ROWS
        capacity = min(max(2**21 // x.shape[1], min_capacity), MAX_SAMPLE_ROWS)
        block_capacity = min(-(-_BLOCK_OVERSAMPLING * capacity // n_blocks), capacity)
        sample = _select_smallest_ids(rows._replace(x=x), row_ids, block_capacity)
        return cls(
            x.shape[0], low, high, has_missing, category_counts, class_counts, (standard_sample,), *sample, capacity
        )

    def merge(self, other: Summary) -> Summary:
        rows = Rows(*(None if a is None else _stack_rows((a, b)) for a, b in zip(self.sample, other.sample)))
        return Summary(
            self.row_count + other.row_count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.has_missing | other.has_missing,
            tuple(a + b for a, b in zip(self.category_counts, other.category_counts)),
            self.class_counts + other.class_counts,
            self.standard_sample + tuple(part for part in other.standard_sample if part.shape[0]),
            *_select_smallest_ids(rows, np.concatenate([self.sample_ids, other.sample_ids]), self.sample_capacity),
            self.sample_capacity,
        )

    def sample_matrix(self) -> Any:
        """Return `standard_sample` as one matrix."""
        return _stack_rows(self.standard_sample)


def _stack_rows(parts: tuple[Any, ...]) -> Any:
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def _take_rows(rows: Rows, selection: np.ndarray) -> Rows:
    return Rows(*(None if part is None else part[selection] for part in rows))


def _select_smallest_ids(rows: Rows, row_ids: np.ndarray, capacity: int) -> tuple[Rows, np.ndarray]:
    if len(row_ids) <= capacity:
        return rows, row_ids
    indices = np.flatnonzero(row_ids < np.partition(row_ids, capacity)[capacity])
    return _take_rows(rows, indices), row_ids[indices]


def _draw_standard_sample(x: Any, index: int, block_count: int) -> Any:
    size = _MAX_STANDARD_SAMPLE_ROWS
    if not sparse.issparse(x):
        size = min(max(2**20 // x.shape[1], _MIN_SAMPLE_ROWS), size)
    row_count = min((index + 1) * size // block_count - index * size // block_count, x.shape[0])
    return x[np.sort(np.random.default_rng(index).choice(x.shape[0], row_count, replace=False, shuffle=False))]


def _compute_sparse_ranges(x: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    has_zero = np.bincount(x.indices, minlength=x.shape[1]) < x.shape[0]
    low, high = np.where(has_zero, 0, np.inf), np.where(has_zero, 0, -np.inf)
    values, has_missing = x.data.astype(np.float64), np.zeros(x.shape[1], bool)
    np.fmin.at(low, x.indices, values)
    np.fmax.at(high, x.indices, values)
    has_missing[x.indices[np.isnan(values)]] = True
    return low, high, has_missing


def _compute_dense_ranges(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low, high = _reduce_rows(np.minimum, x, np.inf), _reduce_rows(np.maximum, x, -np.inf)
    if (has_missing := np.isnan(low)).any():
        low, high = _reduce_rows(np.fmin, x, np.inf), _reduce_rows(np.fmax, x, -np.inf)
    return low, high, has_missing


def _reduce_rows(operation: np.ufunc, x: np.ndarray, initial: float) -> np.ndarray:
    """Reduce over axis 0. NumPy is slow on short rows, so these are first reshaped into long ones."""
    row_count, column_count = x.shape
    group_size = max(512 // column_count, 1)
    if group_size > 1 and row_count > group_size:
        stop = row_count - row_count % group_size
        reduced = operation.reduce(x[:stop].reshape(-1, group_size * column_count))
        x = np.concatenate([reduced.reshape(group_size, column_count), x[stop:]])
    return np.asarray(operation.reduce(x, initial=initial), np.float64)
