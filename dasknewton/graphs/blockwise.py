"""The operations of `graphs.ops` as blockwise layers of dask arrays, with a tree for every sum."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, override

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dasknewton.graphs import fusion
from dasknewton.graphs.grid import Chunks, Network, build_slices
from dasknewton.graphs.ops import Array, Kernel, Operand, Ops, Tiled, Vector
from dasknewton.graphs.placement import FusionGroup, Granularity, LayerAnnotation, Placement
from dasknewton.graphs.sampling import BatchSpec, take_tile
from dasknewton.kernels import sums

type Call = tuple[Any, ...]  # a function and its arguments

_META = {ndim: np.empty((0,) * ndim, np.float32) for ndim in range(4)}


class BlockwiseOps(Ops):
    """Builds one graph. `annotations` describes each of its layers, in the order of construction."""

    def __init__(self, network: Network, placement: Placement) -> None:
        super().__init__(network)
        self.placement = placement
        self.annotations: dict[str, LayerAnnotation] = {}
        self._serial_numbers = count()
        self._fusion_group = FusionGroup(self._number_name("gauss-newton")) if placement.is_single_task else None

    def create_placeholder(self, chunks: Chunks) -> Array:
        return da.Array({}, self._register_layer("input"), chunks, meta=_META[len(chunks)])

    def build_array(
        self, name: str, calls: list[Call], chunks: Chunks, inputs: list[Array], **annotation: Any
    ) -> Array:
        """Return an array whose blocks, in C order, are `calls` on blocks of `inputs`."""
        block_counts = tuple(map(len, chunks))
        name = self._register_layer(name, block_counts=block_counts, **annotation)
        keys = [(name, *index) for index in np.ndindex(block_counts)]
        layer: Any = {key: Task(key, *call) for key, call in zip(keys, calls, strict=True)}
        return da.Array(HighLevelGraph.from_collections(name, layer, inputs), name, chunks, meta=_META[len(chunks)])

    @staticmethod
    def get_block(array: Array, *index: int) -> TaskRef:
        return TaskRef((array.name, *index))

    def list_blocks(self, array: Array) -> list[TaskRef]:
        return [self.get_block(array, *index) for index in np.ndindex(array.numblocks)]

    @override
    def get_group_slices(self, layer_index: int) -> Array:
        sizes = self.grid.groups[layer_index]
        calls = [(slice, group.start, group.stop) for group in build_slices(sizes)]
        return self.build_array("groups", calls, (sizes,), [], merges_with="consumer")

    @override
    def apply_kernel(self, name: str, kernel: Kernel, out: str, *operands: Operand, m: int | None = None) -> Array:
        summed = "".join(dict.fromkeys(letter for _, index in operands for letter in index if letter not in out))
        return self._sum_trailing_axes(self.collect_blocks(name, kernel, out + summed, *operands, m=m), out, m)

    @override
    def collect_blocks(self, name: str, kernel: Kernel, out: str, *operands: Operand, m: int | None = None) -> Array:
        sizes = {letter: size for array, index in operands for letter, size in zip(index, array.numblocks, strict=True)}
        name = self._register_layer(name, index=out, block_counts=tuple(map(sizes.get, out)), matrix_index=m)
        arguments = [item for operand in operands for item in operand]
        return da.blockwise(kernel, out, *arguments, name=name, meta=_META[len(out)], align_arrays=False)

    @override
    def unpack_tuples(self, array: Array, length: int) -> Sequence[Array]:
        blocks = self.list_blocks(array)
        return [
            self.select_items([(operator.getitem, block, index) for block in blocks], array.chunks, array)
            for index in range(length)
        ]

    def select_items(self, calls: list[Call], chunks: Chunks, source: Array) -> Array:
        """Return an array of parts of the blocks of `source`. The tasks of `source` run the `calls`."""
        return self.build_array("select", calls, chunks, [source], merges_with="producer")

    @override
    def apply_scalar(self, name: str, kernel: Kernel, *scalars: Array) -> Array:
        return self.apply_kernel(name, kernel, "", *((scalar, "") for scalar in scalars))

    @override
    def map_partitions(self, name: str, kernel: Kernel, *vectors: Vector, scalars: Sequence[Array] = ()) -> list[Array]:
        shared = [(scalar, "") for scalar in scalars]
        with self.fuse_tasks(name, "worker"):
            return [
                self.apply_kernel(name, kernel, "io", *((array, "io") for array in arrays), *shared, m=m)
                for m, arrays in enumerate(zip(*vectors))
            ]

    def extract_partitions(self, name: str, kernel: Kernel, *vectors: Vector) -> list[Array]:
        """Like `map_partitions`, for cheap results that other workers fetch without the blocks they came from."""
        results = self.map_partitions(name, kernel, *vectors)
        if not self._fusion_group:
            self._set_merging(results, "nothing" if self.placement.is_remote else "producer")
        return results

    def collect_partitions(self, kernel: Kernel, vector: Vector, **annotation: Any) -> Array:
        """Call `kernel` on the list of all blocks of `vector`."""
        blocks = List(*(block for array in vector for block in self.list_blocks(array)))
        return self.build_array("tree-sum", [(kernel, blocks)], (), list(vector), **annotation)

    @override
    def sum_partitions(self, name: str, kernel: Kernel, *vectors: Vector) -> Array:
        terms = self.extract_partitions(name, kernel, *vectors)
        return self.collect_partitions(sums.reduce_pairwise, terms, matrix_index=0)

    def route_to_partitions(self, name: str, inputs: Vector, outputs: Vector) -> list[Array]:
        """Return for each partition and tile the blocks of its input and output groups. No worker gets another's."""
        with self.fuse_tasks(name, "route"):
            pairs = [
                self.apply_kernel(name, _make_pair, "ior", (inputs[m], "ir"), (outputs[m], "or"), m=m)
                for m in self.grid.matrix_indices
            ]
        if self.placement.get_fusion_scope("route") is None:
            self._set_merging(pairs, "consumer")
        return pairs

    @override
    def load_tiles(self, batch: BatchSpec) -> Tiled:
        calls = [
            (take_tile, self.grid.widths[-1], self.get_block(batch.cursor), self.get_block(buffer), *arguments)
            for buffer, *arguments in batch.list_tile_arguments()
        ]
        chunks = ((batch.tiling.tile_row_count,) * batch.tiling.tile_count,)
        merges_with = "consumer" if self.placement.is_fused else None
        return self.build_array(
            "rows", calls, chunks, [*batch.buffers, batch.cursor], index="r", merges_with=merges_with
        )

    @override
    def map_tiles(self, name: str, run_pass: Kernel, rows: Tiled, *vectors: Vector) -> Tiled:
        if self.placement.is_fused:
            return fusion.fuse_pass(self, name, run_pass, rows, vectors, is_summed=False)
        return run_pass(self, rows, *vectors)

    @override
    def sum_tiles(self, name: str, run_pass: Kernel, rows: Tiled, *vectors: Vector) -> Any:
        if self.placement.is_fused:
            return fusion.fuse_pass(self, name, run_pass, rows, vectors, is_summed=True)
        return run_pass(self, rows, *vectors)

    @override
    def collect_tiles(self, name: str, kernel: Kernel, rows: Tiled, *scalars: Array) -> Array:
        return self.collect_blocks(name, kernel, "", (rows, "r"), *((scalar, "") for scalar in scalars))

    @override
    @contextmanager
    def fuse_tasks(self, name: str, granularity: Granularity) -> Iterator[None]:
        outer_group = self._fusion_group
        if outer_group is None and (scope := self.placement.get_fusion_scope(granularity)):
            is_replicable = granularity == "update" and self.placement.replicates_update
            self._fusion_group = FusionGroup(self._number_name(name), scope, is_replicable)
        yield
        self._fusion_group = outer_group

    @override
    def publish_weights(self, weights: Vector) -> Vector:
        if self.placement.replicates_update or not self.placement.is_fused:
            return weights
        # A task's results travel together, so a separate task keeps the optimiser's state from being sent too.
        outer_group, self._fusion_group = self._fusion_group, FusionGroup(self._number_name("broadcast"))
        calls = [[(_return_block, block) for block in self.list_blocks(array)] for array in weights]
        copies = [
            self.build_array("broadcast", array_calls, array.chunks, [array], merges_with="nothing")
            for array_calls, array in zip(calls, weights)
        ]
        self._fusion_group = outer_group
        return copies

    def reduce_terms(self, terms: Array, kept_ndim: int, max_terms: int) -> Array:
        """Build the lower levels of a tree over the axes after `kept_ndim`, until at most `max_terms` remain."""
        while (term_count := math.prod(terms.numblocks[kept_ndim:])) > max_terms:
            chunks = (*terms.chunks[:kept_ndim], (1,) * -(-term_count // self.placement.fan_in))
            terms = self.build_array("tree-sum", self._list_partial_sums(terms, kept_ndim), chunks, [terms])
        return terms

    def _sum_trailing_axes(self, terms: Array, out: str, m: int | None) -> Array:
        if terms.ndim == len(out):
            return terms
        terms = self.reduce_terms(terms, len(out), self.placement.fan_in)
        is_single_term = math.prod(terms.numblocks[len(out) :]) == 1
        annotation = {"merges_with": "producer"} if is_single_term else {"index": out, "matrix_index": m}
        calls = self._list_partial_sums(terms, len(out))
        return self.build_array("tree-sum", calls, terms.chunks[: len(out)], [terms], **annotation)

    def _list_partial_sums(self, terms: Array, kept_ndim: int) -> list[Call]:
        """Return, for each block of the first `kept_ndim` axes, a sum for each run of `fan_in` terms."""
        summed_indices, fan_in = list(np.ndindex(terms.numblocks[kept_ndim:])), self.placement.fan_in
        return [
            (
                sums.sum_terms,
                *(self.get_block(terms, *kept, *index) for index in summed_indices[start : start + fan_in]),
            )
            for kept in np.ndindex(terms.numblocks[:kept_ndim])
            for start in range(0, len(summed_indices), fan_in)
        ]

    def _set_merging(self, arrays: Sequence[Array], merges_with: Any) -> None:
        for array in arrays:
            self.annotations[array.name] = replace(self.annotations[array.name], merges_with=merges_with)

    def _number_name(self, name: str) -> str:
        return f"{name}-{next(self._serial_numbers)}"

    def _register_layer(self, name: str, **annotation: Any) -> str:
        name = self._number_name(name)
        self.annotations[name] = LayerAnnotation(fusion_group=self._fusion_group, **annotation)
        return name


def _make_pair(first: Any, second: Any) -> tuple[Any, Any]:
    return first, second


def _return_block(block: Any) -> Any:
    return block
