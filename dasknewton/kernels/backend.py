"""The operations that call BLAS and LAPACK directly, and that another array library would have to replace."""

import numpy as np
from scipy.linalg import get_lapack_funcs

from dasknewton.kernels.buffers import allocate_array

_MAX_LAPACK_SIZE = 64  # above this, recursion on matrix products is faster than LAPACK, and releases the GIL


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` in a pooled array. Either operand may be a stack of matrices."""
    stack_shape = (left if left.ndim > right.ndim else right).shape[:-2]
    out = allocate_array((*stack_shape, left.shape[-2], right.shape[-1]), right.dtype)
    return np.multiply(left, right, out=out) if left.shape[-1] == 1 else np.matmul(left, right, out=out)


def invert_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse L⁻ᵀ L⁻¹ of a positive definite (n, n) matrix L Lᵀ."""
    inverse_root = np.zeros_like(matrix)
    _write_inverse_root(matrix, inverse_root)
    return multiply_matrices(inverse_root.mT, inverse_root)


def _write_inverse_root(matrix: np.ndarray, out: np.ndarray) -> None:
    """Write L⁻¹ into `out`, which must hold zeros, where L Lᵀ = `matrix`."""
    if matrix.shape[-1] <= _MAX_LAPACK_SIZE:
        factorize, invert = get_lapack_funcs(("potrf", "trtri"), dtype=matrix.dtype)
        for index in np.ndindex(matrix.shape[:-2]):
            out[index] = invert(factorize(matrix[index], lower=True)[0], lower=True, overwrite_c=True)[0]
        return
    half = matrix.shape[-1] // 2
    upper_left, lower_right = out[..., :half, :half], out[..., half:, half:]
    _write_inverse_root(matrix[..., :half, :half], upper_left)
    lower_left = matrix[..., half:, :half] @ upper_left.mT
    _write_inverse_root(matrix[..., half:, half:] - lower_left @ lower_left.mT, lower_right)
    np.matmul(-lower_right, lower_left @ upper_left, out=out[..., half:, :half])
