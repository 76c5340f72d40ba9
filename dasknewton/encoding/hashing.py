"""Deterministic 64-bit hashes of rows."""

from typing import Any

import numpy as np
from scipy import sparse


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 output function, a bijection of uint64, to each element."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def get_float_bits(values: np.ndarray) -> np.ndarray:
    """Return the bits of `values` in float32 as uint32, with one pattern for ±0 and one for NaN."""
    with np.errstate(over="ignore"):
        rounded = np.add(values, 0, dtype=np.float32)
    np.copyto(rounded, np.float32(np.nan), where=np.isnan(rounded))
    return np.asarray(rounded.view(np.uint32))


def compute_row_ids(block_index: int, row_count: int) -> np.ndarray:
    """Return a pseudo-random uint64 for each row of a block, unique among all blocks."""
    return mix_bits(np.arange(row_count, dtype=np.uint64) + np.uint64(block_index << 32))


def hash_rows(x: Any) -> np.ndarray:
    """Return a uint64 for each row of `x` that depends only on its float32 values, whether `x` is dense or CSR."""
    if not sparse.issparse(x):
        return np.asarray(np.einsum("ij,j->i", get_float_bits(x), mix_bits(np.arange(x.shape[1])) | 1))
    sums = np.cumulative_sum(get_float_bits(x.data) * (mix_bits(x.indices) | 1), include_initial=True)
    return np.diff(sums[x.indptr])
