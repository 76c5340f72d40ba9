"""Reusable work arrays. The page faults of newly allocated large arrays cost up to a third of a pass."""

import math
import sys
import threading
from typing import Any

import numpy as np

_MIN_BYTES = 1 << 16  # malloc reuses smaller allocations
_MAX_BYTES = 1 << 23
_MAX_BYTES_PER_THREAD = 1 << 26


class _BufferPool:
    """One thread's arrays, by shape and dtype."""

    def __init__(self) -> None:
        self.arrays: dict[Any, list[np.ndarray]] = {}
        self.nbytes = 0


_pools: dict[int, _BufferPool] = {}


def _find_unreferenced(arrays: list[np.ndarray], reference_count: int) -> np.ndarray | None:
    for array in arrays:
        if sys.getrefcount(array) == reference_count:
            return array
    return None


# The reference count of an array that only its pool refers to. A view counts as a reference to its base.
_IDLE_REFERENCE_COUNT = next(count for count in range(1, 9) if _find_unreferenced([np.empty(0)], count) is not None)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array, reusing an earlier one of this thread if nothing refers to it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not _MIN_BYTES <= nbytes <= _MAX_BYTES:
        return np.empty(shape, dtype)
    thread_id = threading.get_ident()
    pool = _pools.get(thread_id)
    if pool is None or pool.nbytes > _MAX_BYTES_PER_THREAD:
        pool = _pools[thread_id] = _BufferPool()
    arrays = pool.arrays.setdefault((shape, dtype), [])
    array = _find_unreferenced(arrays, _IDLE_REFERENCE_COUNT)
    if array is None:
        array = np.empty(shape, dtype)
        arrays.append(array)
        pool.nbytes += nbytes
    return array


def allocate_like(array: np.ndarray) -> np.ndarray:
    return (np.empty if array.nbytes < _MIN_BYTES else allocate_array)(array.shape, array.dtype)


def release_buffers() -> None:
    """Free the pooled arrays of every thread of this process."""
    _pools.clear()
