"""Detection of columns whose values at prediction time are mostly unlike their training values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.spec import MIN_LEVEL_ROWS

MIN_CHECKED_VALUES = 20
_MIN_NEW_FRACTION = 0.02
_RANGE_MARGIN = 0.25  # As a fraction of the training range.
_MIN_KNOWN_FRACTION = 0.8  # A categorical column is checked if this fraction of its training values is encoded.


@dataclass(frozen=True, eq=False)
class ShiftDetector:
    """Arrays have one element for each column of the dense matrix."""

    low: np.ndarray  # The training range of a numeric column; NaN if the column is not checked.
    high: np.ndarray
    known_fractions: np.ndarray  # Of a categorical column's training values; 0 for other columns, NaN if not recorded.

    @classmethod
    def fit_statistics(cls, context: FitContext, used_codes: dict[int, np.ndarray]) -> ShiftDetector:
        is_checked = context.is_numeric & (context.low < context.high) & ~_find_counters(context)
        known_fractions = np.zeros(len(is_checked))
        for column, counts in zip(context.schema.categorical, context.summary.category_counts):
            if column in used_codes:
                present_count = context.summary.row_count * np.mean(~np.isnan(context.sample[:, column]))
                known_fractions[column] = counts[used_codes[column]].sum() / max(present_count, 1)
        low, high = (np.where(is_checked, bound, np.nan) for bound in (context.low, context.high))
        return cls(low, high, known_fractions)

    def find_shifted_columns(
        self, x: np.ndarray, columns: Sequence[Column], used_codes: dict[int, np.ndarray]
    ) -> list[str]:
        """Return a message for each column of the dense matrix `x` in which most values are out of range or unseen."""
        low, high = self.low, self.high
        margin = _RANGE_MARGIN * (high - low)
        # A positive column in a smaller unit is close to 0, which the margin alone would include.
        lower = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin)
        upper = np.where(high < 0, np.minimum(high + margin, high / 2), high + margin)
        is_counted = ~np.isnan(x) & ((x != 0) | ~((low <= 0) & (high >= 0)))  # 0 is the same in any unit.
        is_outside = (x < lower) | (x > upper)
        for index, codes in used_codes.items():
            if self._get_known_fraction(index, columns[index], codes) >= _MIN_KNOWN_FRACTION:
                is_outside[:, index] = is_counted[:, index] & ~np.isin(x[:, index], codes)
        counts, outside_counts = is_counted.sum(axis=0), is_outside.sum(axis=0)
        messages = []
        for index in np.flatnonzero((counts >= MIN_CHECKED_VALUES) & (2 * outside_counts > counts)).tolist():
            column = columns[index]
            prefix = f"{outside_counts[index] / counts[index]:.0%} of the values in column {column.name!r}"
            if column.kind == "categorical":
                messages.append(f"{prefix} are not among its training categories: check their spelling")
            elif column.kind != "date":
                interval = f"[{low[index]:.6g}, {high[index]:.6g}]"
                messages.append(f"{prefix} are outside its training range {interval}: check their unit")
        return messages

    def find_new_categories(
        self, x: np.ndarray, columns: Sequence[Column], used_codes: dict[int, np.ndarray]
    ) -> list[str]:
        """Return the name of each column of `x` that has many more unseen values than its training rows predict."""
        names = []
        for index, codes in sorted(used_codes.items()):
            is_unseen = ~np.isin(x[~np.isnan(x[:, index]), index], codes)
            # New rows have up to three times the fraction of rare values that the training rows have.
            expected_fraction = 3 * (1 - self._get_known_fraction(index, columns[index], codes))
            if is_unseen.sum() >= MIN_LEVEL_ROWS and is_unseen.mean() > expected_fraction + _MIN_NEW_FRACTION:
                names.append(columns[index].name)
        return names

    def _get_known_fraction(self, index: int, column: Column, codes: np.ndarray) -> float:
        fraction = self.known_fractions[index]
        return float(len(codes) == len(column.categories) if np.isnan(fraction) else fraction)


def _find_counters(context: FitContext) -> np.ndarray:
    """Return whether each column is a serial number: distinct integers that increase or nearly fill their range."""
    x = context.sample
    is_counter = context.level_counts == len(x)
    candidates = x[:, is_counter]
    is_consecutive = (context.high - context.low)[is_counter] <= 4 * context.summary.row_count
    is_increasing = (candidates[1:] > candidates[:-1]).all(axis=0)
    is_counter[is_counter.copy()] = (candidates == np.rint(candidates)).all(axis=0) & (is_consecutive | is_increasing)
    return np.asarray(is_counter)
