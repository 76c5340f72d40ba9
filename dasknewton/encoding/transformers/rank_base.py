"""The base of transformers that read the ranks of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dasknewton.encoding.ranks import RankMap
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class RankTransformer(FeatureTransformer):
    """Holds a `RankMap` for each of `ranked_columns`, padded to one length by repeating its last knot."""

    ranked_columns: np.ndarray  # (m,)
    knots: np.ndarray  # (m, knots)
    ranks: np.ndarray  # (m, knots)
    missing_ranks: np.ndarray  # (m,)

    def compute_ranks(self, batch: DenseBatch) -> np.ndarray:
        """Return the (m, n) float32 ranks."""
        x = batch.x.T[self.ranked_columns].astype(batch.dtype, copy=False).astype(np.float64, copy=False)
        ranks = np.array([*map(np.interp, x, self.knots, self.ranks)], np.float32)
        np.copyto(ranks, self.missing_ranks[:, None], where=np.isnan(x))
        return ranks

    def build_rank_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        """Return the (n, m) float32 ranks: the first rank plus the increment over each segment."""
        x = graph.add_cast(graph.add_cast(graph.select_columns(batch.x, self.ranked_columns), batch.dtype), np.float64)
        last_axis, widths = np.array([2], np.int64), np.diff(self.knots)
        offsets = graph.add_node("Sub", graph.add_node("Unsqueeze", x, last_axis), self.knots[:, :-1])
        fractions = graph.add_cast(graph.add_node("Div", offsets, np.where(widths > 0, widths, 1)), np.float32)
        fractions = graph.add_node("Clip", fractions, np.float32(0), np.float32(1))
        increments = graph.add_node("Mul", fractions, np.diff(self.ranks).astype(np.float32))
        total = graph.add_node("ReduceSum", increments, last_axis, keepdims=0)
        ranks = graph.add_node("Add", total, self.ranks[:, 0].astype(np.float32))
        return graph.add_node("Where", graph.add_node("IsNaN", x), self.missing_ranks.astype(np.float32), ranks)

    def get_used_levels(self) -> dict[int, np.ndarray]:
        maps = zip(self.ranked_columns.tolist(), self.knots, self.ranks)
        return {column: knots[ranks != ranks[0]] for column, knots, ranks in maps}


def stack_rank_maps(rank_maps: Sequence[RankMap]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `knots`, `ranks` and `missing_ranks` of a `RankTransformer`."""
    indices = np.arange(max(2, *(len(rank_map.knots) for rank_map in rank_maps)))
    return (
        np.array([rank_map.knots.take(indices, mode="clip") for rank_map in rank_maps]),
        np.array([rank_map.ranks.take(indices, mode="clip") for rank_map in rank_maps]),
        np.array([rank_map.missing_rank for rank_map in rank_maps]),
    )
