"""The choice between float32 and float64 for raw features."""

import numpy as np


def requires_float64(x: np.ndarray) -> bool:
    """Return whether float32 would lose much of the variation in some column of `x`, of shape (rows, columns)."""
    if x.dtype == np.float32 or not x.size:
        return False
    columns = np.sort(x[:: -(-len(x) // 64)].T)
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(columns - columns.astype(np.float32))
        error = np.maximum(error[:, 1:], error[:, :-1])
        gaps = np.diff(columns)
        varied, lost = np.count_nonzero(gaps > 0, axis=1), np.count_nonzero((gaps > 0) & (gaps < 32 * error), axis=1)
        return bool((4 * lost > varied).any())
