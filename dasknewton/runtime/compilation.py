"""Pure functions of dask arrays, traced once into templates and then submitted on any values of the same structure.

Such a function takes `Ops`, then pytrees of arrays, then keyword-only settings. Outside a trace, a leaf of a pytree is
a `BlockArray` or a scalar: a small value or a handle. Booleans, tilings and the settings are static, so each of their
values gets its own template.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from itertools import islice
from threading import Lock
from typing import Any, Concatenate

import optree

from dasknewton.graphs.blockwise import BlockwiseOps
from dasknewton.graphs.grid import Chunks, Network, Partition
from dasknewton.graphs.ops import Array, Ops
from dasknewton.graphs.placement import Granularity, Placement
from dasknewton.graphs.sampling import Tiling
from dasknewton.graphs.template import Origin, Template, compile_template
from dasknewton.runtime.base import Handle, Runtime, align_array

_MAX_CACHED_TEMPLATES = 128
_STATIC_TYPES = (bool, Tiling)


@dataclass(frozen=True)
class BlockArray:
    """A dask array between submissions: its chunk grid, and a handle or a value for each block, in C order."""

    chunks: Chunks
    blocks: list[Any]


def list_blocks(tree: Any) -> list[Any]:
    """Return the blocks of every leaf of `tree`. A scalar is its own block."""
    leaves = optree.tree_leaves(tree)
    return [block for leaf in leaves for block in (leaf.blocks if isinstance(leaf, BlockArray) else (leaf,))]


def replace_blocks[T](tree: T, blocks: Iterable[Any]) -> T:
    """Return `tree` with other `blocks`, given in the order of `list_blocks`."""
    remaining = iter(blocks)

    def replace_leaf(leaf: Any) -> Any:
        if isinstance(leaf, BlockArray):
            return BlockArray(leaf.chunks, list(islice(remaining, len(leaf.blocks))))
        return next(remaining)

    return optree.tree_map(replace_leaf, tree)


@dataclass(frozen=True)
class _CompiledFunction:
    template: Template
    outputs: Any  # a pytree with the structure and the chunks of the result


_cache: dict[Hashable, _CompiledFunction] = {}
_cache_lock = Lock()


class Executor:
    """Runs functions of one network on a runtime. Host code passes it where a traced function passes its `Ops`."""

    def __init__(self, runtime: Runtime, network: Network, placement: Placement) -> None:
        self.runtime, self.network, self.grid, self.placement = runtime, network, network.grid, placement
        self._key = self._build_key(network), placement

    def create_vector(self, create_block: Callable[[int, int, int], Any]) -> list[BlockArray]:
        """Return a vector whose block for each partition is `create_block(m, i, o)`."""
        partitions = self.grid.partitions
        return [
            BlockArray(
                self.grid.get_chunks(m), [create_block(*partition) for partition in partitions if partition[0] == m]
            )
            for m in self.grid.matrix_indices
        ]

    def compute_vector(self, compute_block: Callable[[int, int, int], Any]) -> list[BlockArray]:
        """Like `create_vector`, but run `compute_block` on the worker that owns each partition."""
        tasks: dict[Hashable, list[Partition]] = {}
        for partition in self.grid.partitions:  # The blocks of a large network must be able to travel separately.
            tasks.setdefault(self._get_owner(partition) if self.placement.is_fused else partition, []).append(partition)
        handles: dict[Partition, Handle] = {}
        for partitions in tasks.values():
            task = partial(_compute_blocks, compute_block, partitions)
            result = self.runtime.submit_task("start", task, (), self._get_owner(partitions[0]))
            handles |= {partition: Handle(result, index) for index, partition in enumerate(partitions)}
        return self.create_vector(lambda *partition: handles[partition])

    def scatter_vector(self, read_block: Callable[[int, int, int], Any]) -> list[BlockArray]:
        """Like `create_vector`, but send each block to the worker that owns its partition."""
        scatter = self.runtime.scatter_value
        return self.create_vector(lambda *partition: scatter(read_block(*partition), self._get_owner(partition)))

    def gather_values(self, *scalars: Any) -> list[Any]:
        return self.runtime.gather_values(scalars)

    def fuse_tasks(self, name: str, granularity: Granularity) -> AbstractContextManager[None]:
        """Tasks are fused only within one trace."""
        return nullcontext()

    def run_function(self, function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
        """Queue the tasks of `function(ops, *arguments, **settings)`, and return its result as handles."""
        leaves, structure = optree.tree_flatten(arguments)
        settings_key = self._build_key(tuple(settings.items()))
        key = function, self._key, settings_key, structure, tuple(map(_describe_leaf, leaves))
        if (compiled := _cache.get(key)) is None:
            compiled = self._trace_function(partial(function, **settings), leaves, structure)
            with _cache_lock:
                if len(_cache) >= _MAX_CACHED_TEMPLATES:
                    del _cache[next(iter(_cache))]
                _cache[key] = compiled
        inputs = list_blocks([leaf for leaf in leaves if not isinstance(leaf, _STATIC_TYPES)])
        return replace_blocks(compiled.outputs, self._submit_template(compiled.template, inputs))

    def run_loop[T](self, name: str, function: Callable[..., T], carry: T, *arguments: Any, **settings: Any) -> T:
        """Return `function(ops, carry, *arguments, **settings)`, a loop over compiled functions that gathers nothing.

        The result has the structure of `carry`. With an eager placement the whole loop is one task.
        """
        if not self.placement.is_eager:
            return function(self, carry, *arguments, **settings)
        leaves, structure = optree.tree_flatten((carry, *arguments))
        blocks = [leaf.blocks[0] if isinstance(leaf, BlockArray) else leaf for leaf in leaves]
        handles = {handle: index for index, handle in enumerate({b: None for b in blocks if isinstance(b, Handle)})}
        blocks = [_Argument(handles[block]) if isinstance(block, Handle) else block for block in blocks]
        task = partial(_run_eagerly, partial(function, **settings), self.network, structure, blocks)
        result = self.runtime.submit_task(name, task, list(handles), self.placement.worker_offset)
        return replace_blocks(carry, (Handle(result, index) for index in range(len(leaves))))

    def _get_owner(self, partition: Any) -> int:
        return self.placement.worker_offset + self.placement.owner_indices[partition]

    def _build_key(self, value: Any) -> Any:
        """Compare built-in settings by value. A user's object, whose `==` may ignore state, matches in one fit only."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return tuple(map(self._build_key, value))
        if is_dataclass(value) and type(value).__module__.startswith("dasknewton."):
            return type(value), *(self._build_key(getattr(value, field.name)) for field in fields(value))
        return self.runtime.token, id(value)

    def _trace_function(self, function: Callable[..., Any], leaves: list[Any], structure: Any) -> _CompiledFunction:
        ops = BlockwiseOps(self.network, self.placement)
        placeholders = [
            leaf if isinstance(leaf, _STATIC_TYPES) else ops.create_placeholder(getattr(leaf, "chunks", ()))
            for leaf in leaves
        ]
        result = function(ops, *structure.unflatten(placeholders))
        inputs = [leaf for leaf in placeholders if not isinstance(leaf, _STATIC_TYPES)]
        template = compile_template(ops, inputs, optree.tree_leaves(result))
        return _CompiledFunction(template, optree.tree_map(_describe_output, result))

    def _submit_template(self, template: Template, inputs: list[Any]) -> list[Any]:
        results: list[Any] = []

        def resolve_origin(origin: Origin) -> Any:
            task_index, index = origin
            return inputs[index] if task_index is None else Handle(results[task_index], index)

        for task in template.tasks:
            worker_index = None if task.worker_index is None else self.placement.worker_offset + task.worker_index
            arguments = list(map(resolve_origin, task.arguments))
            results.append(
                self.runtime.submit_task(task.name, task.program, arguments, worker_index, task.is_replicable)
            )
        return list(map(resolve_origin, template.outputs))


def compile_function[**P, R](
    function: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Ops | Executor, P], R]:
    """Make `function` submit its template when it is called with an `Executor`. Called with `Ops`, it is inlined."""

    @wraps(function)
    def call_function(ops: Ops | Executor, /, *arguments: P.args, **settings: P.kwargs) -> R:
        if isinstance(ops, Executor):
            return ops.run_function(function, *arguments, **settings)
        return function(ops, *arguments, **settings)

    return call_function


def _compute_blocks(compute_block: Callable[[int, int, int], Any], partitions: list[Partition]) -> list[Any]:
    return [compute_block(*partition) for partition in partitions]


def _describe_leaf(leaf: Any) -> Hashable:
    if isinstance(leaf, BlockArray):
        return tuple(map(len, leaf.chunks))
    return leaf if isinstance(leaf, _STATIC_TYPES) else ()


def _describe_output(array: Array) -> Any:
    return BlockArray(array.chunks, [...] * array.npartitions) if array.ndim else ...


@dataclass(frozen=True)
class _Argument:
    position: int


def _run_eagerly(
    function: Callable[..., Any], network: Network, structure: Any, blocks: list[Any], *values: Any
) -> Any:
    blocks = [values[block.position] if isinstance(block, _Argument) else align_array(block) for block in blocks]
    return structure.child(0).flatten_up_to(function(Ops(network), *structure.unflatten(blocks)))
