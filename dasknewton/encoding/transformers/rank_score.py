"""Standardized ranks of numeric columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.ranks import RankMap
from dasknewton.encoding.transformers.base import DenseBatch, OnnxBatch
from dasknewton.encoding.transformers.rank_base import RankTransformer, stack_rank_maps

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class RankScore(RankTransformer):
    """The mid-rank times `factor`, which gives a continuous column the standard deviation `spec.rank_scale`."""

    kind = "rank_score"

    factor: float

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        if not context.spec.rank_scale:
            return None
        columns = np.flatnonzero(context.is_numeric & (context.level_counts > 2))
        if not 0 < len(columns) <= context.spec.bin_budget // 2:
            return None
        rank_maps = [RankMap.from_sorted_values(context.sorted_columns[column]) for column in columns]
        return cls(columns, columns, *stack_rank_maps(rank_maps), context.spec.rank_scale * 12**0.5)

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        np.multiply(self.compute_ranks(batch).T, self.factor, out=out)

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        return graph.add_node("Mul", self.build_rank_nodes(graph, batch), np.float32(self.factor))

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [f"{column.name}:rank" for column in columns]
