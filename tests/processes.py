"""A `dask scheduler` and `dask worker` processes on loopback, started as users start them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from distributed import Client

TEST_DIRECTORY = Path(__file__).parent


class ClusterProcesses:
    def __init__(self, directory):
        self.directory, self.scheduler_file, self.workers = directory, str(directory / "scheduler.json"), []
        self.scheduler = self._start_process("scheduler", "--port", "0", "--no-dashboard")

    def _start_process(self, command, *options):
        addresses = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(
            [sys.executable, "-m", "dask", command, *addresses, "--scheduler-file", self.scheduler_file, *options],
            env=os.environ | {"PYTHONPATH": f"{TEST_DIRECTORY}{os.pathsep}{TEST_DIRECTORY.parent}"},
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def add_worker(self):
        self.workers.append(self._start_process("worker", "--nthreads", "1", "--no-nanny", "--no-dashboard"))

    def kill_worker(self):
        worker = self.workers.pop(0)
        worker.kill()
        worker.wait()


@contextmanager
def start_cluster(directory, worker_count):
    """Yield the processes and a connected client. All processes are killed on exit."""
    processes = ClusterProcesses(directory)
    try:
        for _ in range(worker_count):
            processes.add_worker()
        with Client(scheduler_file=processes.scheduler_file, timeout=60) as client:
            if worker_count:
                client.wait_for_workers(worker_count, timeout=60)
            yield processes, client
    finally:
        for process in (*processes.workers, processes.scheduler):
            process.kill()
            process.wait()
