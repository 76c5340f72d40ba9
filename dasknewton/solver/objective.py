"""f(θ) = θᵀθ / 2C + the mean loss, and its gradient, on all rows."""

from typing import NamedTuple

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.graphs.sampling import BatchSpec
from dasknewton.kernels import dense, sums
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver.loader import DataLoader


class Objective(NamedTuple):
    loss: Array  # the mean loss
    value: Array  # f
    gradient: Vector | None  # ∇f


def evaluate_objective(
    executor: Executor,
    loader: DataLoader,
    weights: Vector,
    l2_penalty: Array,
    with_gradient: bool,
    last_window_index: int = -1,
) -> Objective:
    objective = Objective(0.0, None, None)
    for batch, is_last in loader.iterate_all_rows(last_window_index):
        objective = _accumulate_batch(executor, objective, weights, l2_penalty, batch, with_gradient, is_last)
    return objective


@compile_function
def _accumulate_batch(
    ops: Ops, total: Objective, weights: Vector, l2_penalty: Array, batch: BatchSpec, with_gradient: bool, is_last: bool
) -> Objective:
    """Add the terms of `batch` to `total`, and after the last batch the penalty."""
    if with_gradient:
        loss, gradient = ops.sum_tiles("forward+backward", passes.compute_gradient, ops.load_tiles(batch), weights)
    else:
        loss, gradient = ops.sum_tiles("forward", passes.compute_loss, ops.load_tiles(batch), weights), None
    with ops.fuse_tasks("tree-sum", "network"):
        loss = ops.apply_scalar("tree-sum", sums.add_trees, loss, total.loss)
        if total.gradient is not None:
            gradient = ops.map_partitions("tree-sum", sums.add_trees, gradient, total.gradient)
        elif gradient is not None and not is_last:  # Compute the roots of the trees here, not in one task each.
            gradient = ops.map_partitions("tree-sum", np.asarray, gradient)
        if not is_last:
            return Objective(loss, None, gradient)
        square = ops.sum_partitions("tree-sum", dense.compute_dot, weights, weights)
        value = ops.apply_scalar("tree-sum", _add_penalty, loss, square, l2_penalty)
        if gradient is not None:
            gradient = ops.map_partitions("tree-sum", dense.add_scaled, gradient, weights, scalars=[l2_penalty])
        return Objective(loss, value, gradient)


def _add_penalty(loss: float, weight_square: float, l2_penalty: float) -> float:
    return loss + l2_penalty * weight_square / 2
