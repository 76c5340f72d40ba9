"""A partition's stored Jacobian, which gives products with its diagonal block of G^S without communication."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from dasknewton.kernels import dense
from dasknewton.kernels.backend import multiply_matrices
from dasknewton.kernels.buffers import allocate_array

_CACHE_VALUE_COUNT = 1 << 17


@dataclass(frozen=True)
class JacobianBlock:
    """Z and M of a partition for each tile: Z is (inputs, rows), and M is (rows, n_L, outputs) and includes √B."""

    tiles: list[tuple[Any, np.ndarray]]

    def multiply_vector(self, v: np.ndarray, shift: float) -> np.ndarray:
        """Return (J_pᵀ B J_p + shift I) v for an (inputs, outputs) block `v`, without forming J_p."""
        out = dense.scale_block(v, shift)
        for z, m in self.tiles:
            tangent = z.T @ v if issparse(z) else multiply_matrices(z.T, v)
            delta = allocate_array((len(m), 1, m.shape[2]), m.dtype)
            row_count = max(_CACHE_VALUE_COUNT // math.prod(m.shape[1:]), 1)
            for start in range(0, len(m), row_count):  # M is read twice, the second time from the CPU cache.
                rows = slice(start, start + row_count)
                np.matmul(np.vecdot(m[rows], tangent[rows, None])[:, None], m[rows], out=delta[rows])
            out += dense.sum_outer_products(z, delta[:, 0].T)
        return out


def transpose_jacobian(m: np.ndarray) -> np.ndarray:
    """Reorder the backward Jacobian pass's (n_L, outputs, rows) as `JacobianBlock` reads it."""
    return np.ascontiguousarray(m.transpose(2, 0, 1))
