"""`step="trust_region"`, the default rule: the schedule of `solver.step`, and the loop that runs its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dasknewton.graphs.grid import Grid
from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.graphs.sampling import Tiling
from dasknewton.kernels.kronecker import KroneckerFactors, Preconditioner
from dasknewton.kernels.spectrum import PRODUCT_EIGENVALUES
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver import evidence
from dasknewton.solver.initialization import create_zeros
from dasknewton.solver.kronecker import init_curvature, update_curvature
from dasknewton.solver.state import (
    Damping,
    DirectionSolver,
    KroneckerState,
    Record,
    Restart,
    Schedule,
    TrainingContext,
    TrainingState,
    run_forward_pass,
)
from dasknewton.solver.step import (
    METRIC_NAMES,
    MomentumState,
    State,
    StepInputs,
    StepSchedule,
    apply_step,
    compute_noise_ridge,
)

_MIN_BATCH_ROWS, _MIN_SAMPLE_ROWS, _STEP_SIZE_ROWS = 256, 192, 64
_MIN_PARALLEL_FLOPS = 1.5e8  # Dividing a smaller step among threads costs more than it saves.
_ROUND_FLOPS = 2e11
_WARM_UP_FRACTION = 0.05
_SPECTRUM_FRACTIONS = (0.1, 0.3, 0.6)  # of the steps, at which the evidence estimates the eigenvalues


class PlannedStep(NamedTuple):
    inputs: StepInputs
    is_restart: bool  # There are no factors yet.
    updates_curvature: bool
    updates_spectrum: bool


@dataclass(frozen=True, kw_only=True)
class TrustRegion:
    """A field that is None depends on the data and the budget. `damping` is relative to a factor's mean eigenvalue."""

    batch_size: int | None = None
    sample_size: int | None = None
    radius: float | None = None
    momentum: float | None = None
    damping: float | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "sample_size", "radius", "damping"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value!r}")
        if self.momentum is not None and not 0 <= self.momentum < 1:
            raise ValueError(f"momentum must be in [0, 1), got {self.momentum!r}")

    def plan_schedule(self, grid: Grid, row_count: int, max_iter: int | None, max_epochs: float | None) -> Schedule:
        row_budget = 1400 * row_count**0.6 if max_epochs is None else max_epochs * row_count
        batch_size = min(self.batch_size or max(16 * round(2.8 * row_budget**0.5 / 16), _MIN_BATCH_ROWS), row_count)
        flops = 6 * grid.weight_count * batch_size
        is_small_step = flops < _MIN_PARALLEL_FLOPS
        batch = Tiling.from_row_count(grid, batch_size, min_tiles=1 if is_small_step else 2)
        step_count = max(round(min(row_budget / batch.row_count, math.inf if max_epochs else 0.6 * row_budget**0.5)), 1)
        if max_iter is not None:
            step_count = max_iter if max_epochs is None else min(max_iter, step_count)
        sample_size = min(self.sample_size or max(_MIN_SAMPLE_ROWS, batch_size // 8), row_count)
        return Schedule(
            step_count,
            batch,
            sample=Tiling.from_row_count(grid, sample_size, min_tiles=1),
            buffer_count=batch.tile_count,
            round_length=min(math.ceil(_ROUND_FLOPS / flops), math.ceil(step_count / 8), 50),
            refresh_interval=round(1.5 * min(step_count, 1000) ** 0.3),
            is_small_step=is_small_step,
        )

    def init_state(self, context: TrainingContext, weights: Vector) -> State:
        shape, baseline = context.executor.network.member_shape, context.baseline
        rule_state = MomentumState(
            velocity=create_zeros(context.executor, context.loader.dtype),
            first_loss=np.full(shape, np.nan),
            smoothed_loss=np.zeros(shape),
            ridge=np.full(shape, compute_noise_ridge(1.0, context.schedule.batch.row_count, baseline)),
            spectrum=np.zeros_like(PRODUCT_EIGENVALUES),
        )
        l2_penalty = np.full(
            shape, 1 / (context.C or context.loader.row_count / (baseline.scale * baseline.dispersion))
        )
        return TrainingState(
            weights, l2_penalty, rule_state, init_curvature(context.executor, context.solver.get_preconditioner())
        )

    def run_iterations(
        self, context: TrainingContext, state: State, iterations: range, restart: Restart
    ) -> tuple[State, Callable[[], list[Record]]]:
        executor, solver = context.executor, context.solver
        carry = state, np.zeros((len(iterations), len(METRIC_NAMES), *executor.network.member_shape))
        for _, indices in groupby(
            iterations, lambda index: context.loader.locate_batch(context.schedule.batch, index)[0]
        ):
            steps = [self._plan_step(context, index, index - iterations.start, restart) for index in indices]
            if solver.is_iterative:
                carry = run_steps(executor, carry, steps, solver=solver)
            else:
                carry = executor.run_loop("gauss-newton", run_steps, carry, steps, solver=solver)
        state, metrics = carry
        return state, lambda: build_records(executor.gather_values(metrics)[0], solver.is_iterative)

    def get_stop_reason(self, state: State) -> None:
        return None

    def plan_inputs(self, context: TrainingContext, index: int, metrics_index: int, restart: Restart) -> StepInputs:
        schedule, loader = context.schedule, context.loader
        step_count, batch_size = schedule.step_count, schedule.batch.row_count
        radius = (self.radius or 1.12 * step_count**-0.28) * min(
            (index + 1) / (_WARM_UP_FRACTION * step_count + 1), 1.0
        )
        relative_damping = self.damping or min(max(0.09 * (step_count / 50) ** 1.4, 0.06), 0.22)
        ema_decay = 1 - min(2 * (schedule.refresh_interval / min(step_count, 1000)) ** 0.5, 0.7)
        step_size_tiling = Tiling(1, min(schedule.sample.row_count, _STEP_SIZE_ROWS))
        return StepInputs(
            batch=loader.draw_batch(schedule.batch, index),
            curvature_sample=loader.draw_sample(schedule.sample, 2 * index + 1, with_signs=True),
            step_size_sample=loader.draw_sample(step_size_tiling, 2 * index, with_signs=False),
            schedule=StepSchedule(
                metrics_index=metrics_index,
                radius=radius * 0.5**restart.rollback_count,
                remaining_fraction=1 - index / step_count,
                momentum=1 - 0.43 * (step_count / 50) ** -0.1 if self.momentum is None else self.momentum,
                batch_size=batch_size,
                row_count=loader.row_count,
                epoch_count=step_count * batch_size / loader.row_count,
                baseline=context.baseline,
            ),
            damping=Damping(relative_damping / 2, relative_damping, ema_decay),
        )

    def _plan_step(self, context: TrainingContext, index: int, metrics_index: int, restart: Restart) -> PlannedStep:
        inputs, schedule = self.plan_inputs(context, index, metrics_index, restart), context.schedule
        is_restart, step_count = index == restart.iteration, schedule.step_count
        updates_spectrum = context.C is None and any(
            index == int(fraction * step_count) for fraction in _SPECTRUM_FRACTIONS
        )
        return PlannedStep(
            inputs, is_restart, is_restart or (index - 1) % schedule.refresh_interval == 0, updates_spectrum
        )


def run_steps(
    ops: Ops | Executor, carry: tuple[State, Array], steps: list[PlannedStep], *, solver: DirectionSolver
) -> tuple[State, Array]:
    """New curvature takes effect one step later, except after a restart, so that its tasks overlap with the step's."""
    state, metrics = carry
    take_step = apply_step if solver.is_iterative else _apply_step_compiled
    for step in steps:
        curvature, spectrum = _estimate_curvature(ops, state, step, solver.get_preconditioner())
        if step.is_restart:
            state = _replace_curvature(state, curvature, spectrum)
        state, metrics = take_step(ops, state, metrics, step.inputs, solver=solver)
        state = _replace_curvature(state, curvature, spectrum)
    return state, metrics


_apply_step_compiled = compile_function(apply_step)


def _estimate_curvature(
    ops: Ops | Executor, state: State, step: PlannedStep, preconditioner: Preconditioner | None
) -> tuple[KroneckerState | None, Array]:
    """Return the factors and the spectrum, each updated if it is due."""
    curvature, spectrum = state.curvature, state.rule_state.spectrum
    has_factors = isinstance(preconditioner, KroneckerFactors)
    if curvature and preconditioner and (step.updates_curvature or (step.updates_spectrum and not has_factors)):
        curvature = _update_factors(ops, state, step.inputs, preconditioner=preconditioner)
    if step.updates_spectrum and curvature and has_factors:
        spectrum = evidence.compute_spectrum(ops, curvature.input_factors, curvature.output_factors)
    elif step.updates_spectrum:
        spectrum = evidence.sample_spectrum(ops, state.weights, step.inputs.curvature_sample)
    return curvature, spectrum


@compile_function
def _update_factors(ops: Ops, state: State, inputs: StepInputs, *, preconditioner: Preconditioner) -> KroneckerState:
    assert state.curvature is not None
    with ops.fuse_tasks("factors", "remote"):
        forward_cache = run_forward_pass(ops, state.weights, inputs.curvature_sample)
        arguments = state.weights, state.curvature, forward_cache, state.rule_state.ridge, inputs.damping
        return update_curvature(ops, *arguments, preconditioner=preconditioner)


def _replace_curvature(state: State, curvature: KroneckerState | None, spectrum: Array) -> State:
    return state._replace(curvature=curvature, rule_state=state.rule_state._replace(spectrum=spectrum))


def build_records(metrics: np.ndarray, is_iterative: bool) -> list[Record]:
    """Return a record for each step, with the mean over the members."""
    records = [dict(zip(METRIC_NAMES, row)) for row in metrics.reshape(*metrics.shape[:2], -1).mean(axis=2).tolist()]
    for record in records:
        cg_step_count = record.pop("cg_steps")
        if is_iterative:
            record["cg_steps"] = int(cg_step_count)
    return records
