"""`method="kronecker"`: each partition's block of G^S as a Kronecker product, solved by two matrix products."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import optree

from dasknewton.graphs import passes
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.ops import Array, Ops, Tiled, Vector
from dasknewton.kernels import dense
from dasknewton.kernels.kronecker import KroneckerFactors, Preconditioner
from dasknewton.runtime import BlockArray, Executor, compile_function
from dasknewton.solver.state import Damping, KroneckerState, PartitionSizes, Schedule, SolverCost, TrainingState

_FULL_WHITENING_WIDTH, _MAX_INPUT_DAMPING_FACTOR = 128, 8


@dataclass(frozen=True)
class Kronecker:
    """The direction is the preconditioner applied to the gradient."""

    preconditioner: Preconditioner = field(default_factory=KroneckerFactors)

    is_iterative = spreads_partitions = False

    def __post_init__(self) -> None:
        check_preconditioner(self.preconditioner)

    def get_preconditioner(self) -> Preconditioner:
        return self.preconditioner

    def solve_direction(
        self, ops: Ops, state: TrainingState[Any], right_hand_side: Vector, forward_cache: Tiled, damping: Array
    ) -> tuple[Vector, Array]:
        with ops.fuse_tasks("precondition", "thread"):
            return apply_preconditioner(ops, self.preconditioner, state.curvature, right_hand_side), state.cg_step_count

    def estimate_cost(self, sizes: PartitionSizes, schedule: Schedule) -> SolverCost:
        input_width, output_width = (_get_factor_block_width(n) for n in (sizes.input_count, sizes.output_count))
        a, gamma = sizes.input_count * (1 if sizes.is_sparse else input_width), sizes.output_count * output_width
        update_flops = schedule.sample.row_count * (2 * sizes.product_flops + a + gamma)
        update_flops += a * input_width + gamma * output_width
        return SolverCost(
            memory=5 * (a + gamma),
            flops=2 * (a * sizes.output_count + gamma * sizes.input_count) + update_flops // schedule.refresh_interval,
            traffic=2 * (a + gamma) * (sizes.replica_count - 1) * sizes.replicates_update / schedule.refresh_interval,
        )


def check_preconditioner(preconditioner: Any) -> None:
    if not isinstance(preconditioner, Preconditioner):
        raise ValueError(f"preconditioner must have the methods summarize, prepare and apply, got {preconditioner!r}")


def init_curvature(executor: Executor, preconditioner: Preconditioner | None) -> KroneckerState | None:
    if preconditioner is None:
        return None
    factors = [BlockArray((sizes,), [None] * len(sizes)) for sizes in executor.grid.groups]
    return KroneckerState(factors[:-1], factors[1:], executor.create_vector(lambda m, i, o: None))


def apply_preconditioner(
    ops: Ops, preconditioner: Preconditioner | None, curvature: KroneckerState | None, vector: Vector
) -> Vector:
    """Return (A⁻¹ ⊗ Γ⁻¹) `vector` in each partition, or `vector` itself without a preconditioner."""
    if preconditioner is None or curvature is None:
        return vector
    return ops.map_partitions("precondition", preconditioner.apply, curvature.inverses, vector)


def compute_factors(ops: Ops, preconditioner: Preconditioner, weights: Vector, forward_cache: Tiled) -> list[Vector]:
    """Return A of each input group and Γ of each output group, on the rows of `forward_cache`."""
    return ops.sum_tiles("factors", partial(passes.compute_factors, preconditioner.summarize), forward_cache, weights)


@compile_function
def update_curvature(
    ops: Ops,
    weights: Vector,
    curvature: KroneckerState,
    forward_cache: Tiled,
    ridge: Array,
    damping: Array,
    *,
    preconditioner: Preconditioner,
) -> KroneckerState:
    """Add the factors of S to their moving averages, and invert them. `ridge` stands for λ + 1 / C."""
    new_inputs, new_outputs = compute_factors(ops, preconditioner, weights, forward_cache)
    input_factors, output_factors, inverses = [], [], []
    for m in ops.grid.matrix_indices:
        average = partial(ops.apply_kernel, "factors", average_factor, m=m)
        with ops.fuse_tasks("factors", "network"):
            input_factors.append(average("i", (new_inputs[m], "i"), (curvature.input_factors[m], "i"), (damping, "")))
            output_factors.append(
                average("o", (new_outputs[m], "o"), (curvature.output_factors[m], "o"), (damping, ""))
            )
        invert = partial(_invert_factors, preconditioner, 1 if m else get_input_damping_factor(ops.grid))
        operands = (input_factors[m], "i"), (output_factors[m], "o"), (ridge, ""), (damping, "")
        inverses.append(ops.apply_kernel("factors", invert, "io", *operands, m=m))
    return KroneckerState(input_factors, output_factors, inverses)


def get_input_damping_factor(grid: Grid) -> float:
    """Return the factor of the first layer's damping. Whitening many features fully would fit their noise."""
    return min(max(grid.widths[0] / _FULL_WHITENING_WIDTH, 1), _MAX_INPUT_DAMPING_FACTOR)


def average_factor(new: Any, old: Any, damping: Damping) -> Any:
    if old is None:
        return new
    leaves, structure = optree.tree_flatten(new)
    pairs = zip(leaves, optree.tree_leaves(old), strict=True)
    decay = damping.ema_decay
    return structure.unflatten(dense.add_scaled(dense.scale_block(a, 1 - decay), b, decay) for a, b in pairs)


def _invert_factors(
    preconditioner: Preconditioner, damping_factor: float, inputs: Any, outputs: Any, ridge: Any, damping: Damping
) -> Any:
    shift = ridge if np.ndim(ridge) else float(ridge)  # A NumPy scalar would promote a user's float32 arrays.
    return preconditioner.prepare(inputs, outputs, shift, damping_factor * damping.relative)


def _get_factor_block_width(neuron_count: int) -> int:
    return -(-neuron_count // -(-neuron_count // KroneckerFactors.widest))
