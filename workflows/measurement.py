"""Measurement of time and memory."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from timeit import repeat
from typing import Any

import dask
import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

SPIN_DOWN_SECONDS = 0.2  # idle thread pools spin briefly, which would slow the next measurement


def measure_min_seconds(function: Callable[[], Any], repeat_count: int = 5, call_count: int = 1) -> float:
    return min(repeat(function, repeat=repeat_count, number=call_count)) / call_count


def measure_matmul_gflops(size: int = 1536) -> float:
    """Return the float32 GFLOP/s of all cores: the higher of one threaded product and one product per core."""
    a = np.random.default_rng(0).standard_normal((size, size), np.float32)
    b, outputs = a.copy(), [np.empty_like(a) for _ in range(CPU_COUNT)]

    def multiply_matrices(core_index: int) -> None:
        for _ in range(4):
            np.matmul(a, b, out=outputs[core_index])

    with threadpool_limits(1):
        tasks = [dask.delayed(multiply_matrices)(core_index) for core_index in range(CPU_COUNT)]
        independent_seconds = measure_min_seconds(lambda: dask.compute(*tasks, scheduler="threads")) / CPU_COUNT
    with threadpool_limits(CPU_COUNT):
        threaded_seconds = measure_min_seconds(lambda: multiply_matrices(0))
    return 4 * 2 * size**3 / min(independent_seconds, threaded_seconds) / 1e9


def get_iteration_seconds(history: list[dict[str, Any]]) -> float:
    """Return the mean seconds per iteration over the last three quarters of a fit, which excludes its start-up."""
    first, last = history[len(history) // 4], history[-1]
    return (last["seconds"] - first["seconds"]) / (last["iteration"] - first["iteration"])


def read_memory_megabytes(field: str = "VmHWM") -> float:
    """Return this process's peak resident memory, or with "VmRSS" its current one. Requires Linux."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def call_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, whose peak memory is independent of this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()
