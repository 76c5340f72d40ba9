"""The recurrences of the paper, each written once over `graphs.ops`.

Every pass takes the operations, then its arguments with a row axis, then the weights and any other vectors, so that
`Ops.map_tiles` and `Ops.sum_tiles` can fuse it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from dasknewton.graphs.ops import Array, Kernel, Ops, Vector
from dasknewton.kernels import dense, sums, tiles
from dasknewton.kernels.activations import Activation


class ForwardCache(NamedTuple):
    """The results of the forward pass that the other passes read."""

    tile: Array
    z: list[Array]  # the input of each weight matrix
    derivatives: list[Array]  # σ'(s) of each hidden layer
    outputs: Array  # z^L, with its groups joined


def run_forward_pass(ops: Ops, tile: Array, weights: Vector, with_derivatives: bool = True) -> ForwardCache:
    """s^m = (W^m)ᵀ z^{m-1} + b^m and z^m = σ(s^m), with a linear last layer."""
    activate = partial(dense.apply_activation, ops.network.activation, with_derivatives)
    z = [ops.apply_kernel("forward", tiles.select_inputs, "ir", (tile, "r"), (ops.get_group_slices(0), "i"))]
    derivatives = []
    for m, w in enumerate(weights):
        s = ops.apply_kernel("forward", dense.apply_affine, "or", (w, "io"), (z[m], "ir"), m=m)
        if m + 1 < len(weights):
            activated = ops.apply_kernel("forward", activate, "or", (s, "or"), (ops.get_group_slices(m + 1), "o"))
            values, derivative = ops.unpack_tuples(activated, 2)
            z.append(values)
            derivatives.append(derivative)
    return ForwardCache(tile, z, derivatives, ops.collect_blocks("forward", tiles.join_outputs, "r", (s, "or")))


def _split_outputs(ops: Ops, name: str, outputs: Array) -> Array:
    output_groups = ops.get_group_slices(len(ops.grid.groups) - 1)
    return ops.apply_kernel(name, tiles.select_outputs, "or", (outputs, "r"), (output_groups, "o"))


def _run_backward_pass(
    ops: Ops, name: str, cache: ForwardCache, weights: Vector, cotangent: Array
) -> Iterator[tuple[int, Array]]:
    """(III.7): yield (m, δ^m) from the last matrix to the first, starting from `cotangent` at the outputs."""
    delta = _split_outputs(ops, name, cotangent)
    for m in reversed(range(len(weights))):
        yield m, delta
        if m:
            operands = (weights[m], "io"), (delta, "or"), (cache.derivatives[m - 1], "ir")
            delta = ops.apply_kernel(name, dense.backpropagate_delta, "ir", *operands, m=m)


def _run_tangent_pass(
    ops: Ops, name: str, cache: ForwardCache, weights: Vector, v: Vector
) -> tuple[list[Array], Array]:
    """(III.9): return R{z} of each hidden layer, and R{z^L} = J v."""
    tangents: list[Array] = []
    for m in range(len(weights)):
        previous = [(weights[m], "io"), (tangents[-1], "ir")] if m else []
        s = ops.apply_kernel(name, dense.propagate_tangent, "or", (v[m], "io"), (cache.z[m], "ir"), *previous, m=m)
        if m + 1 < len(weights):
            operands = (s, "or"), (cache.derivatives[m], "or")
            tangents.append(ops.apply_kernel(name, dense.multiply_elementwise, "or", *operands))
    return tangents, ops.collect_blocks(name, tiles.join_outputs, "r", (s, "or"))


def _apply_loss_kernel(ops: Ops, name: str, kernel: Kernel, out: str, cache: ForwardCache, *tangents: Array) -> Array:
    operands = [(array, "r") for array in (cache.outputs, cache.tile, *tangents)]
    return ops.apply_kernel(name, partial(kernel, ops.network.loss), out, *operands)


def multiply_jacobian(ops: Ops, cache: ForwardCache, weights: Vector, v: Vector) -> Array:
    """Return J v, as (outputs, rows)."""
    return _run_tangent_pass(ops, "jacobian", cache, weights, v)[1]


def multiply_jacobian_transpose(
    ops: Ops, rows: tuple[ForwardCache, Array], weights: Vector, name: str = "backward"
) -> list[Array]:
    """Return Jᵀu by (III.7) and (III.8), where `rows` is the forward cache and the (outputs, rows) cotangent u."""
    cache, cotangent = rows
    return [
        ops.apply_kernel(name, dense.sum_outer_products, "io", (cache.z[m], "ir"), (delta, "or"), m=m)
        for m, delta in _run_backward_pass(ops, name, cache, weights, cotangent)
    ][::-1]


def compute_outputs(ops: Ops, tile: Array, weights: Vector) -> Array:
    """Return z^L, as (outputs, rows)."""
    return run_forward_pass(ops, tile, weights, with_derivatives=False).outputs


def compute_loss(ops: Ops, tile: Array, weights: Vector) -> Array:
    """Return the mean loss."""
    cache = run_forward_pass(ops, tile, weights, with_derivatives=False)
    return _apply_loss_kernel(ops, "forward", tiles.compute_loss, "", cache)


def compute_gradient(ops: Ops, tile: Array, weights: Vector) -> tuple[Array, list[Array]]:
    """Return the mean loss and its gradient."""
    cache = run_forward_pass(ops, tile, weights)
    cotangent = _apply_loss_kernel(ops, "backward", tiles.compute_output_gradient, "r", cache)
    loss = _apply_loss_kernel(ops, "forward", tiles.compute_loss, "", cache)
    return loss, multiply_jacobian_transpose(ops, (cache, cotangent), weights)


def multiply_gauss_newton(ops: Ops, cache: ForwardCache, weights: Vector, v: Vector) -> list[Array]:
    """Return the mean over the rows of Jᵀ B J v."""
    tangent = _run_tangent_pass(ops, "gauss-newton", cache, weights, v)[1]
    cotangent = _apply_loss_kernel(ops, "gauss-newton", tiles.apply_curvature, "r", cache, tangent)
    return multiply_jacobian_transpose(ops, (cache, cotangent), weights, "gauss-newton")


def compute_gram_matrix(ops: Ops, cache: ForwardCache, weights: Vector, *directions: Vector) -> Array:
    """(V.11): return dᵀ Jᵀ B J e for all pairs of `directions`, in one reduction."""
    tangents = [_run_tangent_pass(ops, "gauss-newton", cache, weights, d)[1] for d in directions]
    return _apply_loss_kernel(ops, "gauss-newton", tiles.compute_gram_matrix, "", cache, *tangents)


def compute_directional_curvature(ops: Ops, cache: ForwardCache, weights: Vector, d: Vector) -> Array:
    """Return dᵀ Jᵀ B J d and the mean square of J d, stacked."""
    tangent = _run_tangent_pass(ops, "gauss-newton", cache, weights, d)[1]
    return _apply_loss_kernel(ops, "gauss-newton", tiles.compute_directional_curvature, "", cache, tangent)


def compute_jacobian(ops: Ops, cache: ForwardCache, weights: Vector) -> list[Array]:
    """Supplement IV: return √Bᵀ ∂z^L/∂s^m for each matrix, in blocks of shape (n_L, group, rows)."""
    roots = _apply_loss_kernel(ops, "jacobian", tiles.compute_hessian_root, "r", cache)
    return [delta for _, delta in _run_backward_pass(ops, "jacobian", cache, weights, roots)][::-1]


def compute_factors(summarize: Kernel, ops: Ops, cache: ForwardCache, weights: Vector) -> tuple[Vector, Vector]:
    """Return for each matrix `summarize` of each input group's z and of each output group's δ: by default A and Γ."""
    root = _apply_loss_kernel(ops, "factors", tiles.sample_hessian_root, "r", cache)
    summarize_inputs = partial(_summarize_inputs, summarize)
    input_factors = [
        ops.map_groups("factors", summarize_inputs, "i", (z, "ir"), (cache.tile, "r"), m=m)
        for m, z in enumerate(cache.z)
    ]
    deltas = _run_backward_pass(ops, "factors", cache, weights, root)
    return input_factors, [ops.map_groups("factors", summarize, "o", (delta, "or"), m=m) for m, delta in deltas][::-1]


def _summarize_inputs(summarize: Kernel, z: Any, tile: tiles.Tile) -> Any:
    root_weights = np.sqrt(np.abs(tile.w))
    return summarize(z.multiply(root_weights).tocsr() if issparse(z) else z * root_weights[..., None, :])


def multiply_hessian(ops: Ops, cache: ForwardCache, weights: Vector, v: Vector) -> list[Array]:
    """(II.3): return the Hessian of the mean loss times v, by applying the R operator to the backward pass."""
    name = "hessian"
    tangents, output_tangent = _run_tangent_pass(ops, name, cache, weights, v)
    cotangent = _apply_loss_kernel(ops, name, tiles.compute_output_gradient, "r", cache)
    r_delta = _split_outputs(ops, name, _apply_loss_kernel(ops, name, tiles.apply_hessian, "r", cache, output_tangent))
    differentiate = partial(_differentiate_derivative, ops.network.activation)
    product = []
    for m, delta in _run_backward_pass(ops, name, cache, weights, cotangent):
        operands = [(cache.z[m], "ir"), (r_delta, "or"), *([(tangents[m - 1], "ir"), (delta, "or")] if m else [])]
        product.append(ops.apply_kernel(name, _differentiate_outer_products, "io", *operands, m=m))
        if m:
            z = (cache.z[m - 1], "ir")
            previous = [(weights[m - 1], "io"), (tangents[m - 2], "ir")] if m > 1 else []
            s = ops.apply_kernel(name, dense.apply_affine, "or", (weights[m - 1], "io"), z, m=m - 1)
            r_s = ops.apply_kernel(name, dense.propagate_tangent, "or", (v[m - 1], "io"), z, *previous, m=m - 1)
            r_derivative = ops.apply_kernel(name, differentiate, "or", (s, "or"), (r_s, "or"))
            operands = [(weights[m], "io"), (v[m], "io"), (delta, "or"), (r_delta, "or")]
            operands += [(cache.derivatives[m - 1], "ir"), (r_derivative, "ir")]
            r_delta = ops.apply_kernel(name, _differentiate_delta, "ir", *operands, m=m)
    return product[::-1]


def _differentiate_derivative(activation: Activation, s: np.ndarray, r_s: np.ndarray) -> np.ndarray:
    """Return R{σ'(s)}."""
    return activation.compute_second_derivative(s) * r_s


def _differentiate_outer_products(z: Any, r_delta: Any, r_z: Any = None, delta: Any = None) -> np.ndarray:
    """Return R{Σ z δᵀ}. The features have no tangent `r_z`."""
    out = dense.sum_outer_products(z, r_delta)
    if r_z is not None:
        out[-len(r_z) :] += dense.sum_outer_products(r_z, delta)
    return out


def _differentiate_delta(w: Any, v: Any, delta: Any, r_delta: Any, derivative: Any, r_derivative: Any) -> np.ndarray:
    """Return R{σ' ∘ W δ}."""
    terms = (w, r_delta, derivative), (v, delta, derivative), (w, delta, r_derivative)
    return sums.reduce_pairwise(dense.backpropagate_delta(*term) for term in terms)
