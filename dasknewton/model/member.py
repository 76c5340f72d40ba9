"""One fitted network of a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import dask.array as da
import numpy as np
from dask import delayed

from dasknewton.encoding import NO_FOLD, Preprocessor
from dasknewton.graphs import passes
from dasknewton.graphs.grid import Grid, Network
from dasknewton.graphs.ops import Ops
from dasknewton.kernels.losses import SquaredError
from dasknewton.kernels.tiles import Tile
from dasknewton.model.weights import StoredMatrix, ZarrWeightStore, requires_weight_store

_EMPTY = np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class Member:
    """`weights` holds each matrix with its biases as the leading row, in memory or in a store of its blocks."""

    preprocessor: Preprocessor
    grid: Grid
    activation: str
    weights: list[np.ndarray] | ZarrWeightStore
    fold_index: int = NO_FOLD  # the fold of the training rows that it was validated on

    def replace_blocks(self, blocks: Iterable[np.ndarray]) -> Self:
        """Return this network with other weights, given in the order of `grid.partitions`."""
        if requires_weight_store(self.grid, self.preprocessor.dtype):
            return replace(self, weights=ZarrWeightStore.create_temporary(self.grid, blocks))
        return replace(self, weights=self.grid.join_blocks(blocks))

    def read_block(self, m: int, i: int, o: int) -> np.ndarray:
        if isinstance(self.weights, ZarrWeightStore):
            return self.weights.read_block(m, i, o)
        return np.ascontiguousarray(self.weights[m][self.grid.get_block_slices(m, i, o)])

    def iterate_blocks(self) -> Iterator[np.ndarray]:
        return (self.read_block(*partition) for partition in self.grid.partitions)

    def read_matrices(self) -> list[np.ndarray]:
        return (
            self.grid.join_blocks(self.iterate_blocks()) if isinstance(self.weights, ZarrWeightStore) else self.weights
        )

    def read_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return W and b of each layer."""
        return [(matrix[1:], matrix[0]) for matrix in self.read_matrices()]

    def build_dask_arrays(self) -> list[da.Array]:
        """Return each matrix, biases included, as a dask array whose chunks are the partitions."""
        grid, weights = self.grid, self.weights
        if not isinstance(weights, ZarrWeightStore):
            return [da.from_array(weights[m], grid.get_chunks(m), name=False) for m in grid.matrix_indices]

        def build_block(m: int, i: int, o: int) -> da.Array:
            read = delayed(partial(weights.read_block, m, i, o))()
            return da.from_delayed(read, grid.get_block_shape(m, i, o), self.preprocessor.dtype)

        return [
            da.block([[build_block(m, i, o) for o in range(grid.split[m + 1])] for i in range(grid.split[m])])
            for m in grid.matrix_indices
        ]

    def list_operands(self) -> list[Any]:
        """Return each matrix in the form that a pass multiplies."""
        if isinstance(self.weights, ZarrWeightStore):
            return [StoredMatrix(self.grid, m, self.weights) for m in self.grid.matrix_indices]
        return self.weights

    def compute_outputs(self, inputs: Any, weights: list[Any] | None = None) -> np.ndarray:
        """Return z^L, (outputs, rows), for encoded `inputs`. Other `weights` may have a leading member axis."""
        return passes.compute_outputs(self._ops, Tile(inputs, _EMPTY, _EMPTY), weights or self.list_operands())

    @cached_property
    def _ops(self) -> Ops:
        return Ops(Network(self.grid, self.activation, SquaredError()))  # The outputs do not depend on the loss.

    def __repr__(self) -> str:
        return f"{self.grid} {self.activation}"


def strip_fold_statistics(members: list[Member]) -> tuple[Member, ...]:
    """Return `members` without the per-fold target sums of their encoders, which only training may see."""
    preprocessors = {
        preprocessor: replace(preprocessor, encoder=preprocessor.encoder.without_fold_statistics())
        for preprocessor in dict.fromkeys(member.preprocessor for member in members)
    }
    return tuple(replace(member, preprocessor=preprocessors[member.preprocessor]) for member in members)
