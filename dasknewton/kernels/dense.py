"""Products on one partition and one tile of rows.

Activations have the shape (neurons, rows), and weight blocks (inputs, outputs). The first group of every layer but
the last has a leading row of ones, and the weight blocks that it feeds have the biases as their leading row.
"""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from dasknewton.kernels.activations import Activation
from dasknewton.kernels.backend import multiply_matrices
from dasknewton.kernels.buffers import allocate_array, allocate_like

type Scalar = Any  # a float, or a float64 array with one value for each member


def apply_affine(w: Any, z: Any) -> np.ndarray:
    """Return a partition's term of s^m = (W^m)ᵀ z^{m-1} + b^m. `z` may be sparse, and `w` a `StoredMatrix`."""
    if issparse(z) or not hasattr(w, "mT"):
        return np.ascontiguousarray((z.T @ w).T)
    return multiply_matrices(w.mT, z)


def apply_activation(
    activation: Activation, with_derivative: bool, s: np.ndarray, group: slice
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return z^m = σ(s^m) of a group of neurons, and σ'(s^m) if `with_derivative` is set."""
    bias_count = int(group.start == 0)
    z = allocate_array((*s.shape[:-2], bias_count + s.shape[-2], s.shape[-1]), s.dtype)
    z[..., :bias_count, :] = 1
    return z, activation.write_values(s, z[..., bias_count:, :], with_derivative)


def backpropagate_delta(w: np.ndarray, delta: np.ndarray, derivative: np.ndarray) -> np.ndarray:
    """Return a partition's term of σ'(s^{m-1}) ∘ W^m δ^m, the backward recurrence (III.7)."""
    out = multiply_matrices(w[..., -derivative.shape[-2] :, :], delta)
    out *= derivative
    return out


def propagate_tangent(
    v: np.ndarray, z: Any, w: np.ndarray | None = None, tangent: np.ndarray | None = None
) -> np.ndarray:
    """Return a partition's term of R{s^m} = (V^m)ᵀ z^{m-1} + (W^m)ᵀ R{z^{m-1}}, the forward recurrence (III.9)."""
    out = apply_affine(v, z)
    if w is not None and tangent is not None:
        out += apply_affine(w[..., -tangent.shape[-2] :, :], tangent)
    return out


def sum_outer_products(z: Any, delta: np.ndarray) -> np.ndarray:
    """Return the sum over rows of z^{m-1} (δ^m)ᵀ: a partition's block of Jᵀu, as in (III.8)."""
    return z @ delta.T if issparse(z) else multiply_matrices(z, delta.mT)


def split_groups(values: Any, group_slices: list[slice]) -> list[Any]:
    """Split a layer's (neurons, rows) values by group."""
    if len(group_slices) == 1:
        return [values]
    if issparse(values):
        return [values[group] for group in group_slices]
    # A strided view would reach another worker in another memory layout, which changes the rounding of products.
    views = (values[..., group, :] for group in group_slices)
    return [view if view.flags.forc else view.copy("K") for view in views]


def multiply_elementwise(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.multiply(left, right, out=allocate_like(left))


def scale_block(block: np.ndarray, factor: Scalar) -> np.ndarray:
    """Return `factor * block`, where `factor` matches the leading axes. A factor of 0 gives 0, even for NaN."""
    if type(factor) is float and factor:
        return np.multiply(block, factor, out=allocate_like(block))
    factor = np.asarray(factor, block.dtype)
    out = np.multiply(block, factor.reshape(factor.shape + (1,) * (block.ndim - factor.ndim)), out=allocate_like(block))
    if np.count_nonzero(factor) < factor.size:
        out[factor == 0] = 0
    return out


def add_scaled(left: np.ndarray, right: np.ndarray, factor: Scalar) -> np.ndarray:
    """Return `left + factor * right`."""
    out = scale_block(right, factor)
    out += left
    return out


def compute_dot(left: np.ndarray, right: np.ndarray) -> Scalar:
    """Return the inner product of two (inputs, outputs) blocks, summed over the inputs in float64."""
    return np.vecdot(left, right).sum(axis=-1, dtype=np.float64)
