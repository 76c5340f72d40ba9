"""One sorted index of the levels of several columns. A level is a category code or a float32 value."""

import numpy as np

from dasknewton.encoding.hashing import get_float_bits


def build_level_keys(columns: np.ndarray | int, levels: np.ndarray) -> np.ndarray:
    """Return int64 keys that hold the column in the upper 32 bits and the level in the lower 32."""
    return np.asarray((np.asarray(columns, np.int64) << 32) | get_float_bits(levels))


def split_level_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and the levels of `keys`."""
    return keys >> 32, keys.astype(np.uint32).view(np.float32)


def find_level_indices(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(keys.shape, -1)
    indices = sorted_keys.searchsorted(keys)
    return np.where(sorted_keys.take(indices, mode="clip") == keys, indices, -1)
