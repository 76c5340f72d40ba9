"""Running on a `distributed` client: pinned tasks, and waits that end when a worker or the scheduler is lost."""

import asyncio
import threading
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, override

import cloudpickle
import dask
import psutil
from dask.delayed import Delayed
from distributed import Client, Future, KilledWorker, get_worker

from dasknewton import __version__
from dasknewton.graphs.template import Program
from dasknewton.kernels.buffers import release_buffers
from dasknewton.runtime.base import Bundle, Handle, Result, Runtime, WorkersLost, execute_task
from dasknewton.runtime.inlining import Call, Key, inline_replicable
from dasknewton.runtime.workers import POLL_SECONDS, ClusterUnavailable, WorkerMonitor

EVENT_TOPIC = "dasknewton"
_EXIT_TIMEOUT = 5.0
_BLOCKS_PER_MESSAGE = 16
_OVERHEAD_BYTES = 1 << 25  # for messages and the allocator
_MAX_INTERPRETER_BYTES = 280_000_000  # Whatever else a worker holds can be spilled or reused.


def _execute_on_worker(*call: Any) -> Any:
    try:
        return execute_task(*call)
    except OSError as error:
        raise OSError(
            f"Worker {get_worker().address} cannot read the data: {error}. Workers read stores directly, so each "
            "must have access to them under the same path or URL."
        ) from error


def _get_memory_info() -> tuple[float, int]:
    """Return the fraction of its memory at which this worker spills, and the bytes that its interpreter uses."""
    spill_fraction = dask.config.get("distributed.worker.memory.spill") or 1.0
    return spill_fraction, min(psutil.Process().memory_info().rss, _MAX_INTERPRETER_BYTES) + _OVERHEAD_BYTES


_load_program = lru_cache(maxsize=128)(cloudpickle.loads)


def _run_serialized(program: bytes, *inputs: Any) -> Any:
    return _load_program(program)(*inputs)


class ClusterRuntime(Runtime):
    """A client's current workers. When they change, the caller creates a new runtime and restores a snapshot in it."""

    is_remote = True
    _execute_task = staticmethod(_execute_on_worker)

    def __init__(self, client: Client, log_message: Callable[[str], None]) -> None:
        self.client, self._monitor = client, WorkerMonitor(client)
        self._serialized: dict[Program, Callable[..., Any]] = {}
        self._results: weakref.WeakSet[Result] = weakref.WeakSet()
        self._unfinished: set[Result] = set()  # After a failed wait, their callbacks would keep their tasks alive.
        self._worker_info = self._monitor.wait_for_workers(log_message)
        self._addresses = list(self._worker_info)
        self.worker_count = len(self._addresses)
        super().__init__(thread_count=sum(worker["nthreads"] for worker in self._worker_info.values()))
        self._check_versions()

    @override
    def scatter_values(self, values: Sequence[Any], worker_index: int = 0) -> list[Any]:
        (bundle,) = self._scatter_blocks([Bundle(values)], worker_index)
        return [Handle(bundle.result, index) for index in range(len(values))]

    @override
    def persist_blocks(self, blocks: Sequence[Any]) -> list[Any]:
        if isinstance(blocks[0], Delayed):
            # The scheduler still assigns tasks to a stalled worker. A restriction disables its queuing of root tasks.
            has_excluded_workers = self._monitor.list_workers().keys() - self._worker_info.keys()
            futures = self.client.compute(list(blocks), workers=self._addresses if has_excluded_workers else None)
            return [self._wrap_future(future, index) for index, future in enumerate(futures)]
        handles = list(blocks)
        if not callable(blocks[0]):
            stride = self.worker_count * -(-len(blocks) // (self.worker_count * _BLOCKS_PER_MESSAGE))
            for index in range(min(stride, len(blocks))):
                handles[index::stride] = self._scatter_blocks(blocks[index::stride], index)
        return handles

    @override
    def get_available_memory(self) -> list[int]:
        limits = {address: worker["memory_limit"] or 1 << 62 for address, worker in self._worker_info.items()}
        return [
            max(int(spill_fraction * limits[address]) - used_bytes, 0)
            for address, (spill_fraction, used_bytes) in self._run_on_workers(_get_memory_info).items()
        ]

    @override
    def publish_records(self, records: list[dict[str, Any]]) -> None:
        async def log_events() -> None:
            for record in records:
                await self.client.log_event(EVENT_TOPIC, {"fit": self.token, **record})

        with self._translate_failures():
            self.client.sync(log_events)

    @override
    def has_new_workers(self) -> bool:
        return bool(self._monitor.list_running_workers().keys() - self._worker_info.keys())

    @override
    def prepare_exit(self) -> None:
        super().prepare_exit()
        self._monitor.stall_timeout = min(self._monitor.stall_timeout, _EXIT_TIMEOUT)

    @override
    def close(self) -> None:
        super().close()
        for result in self._results:  # A traceback may keep the handles alive long after a failed fit.
            result.value.release()
        with suppress(OSError, RuntimeError):  # A lost cluster has no buffers to release.
            if addresses := list(self._monitor.list_running_workers()):
                self.client.run(release_buffers, workers=addresses, on_error="ignore", callback_timeout=_EXIT_TIMEOUT)

    def _scatter_blocks(self, values: Sequence[Any], worker_index: int) -> list[Handle]:
        by_key = {f"block-0{uuid.uuid4().hex}": value for value in values}
        address = self._addresses[worker_index % self.worker_count]

        def scatter(timeout: float) -> Awaitable[dict[str, Future]]:
            # A paused worker accepts no data until it resumes.
            return self.client.scatter(by_key, workers=[address], hash=False, timeout=timeout, asynchronous=True)

        futures = self._retry_on_timeout(lambda timeout: self._call_monitored(scatter, timeout))
        return [self._wrap_future(futures[key], worker_index) for key in by_key]

    def _wrap_future(self, future: Future, worker_index: int) -> Handle:
        self._results.add(result := Result(future.key, worker_index % self.worker_count, future))
        return Handle(result)

    @override
    def _run_graph(self, calls: dict[Key, Call], dependencies: dict[Key, Result], requested: list[Result]) -> None:
        keys = [result.key for result in requested]
        calls = {key: call._replace(function=self._serialize_program(call.function)) for key, call in calls.items()}
        calls = inline_replicable(calls, set(keys))
        addresses = {key: self._addresses[call.worker_index] for key, call in calls.items()}
        with self._translate_failures():
            with dask.annotate(workers=addresses.get):
                futures = self.client.get(self._build_graph(calls), keys, sync=False)
            for result, future in zip(requested, futures):
                result.value = future
            self._results.update(requested)
            self._unfinished.update(requested)
            self._wait_for_futures(futures)
            self._unfinished.difference_update(requested)

    def _serialize_program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Pickle a template's program once. The scheduler would otherwise pickle its nodes for each task."""
        if not isinstance(function, Program):
            return function
        if function not in self._serialized:
            self._serialized[function] = partial(_run_serialized, cloudpickle.dumps(function))
        return self._serialized[function]

    @override
    def _fetch_result(self, result: Result) -> Any:
        with self._translate_failures():
            return self._call_monitored(partial(self.client.gather, result.value, asynchronous=True))

    def _run_on_workers(self, function: Callable[[], Any]) -> dict[str, Any]:
        async def run_function() -> dict[str, Any]:
            return await self.client.run(function, workers=self._addresses)

        with self._translate_failures():
            return self._call_monitored(run_function)

    def _retry_on_timeout(self, operation: Callable[[float], Any]) -> Any:
        """Call `operation(timeout)` until it returns. Raise `WorkersLost` if a worker disconnects or stalls."""
        with self._translate_failures():
            while True:
                with suppress(TimeoutError):
                    return operation(POLL_SECONDS)
                self._monitor.check_workers(self._addresses)

    def _call_monitored(self, start_operation: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Run an operation on the client's event loop. Raise `WorkersLost` if a worker stalls before it returns."""

        async def run_operation() -> Any:
            return await start_operation(*arguments)

        loop: Any = self.client.loop
        future = asyncio.run_coroutine_threadsafe(run_operation(), loop.asyncio_loop)
        try:
            while not wait([future], POLL_SECONDS).done:
                self._monitor.check_workers(self._addresses)
            return future.result()
        finally:
            future.cancel()

    def _wait_for_futures(self, futures: list[Future]) -> None:
        # Each timeout of `distributed.wait` leaves a reference cycle, which keeps old windows of rows on the workers.
        finished = threading.Semaphore(0)
        for future in futures:
            future.add_done_callback(lambda _: finished.release())
        for _ in futures:
            while not finished.acquire(timeout=POLL_SECONDS):
                self._monitor.check_workers(self._addresses)
        for future in futures:
            if future.status != "finished":
                self._monitor.check_workers(self._addresses)
                future.result()

    @contextmanager
    def _translate_failures(self) -> Iterator[None]:
        """Raise `WorkersLost` or `ClusterUnavailable` for any failure that a change in the cluster caused."""
        try:
            yield
        except (CancelledError, KilledWorker) as error:
            self._monitor.list_workers()
            raise WorkersLost(str(error)) from error
        except Exception as error:
            if not isinstance(error, WorkersLost | ClusterUnavailable):
                self._monitor.check_workers(self._addresses)
            raise

    def _check_versions(self) -> None:
        def get_version() -> str:  # A closure is pickled by value, so it also runs where the package is missing.
            from importlib import import_module, util

            return import_module("dasknewton").__version__ if util.find_spec("dasknewton") else "none"

        versions = self._run_on_workers(get_version)
        if mismatches := [f"worker {key} has {version}" for key, version in versions.items() if version != __version__]:
            raise RuntimeError(f"Install dasknewton {__version__} on every worker: {', '.join(mismatches)}.")
