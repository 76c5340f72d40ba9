"""One BLAS thread while tasks run: more are slower beside Dask's threads, and change the rounding."""

import os
import threading
from functools import cache

import scipy.linalg  # noqa: F401  (SciPy's BLAS must be loaded before the libraries are listed)
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

type _ThreadCounts = list[tuple[LibController, int]]


@cache
def _list_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_thread_counts(thread_counts: _ThreadCounts) -> None:
    # threadpoolctl lets only the first thread that set OpenBLAS's count change it, until that thread is cleared.
    for library, thread_count in thread_counts:
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(thread_count)
        OpenBLASController.clear_controlling_thread()


class _SingleBlasThread:
    """A re-entrant context for any number of threads. The last to exit restores the original thread counts."""

    def __init__(self) -> None:
        self._reset_state()

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._original_counts: _ThreadCounts = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                libraries = _list_libraries()
                self._original_counts = [(lib, count) for lib in libraries if (count := lib.num_threads) != 1]
                _set_thread_counts([(library, 1) for library, _ in self._original_counts])
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count = max(self._entry_count - 1, 0)
            if not self._entry_count:
                _set_thread_counts(self._original_counts)


single_blas_thread = _SingleBlasThread()
if hasattr(os, "register_at_fork"):  # The threads that had entered the context do not exist in a forked child.
    os.register_at_fork(after_in_child=single_blas_thread._reset_state)
