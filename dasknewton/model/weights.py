"""A network's weights as a flat vector, or as blocks in a Zarr group."""

import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import zarr

from dasknewton import config, locations
from dasknewton.graphs.grid import Grid


def requires_weight_store(grid: Grid, dtype: np.dtype) -> bool:
    """Return whether a network is split and exceeds `dasknewton.model-bytes`, so that it stays in Zarr."""
    return grid.is_split and grid.weight_count * dtype.itemsize > config.get_model_bytes()


@dataclass(eq=False)
class ZarrWeightStore:
    """One Zarr array for each partition. Zarr reads a missing chunk as zeros, so each is verified by its CRC-32."""

    location: str = field(repr=False)  # may contain credentials
    checksums: dict[str, int] = field(default_factory=dict)
    prefix: str = "weights"

    @classmethod
    def create_temporary(cls, grid: Grid, blocks: Iterable[np.ndarray]) -> Self:
        """Return a store that is removed when it is garbage collected."""
        store = cls(tempfile.mkdtemp(prefix="dasknewton-model-"))
        weakref.finalize(store, shutil.rmtree, store.location, ignore_errors=True)
        store.write_blocks(grid, blocks)
        return store

    def write_blocks(self, grid: Grid, blocks: Iterable[np.ndarray]) -> None:
        for partition, block in zip(grid.partitions, blocks, strict=True):
            name, block = self._get_array_name(*partition), np.ascontiguousarray(block)
            options: Any = {"compressors": None, "config": {"write_empty_chunks": True}, "zarr_format": 3}
            store = locations.open_zarr_store(locations.join_location(self.location, name))
            with locations.translate_errors(self.location):
                zarr.create_array(store, data=block, chunks=block.shape, **options)
            self.checksums[name] = zlib.crc32(block.data)

    def read_block(self, m: int, i: int, o: int) -> np.ndarray:
        name, model_name = self._get_array_name(m, i, o), locations.redact_credentials(self.location)
        store = locations.open_zarr_store(locations.join_location(self.location, name), read_only=True)
        try:
            with locations.translate_errors(self.location):
                block = np.ascontiguousarray(zarr.open_array(store, mode="r", zarr_format=3)[...])
        except (FileNotFoundError, ValueError) as error:
            raise OSError(f"the model at {model_name} has lost {name}, or is not accessible from this host") from error
        if zlib.crc32(block.data) != self.checksums[name]:
            raise OSError(f"the model at {model_name} is damaged or was replaced: the checksum of {name} differs")
        return block

    def _get_array_name(self, m: int, i: int, o: int) -> str:
        return f"{self.prefix}-{m}-{i}-{o}"


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """A matrix that reads one partition at a time while it is multiplied."""

    grid: Grid
    m: int
    store: ZarrWeightStore

    __array_ufunc__ = None  # so that `array @ matrix` calls `__rmatmul__`

    def __rmatmul__(self, rows: Any) -> np.ndarray:
        out = np.zeros((rows.shape[0], self.grid.widths[self.m + 1]), rows.dtype)
        for i, o in np.ndindex(self.grid.split[self.m : self.m + 2]):
            inputs, outputs = self.grid.get_block_slices(self.m, i, o)
            out[:, outputs] += rows[:, inputs] @ self.store.read_block(self.m, i, o)
        return out


def split_matrices(grid: Grid, matrices: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield contiguous blocks in the order of `grid.partitions`."""
    return (np.ascontiguousarray(matrices[m][grid.get_block_slices(m, i, o)]) for m, i, o in grid.partitions)


def flatten_matrices(matrices: list[np.ndarray]) -> np.ndarray:
    """Return θ in the order of (II.1): for each layer the columns of W, then b."""
    return np.concatenate([part for matrix in matrices for part in (matrix[1:].ravel(order="F"), matrix[0])])


def unflatten_matrices(grid: Grid, theta: Any, dtype: np.dtype) -> list[np.ndarray]:
    theta = np.asarray(theta, dtype)
    if theta.size != grid.weight_count or theta.size != max(theta.shape, default=0):
        raise ValueError(f"the network {grid} has {grid.weight_count} weights, got a vector of shape {theta.shape}")
    matrices, remainder = [], theta.ravel()
    for m in grid.matrix_indices:
        input_count, output_count = grid.widths[m : m + 2]
        columns, biases, remainder = np.split(remainder, [input_count * output_count, (input_count + 1) * output_count])
        matrices.append(np.ascontiguousarray(np.vstack([biases, columns.reshape(output_count, input_count).T])))
    return matrices
