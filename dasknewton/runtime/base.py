"""Tasks are queued, and run as one graph when a value is gathered. A result lives as long as a handle to it does."""

import os
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import dask
import dask.threaded
import numpy as np
import optree
import psutil
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef

from dasknewton.kernels.blas import single_blas_thread
from dasknewton.kernels.buffers import release_buffers
from dasknewton.runtime.inlining import Call, Dependency, Key


class WorkersLost(Exception):
    """A worker disconnected or stalled, and a part of the state is lost with it."""


class Bundle(tuple):
    """A task's results. Dask does not traverse a subclass of tuple, so it is sent between workers in one piece."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_bundle, (list(self),)


def _rebuild_bundle(values: list[Any]) -> Bundle:
    return Bundle(optree.tree_map(align_array, values))


def align_array(value: Any) -> Any:
    """Copy a deserialised array that is not aligned: NumPy would bypass BLAS for it, and round differently."""
    return np.require(value, requirements="A") if isinstance(value, np.ndarray) else value


@dataclass(eq=False)
class Result:
    key: Key
    worker_index: int
    value: Any = None  # after the task has run: its bundle on threads, a future on a cluster


@dataclass(frozen=True)
class Handle:
    """A reference to entry `index` of a task's results, or with None to the whole result."""

    result: Result
    index: int | None = None


def execute_task(function: Callable[..., Any], indices: tuple[int | None, ...], *arguments: Any) -> Bundle:
    # A step that is too long may overflow. The solver detects that and rolls back.
    with single_blas_thread, np.errstate(all="ignore"):
        return Bundle(function(*[value if index is None else value[index] for value, index in zip(arguments, indices)]))


def get_memory_limit() -> int:
    """Return this machine's memory in bytes, or its container's limit if that is lower."""
    with suppress(OSError, ValueError):
        return min(psutil.virtual_memory().total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(psutil.virtual_memory().total)


class Runtime:
    """Runs graphs on Dask's threaded scheduler, or on the scheduler function `get`."""

    is_remote = False
    worker_count = 1
    _execute_task: Callable[..., Any] = staticmethod(execute_task)

    def __init__(self, get: Callable[..., Any] | None = None, thread_count: int | None = None) -> None:
        self.thread_count = thread_count or dask.config.get("num_workers", None) or CPU_COUNT
        self.token = uuid.uuid4().hex[:12]
        self._get = get or dask.threaded.get
        self._serial_numbers = count()
        self._queued: dict[Key, tuple[Call, weakref.ref[Result]]] = {}
        self._dependencies: dict[Key, Result] = {}  # earlier results that queued tasks read

    def submit_task(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        worker_index: int | None,
        is_replicable: bool = False,
    ) -> Result:
        """Queue a function that returns a sequence of values. A `Handle` in `arguments` stands for its value."""
        arguments = list(arguments)
        for position, argument in enumerate(arguments):
            if isinstance(argument, Handle):
                producer = argument.result
                worker_index = producer.worker_index if worker_index is None else worker_index
                if producer.key not in self._queued:
                    self._dependencies[producer.key] = producer
                arguments[position] = Dependency(producer.key, argument.index)
        result = Result((f"{name}-0{self.token}", next(self._serial_numbers)), (worker_index or 0) % self.worker_count)
        self._queued[result.key] = Call(function, arguments, result.worker_index, is_replicable), weakref.ref(result)
        return result

    def submit_call(
        self, name: str, function: Callable[..., Any], *arguments: Any, worker_index: int | None = None
    ) -> Handle:
        """Queue a function that returns one value."""
        return Handle(self.submit_task(name, _call_as_list, (function, *arguments), worker_index), 0)

    def gather_values(self, values: Sequence[Any] = ()) -> list[Any]:
        """Run every queued task that a live handle depends on, and return `values` with each handle resolved."""
        collected = self.submit_task("gather", _pack_arguments, values, None) if self.is_remote and values else None
        queued, dependencies, self._queued, self._dependencies = self._queued, self._dependencies, {}, {}
        if requested := [result for _, reference in queued.values() if (result := reference()) is not None]:
            self._run_graph({key: call for key, (call, _) in queued.items()}, dependencies, requested)
        return list(map(_resolve_handle, values)) if collected is None else list(self._fetch_result(collected))

    def scatter_value(self, value: Any, worker_index: int = 0) -> Any:
        """Return a task argument for a large value, which keeps it from being copied into graphs."""
        return self.scatter_values([value], worker_index)[0]

    def scatter_values(self, values: Sequence[Any], worker_index: int = 0) -> list[Any]:
        """Like `scatter_value`, for values that are sent together."""
        return list(values)

    def persist_blocks(self, blocks: Sequence[Any]) -> list[Any]:
        """Return task arguments for blocks of data, each of which is a value, a reader or a `Delayed`."""
        is_lazy = any(isinstance(block, Delayed) for block in blocks)
        return list(dask.compute(*blocks, traverse=False) if is_lazy else blocks)

    def get_available_memory(self) -> list[int]:
        """Return the bytes that a fit may use on each worker."""
        return [get_memory_limit()]

    def publish_records(self, records: list[dict[str, Any]]) -> None:
        """Log each iteration's history record as a Dask event."""

    def has_new_workers(self) -> bool:
        """Return whether workers have joined since this runtime was created."""
        return False

    def prepare_exit(self) -> None:
        """Discard the queued tasks after an interrupt, and wait only briefly for workers from now on."""
        self._queued, self._dependencies = {}, {}

    def close(self) -> None:
        self.prepare_exit()
        release_buffers()

    def _build_graph(self, calls: dict[Key, Call]) -> dict[Key, Any]:
        def build_task(key: Key, call: Call) -> Task:
            indices = tuple(value.result_index if isinstance(value, Dependency) else None for value in call.arguments)
            arguments = (TaskRef(value.key) if isinstance(value, Dependency) else value for value in call.arguments)
            return Task(key, self._execute_task, call.function, indices, *arguments)

        return {key: build_task(key, call) for key, call in calls.items()}

    def _run_graph(self, calls: dict[Key, Call], dependencies: dict[Key, Result], requested: list[Result]) -> None:
        graph = self._build_graph(calls) | {key: DataNode(key, result.value) for key, result in dependencies.items()}
        with single_blas_thread:
            values = self._get(graph, [result.key for result in requested], num_workers=self.thread_count)
        for result, value in zip(requested, values):
            result.value = value

    def _fetch_result(self, result: Result) -> Any:
        return result.value


def _call_as_list(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [function(*arguments)]


def _pack_arguments(*values: Any) -> tuple[Any, ...]:
    return values


def _resolve_handle(value: Any) -> Any:
    if not isinstance(value, Handle):
        return value
    return value.result.value if value.index is None else value.result.value[value.index]


def _discard_thread_pools() -> None:
    """Dask caches its thread pools, and a forked child would wait for ever for their threads, which it lacks."""
    dask.threaded.pools.clear()
    dask.threaded.default_pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_thread_pools)
