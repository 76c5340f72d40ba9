"""Piecewise-linear encoding of numeric columns (Gorishniy, Rubachev and Babenko, 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.robust_statistics import count_values, get_quantile
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class PiecewiseLinear(FeatureTransformer):
    """Output i rises linearly from 0 at `left[i]` to `scale` at `right[i]`, and is constant outside that bin.

    A column has either bins between its quantiles or, if it has none, a bin for each tail in which the softly clipped
    standard score saturates. Either way its outputs determine every value in the training range.
    """

    kind = "piecewise_linear"

    left: np.ndarray
    right: np.ndarray
    fill_values: np.ndarray  # (width,) The substitute for a missing value: the column's median.
    scale: float

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        spec = context.spec
        if not spec.bin_budget:
            return None
        columns = np.flatnonzero(context.is_numeric & (context.level_counts > 2))
        bin_count = limit_bin_count(context.level_counts[columns], spec.bin_count, spec.bin_budget)
        value_counts = count_values(context.sorted_columns)
        low, high = context.round_values(context.low), context.round_values(context.high)
        location, scale = context.location_and_scale
        min_width = np.finfo(context.sorted_columns.dtype).tiny ** 0.8  # The slope must not overflow.
        bins = []
        for column in columns:
            edges = _find_inner_edges(context.sorted_columns[column, : value_counts[column]], bin_count)
            if len(edges):
                intervals = list(pairwise([low[column], *edges.tolist(), high[column]]))
            else:
                intervals = _find_tails(low[column], high[column], location[column], spec.soft_clip * scale[column])
            bins += [(column, left, right) for left, right in intervals if right - left > min_width]
        if not bins:
            return None
        sources, left, right = (np.array(values) for values in zip(*bins[: spec.bin_budget]))
        medians = get_quantile(context.sorted_columns, 0.5, 0, value_counts)
        return cls(sources, context.round_values(left), right, medians[sources], spec.bin_scale)

    @cached_property
    def _parameters(self) -> dict[np.dtype, np.ndarray]:
        with np.errstate(over="ignore"):
            parameters = np.array([self.left, self.scale / (self.right - self.left), self.fill_values])
            return {np.dtype(dtype): parameters.astype(dtype) for dtype in (np.float32, np.float64)}

    @cached_property
    def _column_layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct columns, the first output of each, and its number of outputs."""
        return np.unique(self.columns, return_index=True, return_counts=True)

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        left, slope, fill_values = self._parameters[batch.dtype]
        columns, starts, bin_counts = self._column_layout
        x = batch.x.take(columns, axis=1).astype(batch.dtype, copy=False)
        if (is_missing := np.isnan(x)).any():
            np.copyto(x, fill_values[starts], where=is_missing)
        z = x.repeat(bin_counts, axis=1)
        z -= left
        z *= slope
        z.clip(0, self.scale, out=out)

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        left, slope, fill_values = self._parameters[batch.dtype]
        x = graph.replace_nan(graph.add_cast(graph.select_columns(batch.x, self.columns), batch.dtype), fill_values)
        z = graph.add_cast(graph.add_node("Mul", graph.add_node("Sub", x, left), slope), np.float32)
        return graph.add_node("Clip", z, np.float32(0), np.float32(self.scale))

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        _, starts, bin_counts = self._column_layout
        bin_indices = np.arange(self.width) - starts.repeat(bin_counts)
        return [f"{column.name}:bin{index}" for column, index in zip(columns, bin_indices)]


def limit_bin_count(level_counts: np.ndarray, bin_count: int, bin_budget: int) -> int:
    """Return the most bins per column, up to `bin_count`, with which all columns fit in `bin_budget`; 0 if below 2."""
    counts = range(bin_count, 1, -1)
    return next((count for count in counts if np.minimum(level_counts - 1, count).sum() <= bin_budget), 0)


def _find_inner_edges(sorted_values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the quantiles strictly inside the range, or all inner levels if `bin_count` bins can separate them."""
    if not bin_count:
        return sorted_values[:0]
    edges = sorted_values[np.append(True, sorted_values[1:] > sorted_values[:-1])]
    if len(edges) > bin_count + 1:
        edges = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, bin_count + 1).round().astype(np.intp)])
    return edges[1:-1]


def _find_tails(low: float, high: float, location: float, radius: float) -> list[tuple[float, float]]:
    """Return the parts of the range beyond `location ± radius` that are longer than `radius`."""
    tails = [(low, location - radius), (location + radius, high)]
    return [(left, right) for left, right in tails if right - left > radius]
