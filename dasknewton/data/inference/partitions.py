"""Any container as row partitions, and functions over them. In-memory data is one partition, processed at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, batched, pairwise
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed, delayed
from scipy import sparse

from dasknewton.data.inference.type_inference import merge_by_column
from dasknewton.data.source import stack_matrices
from dasknewton.locations import open_zarr_store

_MERGE_WIDTH = 8


class Partitions(NamedTuple):
    """Consecutive groups of rows and their lengths. Both may be `Delayed`."""

    values: list[Any]
    lengths: list[Any]

    @property
    def offsets(self) -> list[int]:
        return list(accumulate(self.lengths, initial=0))


def is_zarr(X: Any) -> bool:
    return type(X).__module__.partition(".")[0] == "zarr"


def apply_function(task_name: str, function: Callable[..., Any], *inputs: Any, **constants: Any) -> Any:
    """Call `function` now, or in a task if an input is `Delayed`. Dask does not traverse `constants`."""
    if not any(isinstance(value, Delayed) for value in inputs):
        return function(*inputs, **constants)
    return delayed(partial(function, **constants), name=task_name, pure=False)(*inputs)


def compute_groups(*groups: Sequence[Any]) -> list[list[Any]]:
    """Return `groups` with each `Delayed` replaced by its result, from one evaluation of the graph."""
    results = iter(dask.compute(*(value for group in groups for value in group if isinstance(value, Delayed))))
    return [[next(results) if isinstance(value, Delayed) else value for value in group] for group in groups]


def reduce_partitions(task_name: str, function: Callable[..., Any], partitions: Partitions, **constants: Any) -> Any:
    """Merge, in a tree, the per-column statistics that `function` returns for each partition."""
    level = [apply_function(task_name, function, partition, **constants) for partition in partitions.values]
    while len(level) > 1:
        groups = batched(level, _MERGE_WIDTH, strict=False)
        level = [apply_function("merge-statistics", merge_by_column, *group) for group in groups]
    return level[0]


def _join_columns(*chunks: Any) -> Any:
    if sparse.issparse(chunks[0]):
        return sparse.hstack(chunks, format="csr")
    return np.ma.hstack(chunks) if any(map(np.ma.isMaskedArray, chunks)) else np.hstack(chunks)


def _count_rows(partition: Any) -> int:
    return int(partition.shape[0])


def split_collection(collection: Any) -> Partitions:
    """Return the row partitions of a Dask array or frame.

    The graph is not optimised: X and y then share their common tasks, and stay aligned after a shuffle.
    """
    chunks = collection.to_delayed(optimize_graph=False)
    if not isinstance(chunks, np.ndarray):
        return Partitions(chunks, [apply_function("count-rows", _count_rows, chunk) for chunk in chunks])
    rows = chunks.reshape(len(chunks), -1)
    values = [row[0] if len(row) == 1 else apply_function("join-columns", _join_columns, *row) for row in rows]
    lengths = [
        apply_function("count-rows", _count_rows, value) if np.isnan(length) else length
        for value, length in zip(values, collection.chunks[0])
    ]
    return Partitions(values, lengths)


def _join_slices(*partitions: Any, slices: Sequence[slice], copy: bool) -> Any:
    joined = stack_matrices([partition[rows] for partition, rows in zip(partitions, slices)])
    return joined.copy() if copy else joined


def split_blocks(partitions: Partitions, blocks: Sequence[slice]) -> list[Any]:
    """Return the rows of each block. Tasks copy them, so that a block does not keep a whole partition in memory."""
    offsets, results = np.array(partitions.offsets), []
    for block in blocks:
        first, last = np.searchsorted(offsets, [block.start, block.stop - 1], side="right") - 1
        indices = [index for index in range(first, last + 1) if partitions.lengths[index]]
        slices = [slice(max(block.start - offsets[index], 0), block.stop - offsets[index]) for index in indices]
        values = [partitions.values[index] for index in indices]
        copy = isinstance(values[0], Delayed)
        results.append(apply_function("slice-block", _join_slices, *values, slices=slices, copy=copy))
    return results


@dataclass(frozen=True)
class ZarrReader:
    """Reads rows of a Zarr array. A local array is reopened: a worker without access would read only fill values."""

    array: Any
    directory: str | None

    @classmethod
    def from_array(cls, array: Any) -> ZarrReader:
        root = getattr(array.store, "root", None)
        return cls(array, None) if root is None else cls(None, str(root.resolve() / array.path))

    def __call__(self, rows: slice) -> np.ndarray:
        import zarr

        if self.directory is None:
            return np.asarray(self.array[rows])
        return np.asarray(zarr.open_array(open_zarr_store(self.directory, read_only=True), mode="r")[rows])


def split_zarr(array: Any) -> Partitions:
    """Return one partition for each row of chunks."""
    reader, lengths = ZarrReader.from_array(array), list(array.read_chunk_sizes[0])
    slices = (slice(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))
    return Partitions([delayed(partial(reader, rows), name="read-zarr", pure=False)() for rows in slices], lengths)
