"""One-hot encoding of frequent categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.category_targets import select_categorical_columns
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.spec import MIN_LEVEL_ROWS
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

MAX_ONE_HOT_WIDTH = 4096


@dataclass(frozen=True, eq=False)
class OneHot(FeatureTransformer):
    """Output i is `scale` if column `columns[i]` holds `codes[i]`, else 0. Outputs are sorted by column and code."""

    kind = "one_hot"

    codes: np.ndarray
    scale: float = 1.0

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        spec, summary = context.spec, context.summary
        # In a table of a few dozen rows, a category with two rows is not rare.
        min_rows = min(max(summary.row_count // (200 if spec.standard_rules else 20), 2), MIN_LEVEL_ROWS)
        excluded = () if spec.one_hot_with_targets else select_categorical_columns(context.schema, summary, spec)
        candidates = [
            (-counts[code], column, code)
            for column, counts in zip(context.schema.categorical, summary.category_counts)
            if column not in excluded
            for code in np.argsort(-counts, kind="stable")[: spec.max_one_hot_levels]
            if counts[code] >= min_rows
        ]
        if not candidates:
            return None
        columns, codes = np.array(sorted(entry[1:] for entry in sorted(candidates)[:MAX_ONE_HOT_WIDTH]), np.int64).T
        return cls(columns, codes, spec.one_hot_scale)

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The distinct columns, their code limits, their offsets in the table, and the table of output indices.

        A column's section of the table covers the codes from -1 to its limit, and holds -1 for those without an output.
        """
        columns, counts = np.unique(self.columns, return_counts=True)
        limits = self.codes[counts.cumsum() - 1] + 1
        offsets = (limits + 2).cumsum() - limits - 1
        table = np.full((limits + 2).sum(), -1)
        table[np.repeat(offsets, counts) + self.codes] = np.arange(self.width)
        return columns, limits.astype(np.float32), offsets, table

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        columns, limits, offsets, table = self._lookup
        codes = np.minimum(np.fmax(batch.x.take(columns, axis=1), -1), limits).astype(np.intp)
        output_indices = table.take(codes + offsets)
        is_hot = output_indices >= 0
        out[...] = 0
        out[is_hot.nonzero()[0], output_indices[is_hot]] = self.scale

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        codes = graph.add_cast(graph.select_columns(batch.x, self.columns), np.float32)
        is_hot = graph.add_node("Equal", codes, self.codes.astype(np.float32))
        return graph.add_node("Where", is_hot, np.float32(self.scale), np.float32(0))

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [f"{column.name}={column.categories[code]}" for column, code in zip(columns, self.codes)]

    def get_used_levels(self) -> dict[int, np.ndarray]:
        columns, starts = np.unique(self.columns, return_index=True)
        return dict(zip(columns.tolist(), np.split(self.codes, starts[1:])))
