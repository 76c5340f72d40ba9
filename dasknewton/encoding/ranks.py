"""Maps from the values of a column to their mid-ranks in the training sample, between 0 and 1."""

from typing import NamedTuple

import numpy as np

QUANTILE_COUNT = 65


class RankMap(NamedTuple):
    """A piecewise-linear function, constant outside its knots."""

    knots: np.ndarray  # Increasing float64, at most `QUANTILE_COUNT`.
    ranks: np.ndarray
    missing_rank: float

    @classmethod
    def from_sorted_values(cls, sorted_values: np.ndarray) -> RankMap:
        """Fit on a numeric column with NaN last. Missing values rank below all others, or as the median if absent."""
        values = sorted_values[~np.isnan(sorted_values)].astype(np.float64)
        row_count, missing_count = len(sorted_values), len(sorted_values) - len(values)
        knots = np.unique(values) if len(values) else np.zeros(1)
        if len(knots) > QUANTILE_COUNT:
            knots = np.unique(values[np.linspace(0, len(values) - 1, QUANTILE_COUNT).astype(np.intp)])
        ranks = (missing_count + (values.searchsorted(knots) + values.searchsorted(knots, "right")) / 2) / row_count
        return cls(knots, ranks, missing_count / (2 * row_count) if missing_count else 0.5)

    def compute_ranks(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), self.missing_rank, np.interp(values, self.knots, self.ranks))
