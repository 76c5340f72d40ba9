"""The steps of a stacked group of members, which run inside one task: `solver.step`, with averaging and validation."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.kernels import dense, tiles
from dasknewton.kernels.kronecker import (
    Factor,
    KroneckerFactors,
    compute_damping,
    compute_mean_eigenvalue,
    invert_block,
    invert_factor,
)
from dasknewton.solver.ensemble.portfolio import MemberTuning
from dasknewton.solver.ensemble.regularization import compute_penalty_change, compute_penalty_scales
from dasknewton.solver.kronecker import Kronecker, average_factor, compute_factors, get_input_damping_factor
from dasknewton.solver.state import KroneckerState, run_forward_pass
from dasknewton.solver.step import State, StepInputs, apply_step, compute_noise

_INPUT_DAMPING = 0.5
_SOLVER, _FACTORS = Kronecker(), KroneckerFactors()


@dataclass(frozen=True)
class GroupData:
    """What a group's steps read and never change."""

    tuning: MemberTuning
    input_factor: Factor  # A of the first layer, on many rows
    group_indices: np.ndarray  # (inputs,): inputs with equal indices share a penalty scale
    fold_tile: tiles.Tile  # each member's validation fold, padded with rows of weight zero
    selection_tile: tiles.Tile | None  # the user's validation rows, which then select the best weights


class MemberState(NamedTuple):
    training: State
    averaged_weights: Vector  # the exponential moving average of θ
    best_weights: Vector  # each member's averaged weights at its lowest validation loss
    best_losses: Array
    best_iterations: Array
    validation_outputs: Array  # (members, outputs, rows), at the last validation


@dataclass(frozen=True)
class MemberSchedule:
    iteration: int
    averaging_rate: float
    updates_curvature: bool
    validates: bool
    updates_penalty: bool
    updates_relevance: bool


def run_member_steps(
    ops: Ops, carry: tuple[MemberState, Array], data: GroupData, steps: list[tuple[StepInputs, MemberSchedule]]
) -> tuple[MemberState, Array]:
    state, metrics = carry
    for inputs, schedule in steps:
        training = state.training
        if schedule.updates_relevance:
            training = _update_relevance(training, data)
        if schedule.updates_curvature:
            training = _update_curvature(ops, training, data, inputs, inverts_inputs=schedule.updates_relevance)
        training, metrics = apply_step(ops, training, metrics, inputs, solver=_SOLVER)
        averaged = [
            _interpolate(*pair, schedule.averaging_rate) for pair in zip(state.averaged_weights, training.weights)
        ]
        state = state._replace(training=training, averaged_weights=averaged)
        if schedule.validates:
            state = _validate_members(ops, state, data, schedule)
    return state, metrics


def _interpolate(start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    out = end - start
    out *= fraction
    out += start
    return out


def _update_curvature(ops: Ops, state: State, data: GroupData, inputs: StepInputs, inverts_inputs: bool) -> State:
    """Like `solver.kronecker.update_curvature`, but all members share the first layer's constant A and its inverse."""
    assert state.curvature is not None
    old_inputs, old_outputs, old_inverses = state.curvature
    caches = [cache._replace(z=cache.z[1:]) for cache in run_forward_pass(ops, state.weights, inputs.curvature_sample)]
    new_inputs, new_outputs = compute_factors(ops, _FACTORS, state.weights, caches)
    damping, ridge = inputs.damping, state.rule_state.ridge
    if old_inverses[0] is not None:
        noise = compute_noise(state.rule_state.first_loss, state.rule_state.smoothed_loss, inputs.schedule.baseline)[
            1
        ].mean()
        damping = replace(damping, relative=damping.relative * float(noise) ** data.tuning.damping_exponent)
    input_factors: list[Any] = [None, *(average_factor(*pair, damping) for pair in zip(new_inputs, old_inputs[1:]))]
    output_factors = [average_factor(*pair, damping) for pair in zip(new_outputs, old_outputs)]

    input_mean, output_mean = compute_mean_eigenvalue(data.input_factor), compute_mean_eigenvalue(output_factors[0])
    relative_shift = np.sqrt(ridge / (input_mean * output_mean))
    relative = damping.relative * _INPUT_DAMPING * get_input_damping_factor(ops.grid)
    if inverts_inputs or old_inverses[0] is None:
        input_inverse = _invert_input_factor(
            data.input_factor, state.rule_state.penalty_scales, input_mean, relative_shift.mean(), relative
        )
    else:
        input_inverse = old_inverses[0][0]
    inverses = [[input_inverse, invert_factor(output_factors[0], output_mean, relative_shift, relative)]]
    inverses += [
        _FACTORS.prepare(*pair, ridge, damping.relative) for pair in zip(input_factors[1:], output_factors[1:])
    ]
    return state._replace(curvature=KroneckerState(input_factors, output_factors, inverses))


def _invert_input_factor(
    factor: Factor, scales: Vector | None, mean_eigenvalue: float, *relative_terms: float
) -> Factor:
    """Each input's damping is in proportion to its penalty, so that irrelevant inputs also take smaller steps."""
    sizes = [len(block) for block in factor]
    block_scales = np.split(scales[0] if scales else np.ones(sum(sizes)), np.cumsum(sizes)[:-1])
    return [
        invert_block(block, (mean_eigenvalue * compute_damping(block, *relative_terms) * scale).astype(block.dtype))
        for block, scale in zip(factor, block_scales)
    ]


def _update_relevance(state: State, data: GroupData) -> State:
    scales = state.rule_state.penalty_scales
    assert state.curvature and scales
    input_scales = compute_penalty_scales(
        data.input_factor,
        state.curvature.inverses[0][0],
        state.weights[0],
        data.group_indices,
        data.tuning.input_relevance,
    )
    return state._replace(rule_state=state.rule_state._replace(penalty_scales=[input_scales, *scales[1:]]))


def _validate_members(ops: Ops, state: MemberState, data: GroupData, schedule: MemberSchedule) -> MemberState:
    """Update each member's best weights, and move 1 / C against the hypergradient."""
    training, weights, loss = state.training, state.averaged_weights, ops.network.loss
    cache = passes.run_forward_pass(ops, data.fold_tile, weights, with_derivatives=schedule.updates_penalty)
    if schedule.updates_penalty and training.curvature and (scales := training.rule_state.penalty_scales):
        cotangent = tiles.compute_output_gradient(loss, cache.outputs, data.fold_tile)
        gradient = passes.multiply_jacobian_transpose(ops, (cache, cotangent), weights)
        penalty_gradient = [dense.scale_block(matrix, scale[None]) for matrix, scale in zip(weights, scales)]
        change = compute_penalty_change(training.curvature.inverses, gradient, penalty_gradient)
        training = training._replace(l2_penalty=change * training.l2_penalty)

    tile = data.selection_tile or data.fold_tile
    outputs = passes.compute_outputs(ops, tile, weights) if data.selection_tile else cache.outputs
    losses = tiles.compute_loss(loss, outputs, tile)
    is_best = losses <= state.best_losses
    return MemberState(
        training,
        weights,
        [np.where(is_best[:, None, None], *pair) for pair in zip(weights, state.best_weights)],
        np.where(is_best, losses, state.best_losses),
        np.where(is_best, schedule.iteration, state.best_iterations),
        outputs,
    )
