"""Where work runs: on the active client if there is one, and otherwise on threads."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import dask
import dask.local
from dask.system import CPU_COUNT

from dasknewton.runtime.base import Runtime

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

_CONNECT_TIMEOUT = 5
_WORKER_ENVIRONMENT_KEY = "distributed.nanny.pre-spawn-environ"
# Dask makes malloc return memory at once, so that every received array causes page faults.
_MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": 1 << 26, "MALLOC_MMAP_THRESHOLD_": 1 << 23}


def _is_inside_task() -> bool:
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


def get_active_client() -> Client | None:
    """Return the client that Dask collections would compute on. Without one, `distributed` is never imported."""
    scheduler = dask.config.get("scheduler", None)
    if "distributed" not in sys.modules or _is_inside_task():
        return None
    from distributed import Client

    if isinstance(scheduler, Client):
        return scheduler
    try:
        return Client.current() if scheduler in (None, "dask.distributed", "distributed") else None
    except ValueError:
        return None


def create_runtime(log_message: Callable[[str], None] = lambda _: None) -> Runtime:
    """Return a runtime on the active client, or else on threads. `log_message` reports any wait for workers."""
    if (client := get_active_client()) is not None:
        from dasknewton.runtime.cluster import ClusterRuntime

        return ClusterRuntime(client, log_message)
    return create_local_runtime()


def create_local_runtime() -> Runtime:
    """Return a runtime on this process's threads, or on the scheduler function in Dask's configuration."""
    scheduler = dask.config.get("scheduler", None)
    # A fit inside a worker's task stays in that thread, because waiting there for other tasks could deadlock.
    if _is_inside_task() or scheduler in ("sync", "synchronous", "single-threaded"):
        return Runtime(dask.local.get_sync, thread_count=1)
    return Runtime(scheduler if callable(scheduler) else None)


@contextmanager
def connect(
    scheduler: str | None = None, workers: int | None = None, threads: int | None = None, memory_limit: Any = "auto"
) -> Iterator[Client | None]:
    """Yield a client of the scheduler at an address, or of a new loopback cluster of `workers` processes, or None.

    New workers share this machine's cores and memory, unless `threads` and `memory_limit` are given for each.
    """
    if scheduler is None and workers is None:
        yield None
        return
    if scheduler is not None and workers is not None:
        raise ValueError(f"only one of scheduler and workers may be given, got {scheduler!r} and {workers}")
    if workers is not None and workers < 1:
        raise ValueError(f"the number of workers must be at least 1, got {workers}")
    from distributed import Client

    with ExitStack() as stack:
        address: object = scheduler
        if workers is not None:
            with _defer_interrupt():
                address = stack.enter_context(_start_local_cluster(workers, threads, memory_limit))
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT)
        except OSError as error:
            raise ConnectionError(
                f"No Dask scheduler answers at {scheduler}. Start one with `dask scheduler`, or check the address."
            ) from error
        yield stack.enter_context(client)


@contextmanager
def _start_local_cluster(worker_count: int, thread_count: int | None, memory_limit: Any) -> Iterator[LocalCluster]:
    from distributed import LocalCluster

    worker_environment = dask.config.get(_WORKER_ENVIRONMENT_KEY) | _MALLOC_ENVIRONMENT
    original_environment = dict(os.environ)
    try:
        with (
            dask.config.set({_WORKER_ENVIRONMENT_KEY: worker_environment}),
            LocalCluster(
                n_workers=worker_count,
                threads_per_worker=thread_count or max(1, CPU_COUNT // worker_count),
                memory_limit=memory_limit,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                silence_logs=logging.ERROR,
                # Ctrl-C reaches the whole process group, and the workers hold the model that must be saved.
                preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
            ) as cluster,
        ):
            yield cluster
    finally:  # Nannies write the workers' variables into this process's environment.
        for name in worker_environment:
            os.environ.pop(name, None)
        os.environ.update(
            {name: original_environment[name] for name in worker_environment.keys() & original_environment}
        )


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Deliver SIGINT only on exit. Processes that start meanwhile inherit the signal mask, and never receive it."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if received:
        signal.raise_signal(signal.SIGINT)
