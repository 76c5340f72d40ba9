"""The statistics that feature transformers are fitted on, each computed once."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dasknewton.data import Schema
from dasknewton.data.precision import requires_float64
from dasknewton.encoding import robust_statistics
from dasknewton.encoding.spec import EncodingSpec
from dasknewton.encoding.summary import Summary

if TYPE_CHECKING:
    from dasknewton.encoding.booster import Booster
    from dasknewton.encoding.category_targets import CategoryTargets

_MAX_DENSIFIED_COLUMNS = 256  # Sparse input with this many non-empty columns or fewer is densified at any density.
_MIN_DENSITY = 1 / 16  # Sparse input, or one of its columns, is densified if this fraction of it is non-zero.


@dataclass(frozen=True, eq=False)
class FitContext:
    """Dense transformers read the *dense matrix*: the raw matrix, or the `dense_columns` of sparse input.

    Arrays with one element per column refer to the dense matrix.
    """

    schema: Schema
    summary: Summary
    spec: EncodingSpec
    scale: bool = True
    category_targets: CategoryTargets | None = None
    booster: Booster | None = None

    def require_booster(self) -> Booster:
        if self.booster is None:
            raise ValueError("booster is required if spec.rule_count or spec.importance_power is positive, got None")
        return self.booster

    @cached_property
    def raw_sample(self) -> Any:
        return self.summary.sample_matrix() if self.spec.standard_rules else self.summary.sample.x

    @cached_property
    def _column_partition(self) -> tuple[np.ndarray, np.ndarray]:
        summary, all_columns = self.summary, np.arange(len(self.summary.low))
        if not self.schema.sparse:
            return all_columns, all_columns[:0]
        if self.spec.standard_rules:
            return all_columns[:0], all_columns
        columns = np.flatnonzero((summary.low < 0) | (summary.high > 0) | summary.has_missing)
        if len(columns) <= _MAX_DENSIFIED_COLUMNS:
            return columns if len(columns) else all_columns[:1], columns[:0]
        sample = self.raw_sample
        densities = np.bincount(sample.indices, minlength=len(all_columns))[columns] / max(sample.shape[0], 1)
        is_dense = (densities >= _MIN_DENSITY**0.5) | (densities.mean() >= _MIN_DENSITY)
        return columns[is_dense], columns[~is_dense]

    @property
    def dense_columns(self) -> np.ndarray:
        """The raw columns that form the dense matrix."""
        return self._column_partition[0]

    @property
    def sparse_columns(self) -> np.ndarray:
        """The raw columns that stay sparse."""
        return self._column_partition[1]

    @cached_property
    def sample(self) -> np.ndarray:
        """The sample of the dense matrix, with at least one row."""
        if not self.raw_sample.shape[0]:
            return np.full((1, len(self.dense_columns)), np.nan)
        return self.raw_sample[:, self.dense_columns].toarray() if self.schema.sparse else self.raw_sample

    @cached_property
    def low(self) -> np.ndarray:
        return self.summary.low[self.dense_columns]

    @cached_property
    def high(self) -> np.ndarray:
        return self.summary.high[self.dense_columns]

    @cached_property
    def is_numeric(self) -> np.ndarray:
        """Whether each column is a number, a boolean or a date."""
        return ~np.isin(self.dense_columns, self.schema.categorical)

    @cached_property
    def is_date(self) -> np.ndarray:
        dates = [index for index, column in enumerate(self.schema.columns) if column.kind == "date"]
        return np.isin(self.dense_columns, dates)

    @cached_property
    def precise(self) -> bool:
        """Whether some numeric column needs float64 arithmetic."""
        if not self.scale:
            return False
        magnitudes = np.maximum(-self.low, self.high)[self.is_numeric]
        is_extreme = (magnitudes > 1e37) | ((magnitudes > 0) & (magnitudes < 1e-30))
        return requires_float64(self.sample[:, self.is_numeric]) or bool(is_extreme.any())

    @cached_property
    def sorted_columns(self) -> np.ndarray:
        """The sample as (columns, rows). It is rounded first, so that results do not depend on the raw dtype."""
        columns = np.array(self.sample.T, np.float64 if self.precise else np.float32, order="C")
        columns.sort()
        return columns

    def round_values(self, values: np.ndarray) -> np.ndarray:
        """Return float64 `values` rounded to the precision of `sorted_columns`."""
        return values.astype(self.sorted_columns.dtype).astype(np.float64)

    @cached_property
    def level_counts(self) -> np.ndarray:
        return robust_statistics.count_levels(self.sorted_columns)

    @cached_property
    def sentinels(self) -> np.ndarray:
        return np.where(self.is_numeric & self.scale, robust_statistics.find_sentinels(self.sorted_columns), np.nan)

    @cached_property
    def missing_sentinels(self) -> np.ndarray:
        """The sentinels that are treated as missing values."""
        return self.sentinels if self.spec.standard_rules else np.full_like(self.sentinels, np.nan)

    @cached_property
    def location_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The robust mean and standard deviation of each column, excluding its sentinel."""
        columns = robust_statistics.remove_sentinels(self.sorted_columns, self.sentinels)
        low, high = self.low.astype(columns.dtype), self.high.astype(columns.dtype)
        location, scale = robust_statistics.estimate_location_and_scale(columns, low, high)
        return self.round_values(location), scale.astype(np.float64)
