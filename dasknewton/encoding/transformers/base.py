"""The interface of a feature transformer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.serialization import deserialize_fields, serialize_fields

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder


class DenseBatch(NamedTuple):
    x: np.ndarray  # (n, d) float32 or float64, with NaN for every missing value.
    dtype: np.dtype  # The precision of arithmetic on `x`.
    fold_indices: np.ndarray | None = None


class OnnxBatch(NamedTuple):
    x: str  # The name of an (n, d) tensor, with NaN for every missing value.
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class FeatureTransformer[Batch = DenseBatch](ABC):
    """A fitted, immutable map from columns to `width` outputs. Its fields are scalars and arrays."""

    kind: ClassVar[str]  # The stored name of the class.
    is_centered: ClassVar[bool] = False  # If true, the encoder subtracts no mean from the outputs.
    uses_importance: ClassVar[bool] = True  # If true, the encoder scales the outputs by the importance of `columns`.

    columns: np.ndarray  # (width,) The column that each output is computed from.

    @property
    def width(self) -> int:
        return len(self.columns)

    @classmethod
    @abstractmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        """Return the fitted transformer, or None if it applies to no column."""

    @abstractmethod
    def transform_columns(self, batch: Batch, out: np.ndarray) -> None:
        """Write the outputs for `batch` to `out`, of shape (n, width)."""

    @abstractmethod
    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        """Add the nodes that compute `transform_columns` in float32, and return the name of the result."""

    @abstractmethod
    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        """Return the name of each output, where `columns[i]` is the source of output `i`."""

    def get_group_keys(self) -> np.ndarray:
        """Return an integer for each output. Outputs with equal keys share a penalty."""
        return self.columns

    def get_used_levels(self) -> dict[int, np.ndarray]:
        """Return, by column, the category codes or numeric values that are distinguished from unseen ones."""
        return {}

    def without_fold_statistics(self) -> Self:
        return self

    def serialize_state(self) -> dict[str, Any]:
        return serialize_fields(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**deserialize_fields(state))
