"""The default step, as a pure function of the state. docs/method.md gives the reason for each rule.

The direction d is scaled so that √(dᵀ G^S d), the distance by which it moves the predictions, equals a radius.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.graphs.sampling import BatchSpec
from dasknewton.kernels import dense
from dasknewton.kernels.dense import Scalar
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver import evidence
from dasknewton.solver.state import Baseline, DirectionSolver, TrainingState, run_forward_pass

METRIC_NAMES = ("loss", "alpha", "C", "cg_steps")


class MomentumState(NamedTuple):
    velocity: Vector  # the moving sum of the gradients of f
    first_loss: Array  # NaN before the first step
    smoothed_loss: Array
    ridge: Array  # what the Kronecker factors take for λ + 1 / C
    spectrum: Array  # for the evidence: a histogram of the eigenvalues of G^S, or zeros
    penalty_scales: Vector | None = None  # for each matrix, the factor of 1 / C for each of its rows


type State = TrainingState[MomentumState]


@dataclass(frozen=True)
class StepSchedule:
    """The scalars of one step that depend on its index alone."""

    metrics_index: int
    radius: float  # before the loss and the remaining budget shorten it
    remaining_fraction: float  # of the steps
    momentum: float
    batch_size: int
    row_count: float
    epoch_count: float  # of the whole budget
    baseline: Baseline
    penalty_fraction: float = 1.0  # of 1 / C, which a member phases in


class StepInputs(NamedTuple):
    batch: BatchSpec
    curvature_sample: BatchSpec  # S
    step_size_sample: BatchSpec  # rows that the direction was not fitted to
    schedule: Array  # a `StepSchedule`
    damping: Array  # a `Damping`


def apply_step(
    ops: Ops | Executor, state: State, metrics: Array, inputs: StepInputs, *, solver: DirectionSolver
) -> tuple[State, Array]:
    """Take one step. `metrics` has the shape (steps in the round, `METRIC_NAMES`), and gets this step's row."""
    loss, gradient = compute_gradient(ops, state.weights, inputs.batch)
    with ops.fuse_tasks("gauss-newton", "update"):
        velocity = update_velocity(ops, state, gradient, inputs.schedule)
        forward_cache = run_forward_pass(ops, state.weights, inputs.curvature_sample) if solver.is_iterative else None
        direction, cg_step_count = solver.solve_direction(ops, state, velocity, forward_cache, inputs.damping)
        state = state._replace(rule_state=state.rule_state._replace(velocity=velocity), cg_step_count=cg_step_count)
        return move_to_radius(ops, state, metrics, direction, loss, inputs)


@compile_function
def compute_gradient(ops: Ops, weights: Vector, batch: BatchSpec) -> tuple[Array, Vector]:
    """Return the mean loss on `batch` and its gradient, without the penalty."""
    return ops.sum_tiles("forward+backward", passes.compute_gradient, ops.load_tiles(batch), weights)


@compile_function
def update_velocity(ops: Ops, state: State, gradient: Vector, schedule: Array) -> Vector:
    """Return gradient + θ / C + momentum · velocity."""
    scales = state.rule_state.penalty_scales
    vectors = gradient, state.weights, state.rule_state.velocity, *([scales] if scales else [])
    with ops.fuse_tasks("momentum", "thread"):
        return ops.map_partitions("momentum", _update_velocity_block, *vectors, scalars=[state.l2_penalty, schedule])


@compile_function
def move_to_radius(
    ops: Ops, state: State, metrics: Array, direction: Vector, loss: Array, inputs: StepInputs
) -> tuple[State, Array]:
    """Return the state at θ - α d, where α √(dᵀ G^S d) is the radius."""
    weights, rule_state = state.weights, state.rule_state
    forward_cache = run_forward_pass(ops, weights, inputs.step_size_sample)
    with ops.fuse_tasks("gauss-newton", "network"):
        curvatures = ops.sum_tiles(
            "gauss-newton", passes.compute_directional_curvature, forward_cache, weights, direction
        )
        squares = ops.sum_partitions("gauss-newton", _compute_squares, direction, weights)
        scalars = rule_state.first_loss, rule_state.smoothed_loss, rule_state.spectrum, state.l2_penalty
        results = ops.apply_scalar(
            "step", _update_scalars, curvatures, squares, loss, *scalars, state.cg_step_count, metrics, inputs.schedule
        )
        step_size, first_loss, smoothed_loss, ridge, l2_penalty, metrics = ops.unpack_tuples(results, 6)
        weights = ops.map_partitions("step", _subtract_step, weights, direction, scalars=[step_size])
    rule_state = rule_state._replace(first_loss=first_loss, smoothed_loss=smoothed_loss, ridge=ridge)
    return state._replace(weights=ops.publish_weights(weights), l2_penalty=l2_penalty, rule_state=rule_state), metrics


def compute_step_size(
    curvatures: np.ndarray, penalty_curvature: Scalar, loss_unit: Scalar, noise: Scalar, schedule: StepSchedule
) -> tuple[Scalar, Scalar]:
    """Return α, which is 0 unless it is finite, and the norm of d in the metric of G^S.

    `curvatures` holds dᵀ Jᵀ B J d and the mean square of J d; `noise` is the smoothed loss divided by `loss_unit`.
    """
    scale = schedule.baseline.scale
    # Once most rows are fitted, the curvature is in a few rows that S may miss. The second term stands for them.
    square = curvatures[0] + noise * np.float_power(1 - noise, 4) * scale * curvatures[1] + penalty_curvature
    norm = np.sqrt(np.maximum(square, 0.0))
    radius = schedule.radius * np.float_power(scale * loss_unit * noise, 0.5)
    step_size = radius * np.float_power(schedule.remaining_fraction, 0.6 + 0.4 * noise) / norm
    return np.where(np.isfinite(step_size), step_size, 0.0), norm


def compute_noise(first_loss: Scalar, smoothed_loss: Scalar, baseline: Baseline) -> tuple[Scalar, Scalar]:
    """Return the unit of the loss, and the noise: the fraction of that unit that the smoothed loss is."""
    loss_unit = baseline.loss if np.isfinite(baseline.loss) else np.where(first_loss == 0, 1.0, np.abs(first_loss))
    return loss_unit, np.minimum(np.maximum(smoothed_loss / loss_unit, 1e-4), 1.0)


def compute_noise_ridge(noise: Scalar, batch_size: int, baseline: Baseline) -> Scalar:
    """Return the curvature below which a batch's gradient is mostly noise."""
    return 0.35 * np.float_power(noise, 3) / batch_size * baseline.scale * baseline.dispersion


def _update_scalars(
    curvatures: np.ndarray,
    squares: np.ndarray,
    loss: Scalar,
    first_loss: Scalar,
    smoothed_loss: Scalar,
    spectrum: np.ndarray,
    l2_penalty: Scalar,
    cg_step_count: int,
    metrics: np.ndarray,
    schedule: StepSchedule,
) -> tuple[Any, ...]:
    """Return α, the first and the smoothed loss, the next ridge and 1 / C, and `metrics` with this step's row."""
    baseline, is_first, raw_loss = schedule.baseline, np.isnan(first_loss), loss
    loss = baseline.normalize_loss(loss)
    first_loss, smoothed_loss = (
        np.where(is_first, loss, first_loss),
        np.where(is_first, loss, (smoothed_loss + loss) / 2),
    )
    loss_unit, noise = compute_noise(first_loss, smoothed_loss, baseline)
    step_size, norm = compute_step_size(curvatures, l2_penalty * squares[0], loss_unit, noise, schedule)

    metrics = metrics.copy()
    row = metrics[schedule.metrics_index]
    row[0], row[1], row[2], row[3] = (
        np.where(np.isfinite(norm), raw_loss, np.nan),
        step_size,
        np.divide(1, l2_penalty),
        cg_step_count,
    )
    if spectrum.any():
        sizes = schedule.row_count, schedule.epoch_count
        updated = evidence.update_l2_penalty(l2_penalty, spectrum, squares[1], smoothed_loss, *sizes, baseline)
        l2_penalty = np.where(step_size != 0, updated, l2_penalty)
    ridge = 0.3 * l2_penalty + compute_noise_ridge(noise, schedule.batch_size, baseline)
    return step_size, first_loss, smoothed_loss, ridge, l2_penalty, metrics


def _update_velocity_block(gradient: np.ndarray, weights: np.ndarray, velocity: np.ndarray, *others: Any) -> np.ndarray:
    *penalty_scales, l2_penalty, schedule = others
    penalty = (
        np.multiply.outer(schedule.penalty_fraction * l2_penalty, penalty_scales[0]) if penalty_scales else l2_penalty
    )
    return dense.add_scaled(dense.add_scaled(gradient, weights, penalty), velocity, schedule.momentum)


def _compute_squares(direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.array([dense.compute_dot(direction, direction), dense.compute_dot(weights, weights)])


def _subtract_step(weights: np.ndarray, direction: np.ndarray, step_size: Scalar) -> np.ndarray:
    return dense.add_scaled(weights, direction, -step_size)
