"""Indicators of missing values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class MissingIndicator(FeatureTransformer):
    """1 if the value is missing, for each column that has both missing and present training values."""

    kind = "missing_indicator"

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        has_missing = context.summary.has_missing[context.dense_columns] & (context.low <= context.high)
        columns = np.flatnonzero(has_missing | ~np.isnan(context.missing_sentinels))
        return cls(columns) if len(columns) else None

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        out[...] = np.isnan(batch.x.take(self.columns, axis=1))

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        return graph.add_cast(graph.add_node("IsNaN", graph.select_columns(batch.x, self.columns)), np.float32)

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [f"{column.name}:missing" for column in columns]
