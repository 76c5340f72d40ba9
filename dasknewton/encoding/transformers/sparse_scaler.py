"""Scaling of columns that stay sparse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.robust_statistics import estimate_sparse_scale
from dasknewton.encoding.transformers.base import FeatureTransformer, OnnxBatch
from dasknewton.encoding.transformers.standard_score import STANDARD_LIMIT, StandardScore

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


class SparseBatch(NamedTuple):
    """The stored values of a CSR matrix that belong to a `SparseScaler`."""

    values: np.ndarray  # NaN if missing.
    output_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class SparseScaler(FeatureTransformer[SparseBatch]):
    """clip(x * factor, -limit, limit), or 0 if x is missing. `columns` are raw columns."""

    kind = "sparse_scaler"
    is_centered = True

    factor: np.ndarray
    limit: float | None

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        columns, summary = context.sparse_columns, context.summary
        if not len(columns):
            return None
        if not context.scale:
            return cls(columns, np.ones(len(columns)), None)
        max_magnitudes = np.maximum(-summary.low, summary.high)[columns].clip(0).astype(np.float32)
        scale = estimate_sparse_scale(context.raw_sample[:, columns].astype(np.float32), max_magnitudes)
        return cls(columns, np.where(scale > 0, 1 / scale.astype(np.float64), 0.0), STANDARD_LIMIT)

    def transform_columns(self, batch: SparseBatch, out: np.ndarray) -> None:
        """Write the scaled values to `out`, which has one element for each of them."""
        np.multiply(batch.values, self.factor[batch.output_indices], out=out, dtype=out.dtype)
        if self.limit is not None:
            out.clip(-self.limit, self.limit, out=out)
        out[np.isnan(out)] = 0

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        score = StandardScore.from_limit(self.columns, np.zeros(self.width), self.factor, self.limit or np.inf)
        return score.build_onnx_nodes(graph, batch)

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [column.name for column in columns]
