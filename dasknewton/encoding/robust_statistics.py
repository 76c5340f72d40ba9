"""Estimates of location and scale that tolerate outliers, sentinels and nearly constant columns.

`sorted_columns` has shape (columns, rows). Each column is sorted, with NaN last.
"""

from typing import Any

import numpy as np

_MIN_QUANTILE_VALUES = 20
_WINSORIZATION_LIMIT = 5.0  # In robust ranges from the median.


def count_values(sorted_columns: np.ndarray) -> np.ndarray:
    """Return the number of values other than NaN in each column."""
    return np.asarray(sorted_columns.shape[1] - np.count_nonzero(np.isnan(sorted_columns), axis=1))


def count_levels(sorted_columns: np.ndarray) -> np.ndarray:
    """Return the number of distinct values in each column, at least 1."""
    return np.asarray(1 + np.count_nonzero(sorted_columns[:, 1:] > sorted_columns[:, :-1], axis=1))


def get_quantile(sorted_columns: np.ndarray, q: float, start: np.ndarray | int, stop: np.ndarray) -> np.ndarray:
    """Return the `q`-quantile of each column's slice `start:stop`."""
    indices = np.clip(np.rint(start + q * (stop - 1 - start)).astype(np.intp), 0, sorted_columns.shape[1] - 1)
    return np.asarray(sorted_columns[np.arange(len(sorted_columns)), indices], np.float64)


def find_sentinels(sorted_columns: np.ndarray) -> np.ndarray:
    """Return each column's sentinel, a frequent value far from all others such as -999, or NaN if it has none."""
    value_counts = count_values(sorted_columns)
    has_many_levels = count_levels(sorted_columns) > _MIN_QUANTILE_VALUES
    sentinels = np.full(len(sorted_columns), np.nan, np.float32)
    for q in (0.995, 0.005):
        candidate = get_quantile(sorted_columns, q, 0, value_counts)
        rounded = candidate.astype(sorted_columns.dtype)[:, None]
        below = np.count_nonzero(sorted_columns < rounded, axis=1)
        above = np.count_nonzero(sorted_columns > rounded, axis=1)
        start, stop = (np.zeros_like(below), below) if q > 0.5 else (value_counts - above, value_counts)
        low, high = get_quantile(sorted_columns, 0.05, start, stop), get_quantile(sorted_columns, 0.95, start, stop)
        nearest = get_quantile(sorted_columns, float(q > 0.5), start, stop)
        is_frequent = value_counts - below - above >= np.maximum(3, value_counts / 200)
        # Among a few levels, such as 0, 4 and 5, gaps are common, so the threshold is higher.
        is_distant = np.abs(candidate - nearest) > np.where(has_many_levels, 2, 10) * (high - low)
        is_distant &= candidate.astype(np.float32) != nearest.astype(np.float32)
        others_vary = (stop - start >= np.maximum(_MIN_QUANTILE_VALUES, value_counts / 20)) & (high > low)
        sentinels = np.where(is_frequent & is_distant & others_vary, candidate.astype(np.float32), sentinels)
    return sentinels


def remove_sentinels(sorted_columns: np.ndarray, sentinels: np.ndarray) -> np.ndarray:
    """Return a sorted copy with NaN for each column's sentinel."""
    result = sorted_columns.copy()
    for index in np.flatnonzero(~np.isnan(sentinels)):
        result[index] = np.sort(np.where(result[index].astype(np.float32) == sentinels[index], np.nan, result[index]))
    return result


def estimate_location_and_scale(
    sorted_columns: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's winsorized mean and standard deviation. The scale of a constant column is 0.

    The *robust range* is the distance from the median that contains 90% of the values other than the median, or the
    whole range (`low`, `high`) if there are few such values. The scale is at least half the robust range, which does
    not affect a normal distribution and prevents amplification of a column that is rarely non-zero.
    """
    dtype, value_counts = sorted_columns.dtype, count_values(sorted_columns)
    median = np.where(value_counts > 0, get_quantile(sorted_columns, 0.5, 0, value_counts), low)
    median = np.nan_to_num(median, posinf=0)
    offsets = sorted_columns - median.astype(dtype)[:, None]
    distances = np.sort(np.abs(offsets))
    median_counts = np.count_nonzero(distances == 0, axis=1)
    robust_range = np.where(
        value_counts - median_counts >= _MIN_QUANTILE_VALUES,
        get_quantile(distances, 0.9, median_counts, value_counts),
        np.maximum(np.maximum(high - median, median - low), 0),
    )
    offsets /= np.where(robust_range > 0, robust_range, 1).astype(dtype)[:, None]
    np.clip(offsets, -_WINSORIZATION_LIMIT, _WINSORIZATION_LIMIT, out=offsets)
    offsets[np.isnan(offsets)] = 0
    mean = offsets.sum(axis=1, dtype=np.float64) / np.maximum(value_counts, 1)
    mean_square = np.square(offsets).sum(axis=1, dtype=np.float64) / np.maximum(value_counts, 1)
    return median + robust_range * mean, robust_range * np.sqrt(np.maximum(mean_square - mean**2, 0.25))


def estimate_sparse_scale(sample: Any, max_magnitudes: np.ndarray) -> np.ndarray:
    """Return each sparse column's largest magnitude, excluding outliers; 0 for an empty column.

    Columns that stay below 1 share one scale, since their ratios are meaningful, as in tf-idf.
    """
    by_column = abs(sample).tocsc()
    by_column.data[np.isnan(by_column.data)] = 0
    by_column.eliminate_zeros()
    counts = np.diff(by_column.indptr)
    values = by_column.data[np.lexsort((by_column.data, np.repeat(np.arange(len(counts)), counts)))]
    frequent = np.flatnonzero(counts >= _MIN_QUANTILE_VALUES)
    upper_deciles = values[by_column.indptr[frequent] + (counts[frequent] - 1) * 9 // 10]
    scale = max_magnitudes.copy()
    scale[frequent] = np.minimum(scale[frequent], _WINSORIZATION_LIMIT * upper_deciles)
    return np.where(scale > 0, np.maximum(scale, min(scale.max(initial=0), 1.0)), 0.0)
