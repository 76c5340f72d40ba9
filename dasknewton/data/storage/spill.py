"""Parsed rows, buffered until their final category codes, width and precision are known."""

import os
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from dasknewton.data.inference.matrices import FLOAT32_INTEGERS
from dasknewton.data.precision import requires_float64
from dasknewton.data.source import Rows

_SAMPLE_ROW_COUNT = 64


class SpillBuffer:
    """Holds batches exactly: in memory, or in a private directory from which each is deleted once it is read back."""

    def __init__(self, directory: str | None = None) -> None:
        self.directory = directory
        self.batches: deque[Any] = deque()
        self.row_count = 0
        self.fits_float32, self.has_large_values = True, False
        self.sample: list[np.ndarray] = []  # the dense rows whose index is a multiple of sample_stride
        self.sample_stride = 1

    def _update_sample(self, x: np.ndarray) -> None:
        while self.row_count + len(x) > 2 * _SAMPLE_ROW_COUNT * self.sample_stride:
            self.sample, self.sample_stride = self.sample[::2], 2 * self.sample_stride
        self.sample.extend(row.copy() for row in x[-self.row_count % self.sample_stride :: self.sample_stride])

    def add_rows(self, rows: Rows) -> None:
        values = rows.x.data if sparse.issparse(rows.x) else rows.x
        minimum, maximum = (function.reduce(values, axis=None, initial=0) for function in (np.fmin, np.fmax))
        self.has_large_values |= bool(max(-minimum, maximum) > FLOAT32_INTEGERS)
        if not sparse.issparse(rows.x):
            self._update_sample(rows.x)
        with np.errstate(over="ignore"):
            self.fits_float32 = self.fits_float32 and np.array_equal(values, values.astype(np.float32), equal_nan=True)
        if self.fits_float32:
            rows = rows._replace(x=rows.x.astype(np.float32, copy=False))
        self.row_count += rows.x.shape[0]
        if self.directory is None:
            self.batches.append(rows)
            return
        self.batches.append(f"{self.directory}/{len(self.batches)}")
        with open(self.batches[-1], "wb") as file:
            pickle.dump(rows, file, protocol=5)

    def _select_dtype(self) -> type:
        """Return float32, unless rounding may change a large integer or a column's variation, or rows are too few."""
        is_sensitive = self.has_large_values or (
            bool(self.sample) and (self.row_count < _SAMPLE_ROW_COUNT or requires_float64(np.array(self.sample)))
        )
        return np.float64 if is_sensitive and not self.fits_float32 else np.float32

    def drain_rows(self) -> Iterator[Rows]:
        """Yield and remove the batches in order, all in the precision that the whole data set needs."""
        dtype = self._select_dtype()
        while self.batches:
            rows = self.batches.popleft()
            if self.directory is not None:
                with open(path := rows, "rb") as file:
                    rows = pickle.load(file)
                os.remove(path)
            yield rows._replace(x=rows.x.astype(dtype, copy=False))
