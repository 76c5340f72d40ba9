"""`step="line_search"`, the paper's rule: the full gradient, equation (61), backtracking and Levenberg-Marquardt."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.ops import Array, Ops, Tiled, Vector
from dasknewton.graphs.sampling import BatchSpec, Tiling
from dasknewton.kernels import dense
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver.initialization import create_zeros
from dasknewton.solver.kronecker import init_curvature, update_curvature
from dasknewton.solver.objective import Objective, evaluate_objective
from dasknewton.solver.state import (
    Damping,
    DirectionSolver,
    Record,
    Restart,
    Schedule,
    TrainingContext,
    TrainingState,
    run_forward_pass,
)

CG_SAMPLE = 0.2  # the default fraction of the rows in S, for the CG methods

_SUFFICIENT_DECREASE = 1e-4
_MAX_TRIALS = 20
_MAX_FAILURES = 3
_MIN_DETERMINANT = 1e-6  # of equation (61), relative to dᵀGd · eᵀGe
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 100, 1 << 15
_MIN_FACTOR_ROWS, _FACTOR_SAMPLE = 400, 0.05
_WARM_UP_ITERATIONS, _REFRESH_INTERVAL = 12, 3  # Kronecker factors are updated in every warm-up iteration.


class LineSearchState(NamedTuple):
    previous_step: Vector  # e
    objective: Objective | None  # at the current weights, if the last line search computed the gradient
    damping: float  # λ
    failure_count: int  # consecutive line searches that found no lower objective


type State = TrainingState[LineSearchState]


@dataclass(frozen=True)
class _QuadraticModel:
    """The quadratic model along the step p = β₁d + β₂e, and with Kronecker factors + β₃θ."""

    beta: list[float]
    slope: float  # gᵀp
    curvature: float  # pᵀ G^S p


@dataclass(frozen=True, kw_only=True)
class LineSearch:
    """`sample` is the size of S, as a fraction or a row count: by default 0.2, and less for Kronecker directions.

    `damping` is the initial λ: by default 1, or 0.001 with Kronecker factors. Without `levenberg_marquardt`, λ is 0.
    """

    sample: float | int | None = None
    combine: bool = True
    levenberg_marquardt: bool = True
    damping: float | None = None
    least_damping: float = 1e-7

    def __post_init__(self) -> None:
        if self.sample is not None and not (self.sample > 0 and (isinstance(self.sample, int) or self.sample <= 1)):
            raise ValueError(f"sample must be a fraction in (0, 1] or a positive integer, got {self.sample!r}")
        if self.damping is not None and not self.damping > 0:
            raise ValueError(f"damping must be > 0, got {self.damping!r}")
        if not self.least_damping >= 0:
            raise ValueError(f"least_damping must be >= 0, got {self.least_damping!r}")

    def plan_schedule(self, grid: Grid, row_count: int, max_iter: int | None, max_epochs: float | None) -> Schedule:
        step_count = min((math.ceil(budget) for budget in (max_iter, max_epochs) if budget is not None), default=100)
        size, min_rows = (_FACTOR_SAMPLE, _MIN_FACTOR_ROWS) if self.sample is None else (self.sample, _MIN_SAMPLE_ROWS)
        size = size if isinstance(size, int) else min(max(size * row_count, min_rows), _MAX_SAMPLE_ROWS)
        sample = Tiling.from_row_count(grid, round(min(size, row_count)), max_tiles=16 if grid.is_fused else 4)
        return Schedule(step_count, Tiling(1, row_count), sample, sample.tile_count, refresh_interval=_REFRESH_INTERVAL)

    def init_state(self, context: TrainingContext, weights: Vector) -> State:
        curvature = init_curvature(context.executor, context.solver.get_preconditioner())
        damping = (self.damping or (1e-3 if curvature else 1.0)) if self.levenberg_marquardt else 0.0
        rule_state = LineSearchState(create_zeros(context.executor, context.loader.dtype), None, damping, 0)
        return TrainingState(weights, 1 / (context.C or context.loader.row_count), rule_state, curvature)

    def run_iterations(
        self, context: TrainingContext, state: State, iterations: range, restart: Restart
    ) -> tuple[State, Callable[[], list[Record]]]:
        records = []
        for iteration in iterations:
            is_due = iteration < _WARM_UP_ITERATIONS or iteration % context.schedule.refresh_interval == 0
            state, record = self._run_iteration(context, state, iteration, is_due or iteration == restart.iteration)
            records.append(record)
        return state, records.copy

    def get_stop_reason(self, state: State) -> str | None:
        if state.rule_state.failure_count >= _MAX_FAILURES:
            return "converged: three consecutive line searches found no lower objective"
        return None

    def _run_iteration(
        self, context: TrainingContext, state: State, iteration: int, updates_curvature: bool
    ) -> tuple[State, Record]:
        executor, loader, solver = context.executor, context.loader, context.solver
        _, initial, shift, failure_count = state.rule_state
        C = context.C or loader.row_count
        initial = initial or evaluate_objective(executor, loader, state.weights, state.l2_penalty, True, iteration)
        loader.load_window(iteration % loader.window_count)
        sample = loader.draw_sample(context.schedule.sample, iteration, with_signs=state.curvature is not None)
        assert initial.gradient is not None
        propose = _propose_step if solver.is_iterative else _propose_step_compiled
        arguments = initial.gradient, sample, Damping(shift, 1e-4, 0.5), shift + 1 / C, 1.0, updates_curvature
        trial, step, model = propose(executor, state, *arguments, solver=solver, combines=self.combine)
        initial = initial._replace(gradient=None)  # so that the workers can free it

        alpha = 1.0
        while True:  # The full step is tried with its gradient, which the next iteration reuses.
            with_gradient = alpha == 1 and iteration + 1 < context.schedule.step_count
            objective = evaluate_objective(
                executor, loader, trial.weights, state.l2_penalty, with_gradient, iteration + 1
            )
            initial_value, initial_loss, value, loss, quadratic = executor.gather_values(
                initial.value, initial.loss, objective.value, objective.loss, model
            )
            has_decreased = initial_value > value <= initial_value + _SUFFICIENT_DECREASE * alpha * quadratic.slope
            if has_decreased or not quadratic.slope < 0 or alpha <= 0.5 ** (_MAX_TRIALS - 1):
                break
            alpha /= 2
            trial = trial._replace(weights=_move_weights(executor, state.weights, step, alpha))
        if not has_decreased:
            trial, step = trial._replace(weights=state.weights), create_zeros(executor, loader.dtype)
            alpha, value, loss = 0.0, initial_value, initial_loss

        predicted_change = alpha * quadratic.slope + alpha**2 * quadratic.curvature / 2
        rho = float(value - initial_value) / predicted_change if predicted_change else 0.0
        next_shift = max(update_damping(shift, rho), self.least_damping) if self.levenberg_marquardt else shift
        reusable = objective if has_decreased and with_gradient else None
        rule_state = LineSearchState(step, reusable, next_shift, 0 if has_decreased else failure_count + 1)
        record = {"loss": float(loss), "objective": float(value), "damping": shift, "rho": rho, "alpha": alpha}
        record |= {"beta": quadratic.beta[:2]} | ({"shrink": -quadratic.beta[2]} if quadratic.beta[2:] else {})
        return trial._replace(rule_state=rule_state), record | {"cg_steps": trial.cg_step_count, "C": C}


def update_damping(damping: float, rho: float) -> float:
    """Levenberg-Marquardt: lower λ if the quadratic model predicted the decrease well, and raise it if not."""
    return damping * (2 / 3 if rho > 0.75 else 1 if rho >= 0.25 else 3 / 2)


def solve_combination(matrix: np.ndarray, slopes: np.ndarray, rescales: bool = False) -> np.ndarray:
    """Equation (61): return the β that minimises the quadratic model over β₁d + β₂e + ....

    While the system is singular, its last direction is dropped. d alone keeps its length, unless `rescales` is set.
    """
    beta, norms = np.eye(len(slopes))[0], np.sqrt(np.abs(matrix.diagonal()))
    indices = np.flatnonzero(norms > 0)
    while len(indices) > (not rescales) and indices[0] == 0:
        normalized = matrix[np.ix_(indices, indices)] / np.outer(norms[indices], norms[indices])
        if np.linalg.det(normalized) > _MIN_DETERMINANT:
            beta[indices] = -np.linalg.solve(normalized, slopes[indices] / norms[indices]) / norms[indices]
            break
        indices = indices[:-1]
    return beta


def _propose_step(
    ops: Ops | Executor,
    state: State,
    gradient: Vector,
    sample: BatchSpec,
    damping: Array,
    ridge: Array,
    alpha: Array,
    updates_curvature: bool,
    *,
    solver: DirectionSolver,
    combines: bool,
) -> tuple[State, Vector, Array]:
    """Return the state at θ + αp, the step p, and the quadratic model along it."""
    forward_cache = run_forward_pass(ops, state.weights, sample)
    if updates_curvature and state.curvature and (preconditioner := solver.get_preconditioner()):
        arguments = state.weights, state.curvature, forward_cache, ridge, damping
        state = state._replace(curvature=update_curvature(ops, *arguments, preconditioner=preconditioner))
    direction, cg_step_count = solver.solve_direction(ops, state, gradient, forward_cache, damping)
    weights, step, model = _combine_directions(ops, state, gradient, direction, forward_cache, damping, alpha, combines)
    return state._replace(weights=weights, cg_step_count=cg_step_count), step, model


_propose_step_compiled = compile_function(_propose_step)


@compile_function
def _combine_directions(
    ops: Ops,
    state: State,
    gradient: Vector,
    direction: Vector,
    forward_cache: Tiled,
    damping: Array,
    alpha: Array,
    combines: bool,
) -> tuple[Vector, Vector, Array]:
    is_preconditioned = state.curvature is not None
    basis = [direction, state.rule_state.previous_step, state.weights][: 2 + is_preconditioned if combines else 1]
    gram = ops.sum_tiles("gauss-newton", passes.compute_gram_matrix, forward_cache, state.weights, *basis)
    with ops.fuse_tasks("combine", "network"):
        dots = ops.sum_partitions("combine", _compute_dots, gradient, *basis)
        model = ops.apply_scalar(
            "combine", partial(_fit_model, is_preconditioned), gram, dots, state.l2_penalty, damping
        )
        step = ops.map_partitions("combine", _combine_blocks, *basis, scalars=[model])
    return _move_weights(ops, state.weights, step, alpha), step, model


@compile_function
def _move_weights(ops: Ops, weights: Vector, step: Vector, alpha: Array) -> Vector:
    with ops.fuse_tasks("line-search", "network"):
        return ops.map_partitions("line-search", dense.add_scaled, weights, step, scalars=[alpha])


def _compute_dots(gradient: np.ndarray, *basis: np.ndarray) -> np.ndarray:
    return np.array([[dense.compute_dot(left, right) for right in (*basis, gradient)] for left in basis])


def _fit_model(
    is_preconditioned: bool, gram: np.ndarray, dots: np.ndarray, l2_penalty: float, damping: Damping
) -> _QuadraticModel:
    """A Kronecker direction has no natural length, so its system includes λ. The paper's system does not."""
    signs = np.array([-1.0, 1.0, 1.0])[: len(gram)]  # The Newton direction d is minus the solver's direction.
    gram, overlaps, slopes = gram * np.outer(signs, signs), dots[:, :-1] * np.outer(signs, signs), dots[:, -1] * signs
    matrix = gram + l2_penalty * overlaps
    beta = solve_combination(matrix + is_preconditioned * damping.shift * overlaps, slopes, is_preconditioned)
    return _QuadraticModel(
        [*beta.tolist(), 0.0][: max(len(beta), 2)], float(slopes @ beta), float(beta @ matrix @ beta)
    )


def _combine_blocks(direction: np.ndarray, *arguments: Array) -> np.ndarray:
    *other_directions, model = arguments
    step = dense.scale_block(direction, -model.beta[0])
    for beta, other in zip(model.beta[1:], other_directions):
        step = dense.add_scaled(step, other, beta)
    return step
