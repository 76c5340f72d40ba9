"""Soft conjunctions of threshold conditions, taken from the trees of a `Booster`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.booster import TREE_DEPTH
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.transformers.base import DenseBatch, OnnxBatch
from dasknewton.encoding.transformers.rank_base import RankTransformer, stack_rank_maps

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

_RAMP_WIDTH = 0.4  # In ranks, as a multiple of sqrt(t (1 - t)) for the threshold t.
_RULE_SCALE = 0.4
_MAX_SCALING_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Rules(RankTransformer):
    """Output i is `factors[i]` times the product of the ramps `ramp_indices[:, i]`.

    Ramp r is clip(slopes[r] * rank + intercepts[r], 0, 1), for the rank of column `ranked_columns[ramp_sources[r]]`.
    Ramp 0 is the constant 1, which pads short rules. `columns` holds the column of each rule's last condition.
    """

    kind = "rules"
    uses_importance = False

    ramp_sources: np.ndarray
    slopes: np.ndarray  # float32
    intercepts: np.ndarray  # float32
    ramp_indices: np.ndarray  # (TREE_DEPTH, width)
    factors: np.ndarray  # (width,) float32

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        if not context.spec.rule_count or not context.require_booster().rules:
            return None
        booster = context.require_booster()
        rules = booster.rules[: context.spec.rule_count]
        conditions = sorted({condition for rule in rules for condition in rule.conditions})
        ramp_lookup = {condition: index for index, condition in enumerate(conditions, 1)}
        ramp_indices = np.zeros((TREE_DEPTH, len(rules)), np.int64)
        for index, rule in enumerate(rules):
            ramp_indices[: len(rule.conditions), index] = [ramp_lookup[condition] for condition in rule.conditions]
        columns, thresholds, is_above = map(np.array, zip(*conditions))
        ranked_columns, ramp_sources = np.unique(columns, return_inverse=True)
        slopes = np.where(is_above, 1, -1) / (_RAMP_WIDTH * np.sqrt(thresholds * (1 - thresholds)))
        unscaled = cls(
            np.array([rule.conditions[-1].column for rule in rules]),
            ranked_columns,
            *stack_rank_maps([booster.rank_maps[column] for column in ranked_columns.tolist()]),
            ramp_sources=np.array([0, *ramp_sources]),
            slopes=np.array([0, *slopes], np.float32),
            intercepts=np.array([1, *(0.5 - slopes * thresholds)], np.float32),
            ramp_indices=ramp_indices,
            factors=np.ones(len(rules), np.float32),
        )
        sample = context.sample[:: -(-len(context.sample) // _MAX_SCALING_ROWS)]
        deviations = unscaled._evaluate_rules(DenseBatch(sample, context.sorted_columns.dtype)).std(axis=1)
        gains = np.array([rule.gain for rule in rules])
        factors = _RULE_SCALE * (gains / gains.mean()) ** 0.25 * np.sqrt(0.3 / (deviations + 0.03))
        return replace(unscaled, factors=factors.astype(np.float32))

    def _evaluate_rules(self, batch: DenseBatch) -> np.ndarray:
        """Return the (width, n) products of ramps."""
        ramps = self.compute_ranks(batch)[self.ramp_sources]
        ramps *= self.slopes[:, None]
        ramps += self.intercepts[:, None]
        ramps.clip(0, 1, out=ramps)
        products = ramps.take(self.ramp_indices[0], axis=0)
        for indices in self.ramp_indices[1:]:
            products *= ramps.take(indices, axis=0)
        return products

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        np.multiply(self._evaluate_rules(batch).T, self.factors, out=out)

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        ranks = graph.select_columns(self.build_rank_nodes(graph, batch), self.ramp_sources)
        ramps = graph.add_node("Add", graph.add_node("Mul", ranks, self.slopes), self.intercepts)
        ramps = graph.add_node("Clip", ramps, np.float32(0), np.float32(1))
        products = graph.add_node("Mul", graph.select_columns(ramps, self.ramp_indices[0]), self.factors)
        for indices in self.ramp_indices[1:]:
            products = graph.add_node("Mul", products, graph.select_columns(ramps, indices))
        return products

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [f"{column.name}:rule{index}" for index, column in enumerate(columns)]

    def get_group_keys(self) -> np.ndarray:
        return np.zeros_like(self.columns)
