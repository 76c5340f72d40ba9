"""Clipped standard scores of numeric columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

STANDARD_LIMIT = 10.0  # The largest magnitude of a scaled value under `EncodingSpec.standard_rules`.
_MAX_SCORE = 1e15  # Its square is finite in float32.


@dataclass(frozen=True, eq=False)
class StandardScore(FeatureTransformer):
    """z = clip((x - shift) * factor, lower, upper), or 0 if x is missing.

    The output is z / sqrt(1 + (z / soft_clip)²), or z if `soft_clip` is None.
    """

    kind = "standard_score"

    shift: np.ndarray
    factor: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    soft_clip: float | None = None

    @classmethod
    def from_limit(cls, columns: np.ndarray, shift: np.ndarray, factor: np.ndarray, limit: float) -> Self:
        return cls(columns, shift, factor, np.full(len(columns), -limit), np.full(len(columns), limit))

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        spec, columns = context.spec, np.flatnonzero(context.is_numeric)
        if not len(columns):
            return None
        if not context.scale:
            return cls.from_limit(columns, np.zeros(len(columns)), np.ones(len(columns)), np.inf)
        location, scale = context.location_and_scale
        factor = np.where(scale > 0, 1 / scale, 0.0)
        if spec.standard_rules:
            return cls.from_limit(columns, location[columns], factor[columns], STANDARD_LIMIT)
        is_varying = factor[columns] > 0
        columns = columns[is_varying] if is_varying.any() else columns[:1]  # A network needs at least one input.
        shift, factor = location[columns], factor[columns] * spec.score_scale
        lower, upper = (
            np.nan_to_num((context.round_values(bound[columns]) - shift) * factor).clip(-_MAX_SCORE, _MAX_SCORE)
            for bound in (context.low, context.high)
        )
        return cls(
            columns,
            shift,
            factor,
            np.minimum(lower, 0),
            np.maximum(upper, 0),
            spec.soft_clip * (spec.score_scale or 1.0),
        )

    @cached_property
    def _parameters(self) -> dict[np.dtype, np.ndarray]:
        parameters = np.array([self.shift, self.factor, self.lower, self.upper])
        with np.errstate(over="ignore"):
            return {np.dtype(dtype): parameters.astype(dtype) for dtype in (np.float32, np.float64)}

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        shift, factor, lower, upper = self._parameters[batch.dtype]
        x = batch.x if self.width == batch.x.shape[1] else batch.x.take(self.columns, axis=1)
        z = np.subtract(x, shift, dtype=batch.dtype)
        z *= factor
        np.minimum(np.maximum(z, lower, out=z), upper, out=z)
        if (is_missing := np.isnan(z)).any():
            np.putmask(z, is_missing, 0)
        if self.soft_clip is not None:
            z /= np.sqrt(1 + np.square(z / self.soft_clip))
        out[...] = z

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        shift, factor, lower, upper = self._parameters[batch.dtype]
        z = graph.add_node("Sub", graph.add_cast(graph.select_columns(batch.x, self.columns), batch.dtype), shift)
        z = graph.replace_nan(graph.add_node("Mul", z, factor), np.zeros((), batch.dtype))
        z = graph.add_cast(graph.add_node("Min", graph.add_node("Max", z, lower), upper), np.float32)
        if self.soft_clip is None:
            return z
        ratio = graph.add_node("Div", z, np.float32(self.soft_clip))
        square = graph.add_node("Add", graph.add_node("Mul", ratio, ratio), np.float32(1))
        return graph.add_node("Div", z, graph.add_node("Sqrt", square))

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [column.name for column in columns]
