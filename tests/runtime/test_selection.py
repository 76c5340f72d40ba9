import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from dasknewton.runtime import connect


def test_error_names_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.selection._CONNECT_TIMEOUT", 0.2)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"No Dask scheduler answers at {address}"), connect(address):
            pass


def test_sigint_during_worker_startup_prints_no_traceback(write_file):
    path = write_file("x,label\n" + "".join(f"{index / 7},{index % 2}\n" for index in range(200)))
    command = [sys.executable, "-m", "dasknewton", "train", path, "--label", "label", "--workers", "2", "-o", "m.zarr"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while process.poll() is None and len(psutil.Process(process.pid).children()) < 2:
                time.sleep(0.01)
            time.sleep(0.3)
            os.killpg(process.pid, signal.SIGINT)  # A terminal sends it to the whole process group.
            _, stderr = process.communicate(timeout=120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert "Traceback" not in stderr
    assert process.returncode == 130
