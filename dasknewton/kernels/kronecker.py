"""A partition's diagonal block of the Gauss-Newton matrix as a Kronecker product A ⊗ Γ (K-FAC)."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy.sparse import issparse

from dasknewton.kernels.backend import invert_cholesky, multiply_matrices
from dasknewton.kernels.buffers import allocate_like
from dasknewton.kernels.dense import Scalar

type Factor = list[np.ndarray]  # the blocks of a block-diagonal matrix; a one-dimensional block is a diagonal

_FULL_DAMPING_SIZE = 256  # A smaller block is estimated more accurately, and gets less relative damping.
_MIN_MEAN_EIGENVALUE = 1e-12


@runtime_checkable
class Preconditioner(Protocol):
    """An approximate inverse of each partition's diagonal block of G^S.

    Statistics and prepared values are arrays, or lists of them, so that they can be averaged and checkpointed.
    Tasks may run twice, so no method may modify its arguments.
    """

    def summarize(self, values: Any) -> Any:
        """Return a statistic that is a sum over rows, from one group's weighted (neurons, rows) z or δ.

        It is called with the inputs z of a partition (sparse for sparse features) and with its back-propagated √B.
        """

    def prepare(self, inputs: Any, outputs: Any, shift: float, relative: float) -> Any:
        """Return what `apply` needs for (block + shift I)⁻¹. `relative` is damping in proportion to the block."""

    def apply(self, prepared: Any, block: np.ndarray) -> np.ndarray:
        """Return the approximate inverse times one partition's (inputs, outputs) block of a vector."""


@dataclass(frozen=True)
class KroneckerFactors:
    """A = Σ z zᵀ and Γ = Σ δ δᵀ. A group of more than `widest` neurons gets a block-diagonal factor."""

    widest: int = 400

    def summarize(self, values: Any) -> Factor:
        if issparse(values):
            return [np.asarray(values.multiply(values).sum(axis=1)).ravel()]
        block_count = max(-(-(values.shape[-2] - 1) // self.widest), 1)
        return [multiply_matrices(part, part.mT) for part in np.array_split(values, block_count, axis=-2)]

    def prepare(self, inputs: Factor, outputs: Factor, shift: Scalar, relative: float) -> list[Factor]:
        """Invert A + π√shift I and Γ + √shift / π I, where π² is the ratio of their mean eigenvalues."""
        means = [compute_mean_eigenvalue(factor) for factor in (inputs, outputs)]
        relative_shift = np.float_power(shift / (means[0] * means[1]), 0.5)
        return [invert_factor(factor, mean, relative_shift, relative) for factor, mean in zip((inputs, outputs), means)]

    def apply(self, prepared: list[Factor], block: np.ndarray) -> np.ndarray:
        intermediate, out = allocate_like(block), allocate_like(block)
        _multiply_factor(prepared[0], block, intermediate)
        _multiply_factor(prepared[1], intermediate.mT, out.mT)
        return out


def compute_mean_eigenvalue(factor: Factor) -> Scalar:
    trace = sum(block.sum() if block.ndim == 1 else block.trace(0, -2, -1) for block in factor)
    return np.maximum(np.float64(trace / sum(block.shape[-1] for block in factor)), _MIN_MEAN_EIGENVALUE)


def invert_factor(factor: Factor, mean_eigenvalue: Scalar, relative_shift: Scalar, relative_damping: float) -> Factor:
    """Invert each block after adding both relative terms, in units of `mean_eigenvalue`, to its diagonal."""
    dampings = (mean_eigenvalue * compute_damping(block, relative_shift, relative_damping) for block in factor)
    return [
        invert_block(block, np.asarray(damping, block.dtype)[..., None]) for block, damping in zip(factor, dampings)
    ]


def compute_damping(block: np.ndarray, relative_shift: Scalar, relative_damping: float) -> Scalar:
    return relative_shift + relative_damping * min(block.shape[-1] / _FULL_DAMPING_SIZE, 1) ** 0.5


def invert_block(block: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """Return (block + diag(damping))⁻¹, where `damping` has the shape (1,) or (n,)."""
    if block.ndim == 1:
        return 1 / (block + damping)
    # The lower bound covers the rounding error of the largest entries, so that the sum is positive definite.
    damping = np.maximum(damping, 16 * np.finfo(block.dtype).eps * block.trace(0, -2, -1)[..., None])
    damped = block.copy()
    damped.reshape(*block.shape[:-2], -1)[..., :: block.shape[-1] + 1] += damping
    return invert_cholesky(damped)


def _multiply_factor(factor: Factor, matrix: np.ndarray, out: np.ndarray) -> None:
    start = 0
    for block in factor:
        rows = slice(start, start := start + block.shape[-1])
        if block.ndim == 1:
            np.multiply(block[:, None], matrix[..., rows, :], out=out[..., rows, :])
        else:
            np.matmul(block, matrix[..., rows, :], out=out[..., rows, :])
