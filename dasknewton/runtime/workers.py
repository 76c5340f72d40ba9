"""The state of a cluster's workers, as the scheduler reports it."""

import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

from distributed import Client

from dasknewton import config
from dasknewton.runtime.base import WorkersLost

POLL_SECONDS = 0.5
_SCHEDULER_TIMEOUT = 30
_LOG_INTERVAL_SECONDS = 30

type WorkerInfo = dict[str, dict[str, Any]]  # by address

# For each client and worker: the last heartbeat at which it was running, and this process's time when that was seen.
_heartbeats: weakref.WeakKeyDictionary[Client, dict[str, tuple[Any, float]]] = weakref.WeakKeyDictionary()


class ClusterUnavailable(ConnectionError):
    """The scheduler does not respond, or has had no workers for too long."""


class WorkerMonitor:
    """Detects workers that have disconnected, or have been paused or unresponsive for `stall_timeout` seconds."""

    def __init__(self, client: Client) -> None:
        self.client, self.stall_timeout = client, config.get_stall_timeout()

    def list_workers(self) -> WorkerInfo:
        """Return the connected workers. `stall_seconds` is the time since each last sent a heartbeat while running."""
        try:
            if self.client.status != "running":
                raise OSError(f"the client is {self.client.status}")
            identity = self.client.sync(
                self.client.scheduler.identity, n_workers=-1, callback_timeout=_SCHEDULER_TIMEOUT
            )
        except (OSError, RuntimeError) as error:
            raise ClusterUnavailable(f"The Dask scheduler does not answer ({error}).") from error
        workers = {
            key: info for key, info in sorted(identity["workers"].items()) if info["status"] in ("running", "paused")
        }
        previous, heartbeats, now = _heartbeats.get(self.client, {}), {}, time.monotonic()
        for address, info in workers.items():
            heartbeat = info["last_seen"] if info["status"] == "running" else None
            is_unchanged = address in previous and previous[address][0] == heartbeat
            heartbeats[address] = previous[address] if is_unchanged else (heartbeat, now)
            info["stall_seconds"] = now - heartbeats[address][1]
        _heartbeats[self.client] = heartbeats
        return workers

    def list_running_workers(self) -> WorkerInfo:
        return {
            address: info
            for address, info in self.list_workers().items()
            if info["status"] == "running" and info["stall_seconds"] <= self.stall_timeout
        }

    def check_workers(self, addresses: Collection[str]) -> None:
        """Raise `WorkersLost` if one of `addresses` has disconnected or stalled: its tasks would never finish."""
        workers = self.list_workers()
        for address in addresses:
            if address not in workers:
                raise WorkersLost(f"lost worker {address}")
            if workers[address]["stall_seconds"] > self.stall_timeout:
                cause = "paused for lack of memory" if workers[address]["status"] == "paused" else "stopped responding"
                raise WorkersLost(f"worker {address} has {cause}")

    def wait_for_workers(self, log_message: Callable[[str], None]) -> WorkerInfo:
        if workers := self.list_running_workers():
            return workers
        timeout, start_time = config.get_worker_timeout(), time.monotonic()
        log_message(f"waiting up to {timeout:.0f} s for workers to join the scheduler")
        next_log_seconds = _LOG_INTERVAL_SECONDS
        pending_task = self.client.submit(int, pure=False)  # An adaptive cluster starts no worker without one.
        try:
            while not (workers := self.list_running_workers()):
                if (elapsed_seconds := time.monotonic() - start_time) > timeout:
                    raise ClusterUnavailable(
                        f"The Dask scheduler has had no workers for {timeout:.0f} s. Start some, or raise the Dask "
                        "setting dasknewton.worker-timeout (DASK_DASKNEWTON__WORKER_TIMEOUT)."
                    )
                if elapsed_seconds > next_log_seconds:
                    log_message(f"still waiting for workers after {elapsed_seconds:.0f} s")
                    next_log_seconds += _LOG_INTERVAL_SECONDS
                time.sleep(POLL_SECONDS / 2)
        finally:
            pending_task.release()
        return workers
