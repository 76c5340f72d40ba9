"""A whole pass as one task for each shard of rows, which processes whole matrices tile by tile."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, override

import numpy as np
import optree
from dask.task_spec import List

from dasknewton.graphs.grid import Chunks, Grid, Network, build_slices
from dasknewton.graphs.ops import Array, Kernel, Operand, Ops, Tiled, Vector
from dasknewton.kernels import dense, sums

if TYPE_CHECKING:
    from dasknewton.graphs.blockwise import BlockwiseOps

type Path = tuple[int, ...]  # the indices that lead to a leaf of a pytree


class _JoinedOps(Ops):
    """The operations on one tile, with each layer's groups joined."""

    @override
    def map_groups(self, name: str, kernel: Kernel | None, out: str, *operands: Operand, m: int) -> Array:
        (array, index), others = operands[0], [other for other, _ in operands[1:]]
        groups = dense.split_groups(array, build_slices(self.grid.get_chunks(m)[index[0] == "o"]))
        return [kernel(group, *others) for group in groups] if kernel else groups


@dataclass(frozen=True)
class _AbstractArray:
    """The block axes of a result of a pass."""

    index: str
    m: int | None = None
    is_grouped: bool = False


class _AbstractOps(Ops):
    """Finds the structure of a pass's results without computing or building anything."""

    @override
    def apply_kernel(self, name: str, kernel: Kernel, out: str, *operands: Operand, m: int | None = None) -> Array:
        return _AbstractArray(out, m)

    collect_blocks = apply_kernel

    @override
    def map_groups(self, name: str, kernel: Kernel | None, out: str, *operands: Operand, m: int) -> Array:
        return _AbstractArray(out, m, is_grouped=True)

    @override
    def unpack_tuples(self, array: Array, length: int) -> Sequence[Array]:
        return [array] * length


def fuse_pass(
    ops: BlockwiseOps, name: str, run_pass: Kernel, rows: Tiled, vectors: Sequence[Vector], is_summed: bool
) -> Any:
    """Return `run_pass(ops, rows, *vectors)` as dask arrays. Either all of its results are sums over rows, or none."""
    row_arrays, row_structure = optree.tree_flatten(rows)
    tile_sizes = row_arrays[0].chunks[-1]
    shard_length = ops.placement.get_shard_length(len(tile_sizes))
    kernel = partial(_run_shard, run_pass, ops.network, row_structure, is_summed)
    blocks = List(*(List(*(block for array in vector for block in ops.list_blocks(array))) for vector in vectors))
    tiles = [
        List(*(ops.get_block(array, *(0,) * (array.ndim - 1), r) for array in row_arrays))
        for r in range(len(tile_sizes))
    ]
    calls = [(kernel, blocks, *tiles[start : start + shard_length]) for start in range(0, len(tiles), shard_length)]
    inputs = row_arrays + [array for vector in vectors for array in vector]
    shards = ops.build_array(name, calls, ((1,) * len(calls),), inputs, index="r")
    if is_summed:
        build_result = partial(_sum_shards, ops, ops.reduce_terms(shards, 0, max_terms=2))
    else:
        build_result = partial(_split_shards, ops, shards, tile_sizes, shard_length)
    abstract_rows = row_structure.unflatten([_AbstractArray("r")] * len(row_arrays))
    return optree.tree_map_with_path(build_result, run_pass(_AbstractOps(ops.network), abstract_rows, *vectors))


def _run_shard(
    run_pass: Kernel, network: Network, row_structure: Any, is_summed: bool, vectors: list[Any], *tiles: list[Any]
) -> Any:
    ops, grid = _JoinedOps(network), network.grid
    matrices = list(map(grid.join_blocks, vectors)) if grid.is_split else vectors
    results = (run_pass(ops, row_structure.unflatten(tile), *matrices) for tile in tiles)
    return sums.reduce_pairwise(results) if is_summed else list(results)


def _get_block_paths(grid: Grid, path: Path, result: _AbstractArray) -> tuple[Chunks, list[Path]]:
    """Return the chunks of a result without its row axis, and the path to each of its blocks."""
    if not result.is_grouped:
        return ((1,),) * len(result.index.rstrip("r")), [path]
    sizes = grid.groups[(result.m or 0) + (result.index[0] == "o")]
    return (sizes,), [(*path, group_index) for group_index in range(len(sizes))]


def _split_shards(
    ops: BlockwiseOps, shards: Array, tile_sizes: tuple[int, ...], shard_length: int, path: Path, result: _AbstractArray
) -> Array:
    chunks, block_paths = _get_block_paths(ops.grid, path, result)
    calls = [
        (_get_leaf, ops.get_block(shards, r // shard_length), (r % shard_length, *block_path))
        for block_path in block_paths
        for r in range(len(tile_sizes))
    ]
    return ops.select_items(calls, (*chunks, tile_sizes), shards)


def _sum_shards(ops: BlockwiseOps, shards: Array, path: Path, result: _AbstractArray) -> Array:
    """Build the root of the tree separately for each block, so that the block's consumer computes it."""
    grid, terms = ops.grid, ops.list_blocks(shards)
    if result.index == "io" and result.m is not None:
        chunks = grid.get_chunks(result.m)
        block_slices = [grid.get_block_slices(*partition) for partition in grid.partitions if partition[0] == result.m]
        calls: list[Any] = [(_sum_submatrices, path, slices, *terms) for slices in block_slices]
    else:
        chunks, block_paths = _get_block_paths(grid, path, result)
        calls = [(_sum_leaves, block_path, *terms) for block_path in block_paths]
    return ops.build_array("tree-sum", calls, chunks, [shards], merges_with="consumer")


def _get_leaf(tree: Any, path: Path) -> Any:
    return reduce(operator.getitem, path, tree)


def _sum_leaves(path: Path, *trees: Any) -> Any:
    return sums.reduce_pairwise(_get_leaf(tree, path) for tree in trees)


def _sum_submatrices(path: Path, slices: tuple[slice, slice], *trees: Any) -> np.ndarray:
    return np.ascontiguousarray(sums.reduce_pairwise(_get_leaf(tree, path)[..., *slices] for tree in trees))
