"""A tile of encoded rows, and the loss and its derivatives on it. Network outputs have the shape (outputs, rows)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from dasknewton.kernels.dense import Scalar
from dasknewton.kernels.losses import Loss


class Tile(NamedTuple):
    x: Any  # (rows, 1 + inputs), dense or CSR; column 0 is all ones
    y: np.ndarray  # (rows, outputs)
    w: np.ndarray  # (rows,): each row's coefficient in the mean that the tile is part of
    signs: np.ndarray | None = None  # (rows, outputs), random ±1, for `sample_hessian_root`


def select_inputs(tile: Tile, group: slice) -> Any:
    """Return z^0 of a group of input neurons."""
    start, stop = group.start + (group.start > 0), group.stop + 1
    x = tile.x if stop - start == tile.x.shape[-1] else tile.x[..., start:stop]
    # A strided view would reach another worker in another memory layout, which changes the rounding of products.
    return x.T if issparse(x) else np.ascontiguousarray(x).mT


def join_outputs(groups: list[np.ndarray]) -> np.ndarray:
    return groups[0] if len(groups) == 1 else np.concatenate(groups, axis=-2)


def select_outputs(outputs: np.ndarray, group: slice) -> np.ndarray:
    return np.ascontiguousarray(outputs[..., group, :])


def apply_loss_method(method: Callable[..., np.ndarray], z: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Call a method of `Loss` on (rows, outputs) arrays. The members' rows are concatenated, as it takes 2-D arrays."""
    if z.ndim == 2:
        return method(z, *others)

    def concatenate_members(array: np.ndarray) -> np.ndarray:
        by_output = np.empty((z.shape[2], *z.shape[:2]), array.dtype)
        by_output.transpose(1, 2, 0)[...] = array
        return by_output.reshape(z.shape[2], -1).T

    result = method(*map(concatenate_members, (z, *others)))
    return result.reshape(z.shape[: result.ndim + 1])


def _weight_rows(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (rows, outputs) `values` times (rows,) `weights`, as (outputs, rows)."""
    return np.multiply(values.mT, weights[..., None, :], order="C", dtype=weights.dtype)


def compute_loss(loss: Loss, outputs: np.ndarray, tile: Tile) -> Scalar:
    """Return Σ w ξ."""
    return np.multiply(apply_loss_method(loss.value, outputs.mT, tile.y), tile.w, dtype=np.float64).sum(axis=-1)


def compute_output_gradient(loss: Loss, outputs: np.ndarray, tile: Tile) -> np.ndarray:
    """Return w ∂ξ/∂z^L."""
    return _weight_rows(apply_loss_method(loss.gradient, outputs.mT, tile.y), tile.w)


def apply_curvature(loss: Loss, outputs: np.ndarray, tile: Tile, tangent: np.ndarray) -> np.ndarray:
    """Return |w| B R{z^L}. The absolute value keeps the Gauss-Newton matrix positive semi-definite."""
    return _weight_rows(apply_loss_method(loss.curvature, outputs.mT, tile.y, tangent.mT), np.abs(tile.w))


def apply_hessian(loss: Loss, outputs: np.ndarray, tile: Tile, tangent: np.ndarray) -> np.ndarray:
    """Return w R{∂ξ/∂z^L}, for the exact Hessian."""
    multiply = getattr(loss, "hessian", loss.curvature)
    return _weight_rows(apply_loss_method(multiply, outputs.mT, tile.y, tangent.mT), tile.w)


def _sum_products(left: np.ndarray, right: np.ndarray) -> Scalar:
    return np.multiply(left, right, dtype=np.float64).sum(axis=(-2, -1))


def compute_gram_matrix(loss: Loss, outputs: np.ndarray, tile: Tile, *tangents: np.ndarray) -> np.ndarray:
    """Return (J d)ᵀ B (J e) for all pairs of the `tangents` J d: the sums in (V.11)."""
    products = [apply_curvature(loss, outputs, tile, tangent) for tangent in tangents]
    return np.array([[_sum_products(tangent, product) for product in products] for tangent in tangents])


def compute_directional_curvature(loss: Loss, outputs: np.ndarray, tile: Tile, tangent: np.ndarray) -> np.ndarray:
    """Return (J d)ᵀ B (J d) and the weighted mean square of the `tangent` J d, stacked on the first axis."""
    mean_square = np.vecdot(np.square(tangent, dtype=np.float64).mean(axis=-2), np.abs(tile.w, dtype=np.float64))
    return np.array([_sum_products(tangent, apply_curvature(loss, outputs, tile, tangent)), mean_square])


def _apply_root(loss: Loss, outputs: np.ndarray, tile: Tile, v: np.ndarray) -> np.ndarray:
    return _weight_rows(apply_loss_method(loss.root, outputs.mT, tile.y, v), np.sqrt(np.abs(tile.w)))


def sample_hessian_root(loss: Loss, outputs: np.ndarray, tile: Tile) -> np.ndarray:
    """Return √B times the tile's random signs. One backward pass from it estimates Γ for any number of outputs."""
    assert tile.signs is not None
    return _apply_root(loss, outputs, tile, tile.signs)


def compute_hessian_root(loss: Loss, outputs: np.ndarray, tile: Tile) -> np.ndarray:
    """Return every column of √B, as (columns, outputs, rows): the start of the backward Jacobian pass."""
    unit_vectors = np.eye(len(outputs), dtype=outputs.dtype)
    return np.stack([_apply_root(loss, outputs, tile, np.broadcast_to(unit, outputs.T.shape)) for unit in unit_vectors])
