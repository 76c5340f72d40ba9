"""Histograms of the eigenvalues of Kronecker factors, on a logarithmic scale."""

import numpy as np

from dasknewton.kernels.kronecker import Factor

_MAX_EXACT_SIZE = 130
_BIN_WIDTH, _MIN_LOG_EIGENVALUE, _BIN_COUNT = 0.25, -30.0, 200

# The eigenvalue of A ⊗ Γ for each bin of the convolution of the histograms of A and Γ.
PRODUCT_EIGENVALUES = np.exp(2 * _MIN_LOG_EIGENVALUE + _BIN_WIDTH * np.arange(2 * _BIN_COUNT - 1))


def count_eigenvalues(factor: Factor) -> np.ndarray:
    """Return the histogram of a factor's log-eigenvalues, or zeros if the factor is not finite."""
    if not all(np.isfinite(block).all() for block in factor):
        return np.zeros(_BIN_COUNT)
    values = np.concatenate([block if block.ndim == 1 else _estimate_eigenvalues(block) for block in factor])
    bins = np.rint((np.log(values[values > 0]) - _MIN_LOG_EIGENVALUE) / _BIN_WIDTH)
    return np.bincount(bins.clip(0, _BIN_COUNT - 1).astype(np.intp), minlength=_BIN_COUNT).astype(np.float64)


def _estimate_eigenvalues(block: np.ndarray) -> np.ndarray:
    """Return the leading eigenvalues, from a principal submatrix if the block is large (Nyström)."""
    indices = np.linspace(0, len(block) - 1, min(len(block), _MAX_EXACT_SIZE)).astype(np.intp)
    return np.linalg.eigvalsh(block[np.ix_(indices, indices)]) * (len(block) / len(indices))
