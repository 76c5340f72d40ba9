"""Replacement of the numbers that denote a missing value by NaN."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from dasknewton.data.schema import Schema

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


@dataclass(frozen=True, eq=False)
class MissingMarkers:
    """Markers are compared in float32, so that a marker such as -999.9 matches at either precision."""

    declared: np.ndarray  # float32 markers of every column except `categorical_columns`.
    categorical_columns: np.ndarray
    sentinels: np.ndarray  # float32 marker of each dense column, NaN for none. Empty if no column has one.

    @classmethod
    def from_schema(cls, schema: Schema, sentinels: np.ndarray | None = None) -> MissingMarkers:
        with np.errstate(over="ignore"):
            declared = np.array(schema.missing_numbers, np.float32)
        if sentinels is None or np.isnan(sentinels).all():
            sentinels = np.empty(0, np.float32)
        return cls(declared, np.array(schema.categorical, np.int64), sentinels)

    @cached_property
    def is_empty(self) -> bool:
        return not len(self.declared) and not len(self.sentinels)

    def replace_markers(self, x: Any) -> Any:
        """Return dense or CSR `x` with NaN for each marker. `x` is not modified."""
        if self.is_empty:
            return x
        if sparse.issparse(x):
            return sparse.csr_matrix((self.replace_markers(x.data), x.indices, x.indptr), shape=x.shape)
        with np.errstate(over="ignore"):
            rounded = x.astype(np.float32, copy=False)
        is_marker = np.isin(rounded, self.declared)
        is_marker[..., self.categorical_columns] = False
        if len(self.sentinels):
            is_marker |= rounded == self.sentinels
        return np.where(is_marker, np.nan, x)

    def build_onnx_nodes(self, graph: GraphBuilder, x: str, column_count: int, dtype: np.dtype) -> str:
        is_categorical = np.isin(np.arange(column_count), self.categorical_columns)
        markers = [np.where(is_categorical, np.nan, value) for value in self.declared]
        for marker in [*markers, self.sentinels] if len(self.sentinels) else markers:
            is_marker = graph.add_node("Equal", graph.add_cast(x, np.float32), marker.astype(np.float32))
            x = graph.add_node("Where", is_marker, np.array(np.nan, dtype), x)
        return x
