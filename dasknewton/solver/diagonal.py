"""`method="diagonal"`: each partition runs CG on its own diagonal block of G^S, without communication."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.blockwise import BlockwiseOps
from dasknewton.graphs.ops import Array, Ops, Tiled, Vector
from dasknewton.kernels.jacobian import JacobianBlock, transpose_jacobian
from dasknewton.runtime import Executor, compile_function
from dasknewton.runtime.compilation import list_blocks
from dasknewton.solver.cg import VECTOR_COUNT, CgState, CgStatus, StoppingCriteria, init_cg, update_cg
from dasknewton.solver.state import Damping, PartitionSizes, Schedule, SolverCost, TrainingState

_UNCHECKED_FRACTION = 0.75  # of the last solve's steps, which the partitions run before the first check


class _Solves(NamedTuple):
    """Each partition's solve."""

    jacobians: Vector  # `JacobianBlock`s
    states: Vector  # `CgState`s
    statuses: Vector  # `CgStatus`es
    solution: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class Diagonal(StoppingCriteria):
    """All partitions stop once the fraction `sync` of them has converged.

    The fraction is checked every `check_every` steps, not when a partition finishes, so that results are reproducible.
    """

    sync: float = 1.0
    check_every: int = 8

    is_iterative = spreads_partitions = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.sync <= 1:
            raise ValueError(f"sync must be a fraction in (0, 1], got {self.sync!r}")
        if not self.check_every >= 1:
            raise ValueError(f"check_every must be >= 1, got {self.check_every!r}")

    def get_preconditioner(self) -> None:
        return None

    def solve_direction(
        self, ops: Executor, state: TrainingState[Any], right_hand_side: Vector, forward_cache: Tiled, damping: Array
    ) -> tuple[Vector, int]:
        """The last solve's step count predicts how many checks can be skipped. That changes no result."""

        def start_solves(interval_count: int, is_last: bool) -> _Solves:
            arguments = state, right_hand_side, forward_cache, damping, interval_count * self.check_every
            return _start_solves(ops, *arguments, is_last, solver=self)

        def continue_solves(solves: _Solves, interval_count: int) -> _Solves:
            for count in range(1, interval_count + 1):
                solves = _continue_solves(
                    ops, state, solves, damping, self.check_every, count == interval_count, solver=self
                )
            return solves

        is_remote, expected_count = ops.runtime.is_remote, max(math.ceil(state.cg_step_count / self.check_every), 1)
        unchecked_count = max(int(_UNCHECKED_FRACTION * expected_count), 1)
        queued_count = expected_count - unchecked_count if is_remote else 0
        solves = continue_solves(start_solves(unchecked_count, queued_count <= 0), queued_count)
        while not (quorum_count := _find_quorum(self, statuses := ops.gather_values(*list_blocks(solves.statuses)))):
            solves = continue_solves(solves, 2 if is_remote else 1)
        if max(status.step_count for status in statuses) > quorum_count * self.check_every:  # Too many were skipped.
            solves = start_solves(quorum_count, True)
            statuses = ops.gather_values(*list_blocks(solves.statuses))
        assert solves.solution is not None
        return solves.solution, max(status.step_count for status in statuses)

    def estimate_cost(self, sizes: PartitionSizes, schedule: Schedule) -> SolverCost:
        sample_size, output_count = schedule.sample.row_count, sizes.network_output_count
        jacobian_width = output_count * sizes.output_count
        sent_width = (
            sizes.neuron_count + jacobian_width - sizes.output_count
            if sizes.is_fused
            else output_count * sizes.neuron_count
        )
        return SolverCost(
            memory=VECTOR_COUNT * sizes.input_count * sizes.output_count + 2 * sample_size * jacobian_width,
            flops=0 if sizes.is_first_layer else 2 * sizes.product_flops * sample_size * output_count,
            traffic=sample_size * sent_width * sizes.remote_probability,
            cg_flops=4 * sample_size * (sizes.product_flops + jacobian_width),
        )


def compute_jacobian_blocks(ops: BlockwiseOps, weights: Vector, forward_cache: Tiled) -> Vector:
    """Return for each partition and tile its Z and M, from the backward Jacobian pass."""
    return ops.route_to_partitions("jacobian", *ops.map_tiles("jacobian", _run_jacobian_pass, forward_cache, weights))


def _run_jacobian_pass(ops: Ops, cache: passes.ForwardCache, weights: Vector) -> tuple[Vector, Vector]:
    jacobian = passes.compute_jacobian(ops, cache, weights)
    return (
        [ops.map_groups("jacobian", None, "ir", (z, "ir"), m=m) for m, z in enumerate(cache.z)],
        [ops.map_groups("jacobian", transpose_jacobian, "or", (part, "or"), m=m) for m, part in enumerate(jacobian)],
    )


@compile_function
def _start_solves(
    ops: BlockwiseOps,
    state: TrainingState[Any],
    right_hand_side: Vector,
    forward_cache: Tiled,
    damping: Array,
    step_count: Array,
    is_last: bool,
    *,
    solver: Diagonal,
) -> _Solves:
    tiles, block_ops = compute_jacobian_blocks(ops, state.weights, forward_cache), Ops(ops.network)
    with ops.fuse_tasks("cg", "worker"):
        jacobians = [
            ops.collect_blocks("jacobian", JacobianBlock, "io", (part, "ior"), m=m) for m, part in enumerate(tiles)
        ]
        states = ops.map_partitions("cg", partial(_init_block_solve, block_ops), right_hand_side)
        run_steps = partial(_run_cg_steps, block_ops, solver)
        states = ops.map_partitions("cg", run_steps, states, jacobians, scalars=[state.l2_penalty, damping, step_count])
    return _extract_results(ops, jacobians, states, is_last)


@compile_function
def _continue_solves(
    ops: BlockwiseOps,
    state: TrainingState[Any],
    solves: _Solves,
    damping: Array,
    step_count: Array,
    is_last: bool,
    *,
    solver: Diagonal,
) -> _Solves:
    """Run `step_count` more steps, unless the quorum has been reached."""
    quorum = ops.collect_partitions(partial(_find_quorum, solver), solves.statuses, merges_with="consumer")
    run_steps, scalars = (
        partial(_run_cg_steps, Ops(ops.network), solver),
        [state.l2_penalty, damping, step_count, quorum],
    )
    states = ops.map_partitions("cg", run_steps, solves.states, solves.jacobians, scalars=scalars)
    return _extract_results(ops, solves.jacobians, states, is_last)


def _extract_results(ops: BlockwiseOps, jacobians: Vector, states: Vector, with_solution: bool) -> _Solves:
    statuses = ops.extract_partitions("quorum", _get_status, states)
    return _Solves(
        jacobians, states, statuses, ops.extract_partitions("cg", _get_solution, states) if with_solution else None
    )


def _init_block_solve(ops: Ops, right_hand_side: np.ndarray) -> CgState:
    return init_cg(ops, [right_hand_side], list)


def _run_cg_steps(
    ops: Ops,
    criteria: StoppingCriteria,
    state: CgState,
    jacobian: JacobianBlock,
    l2_penalty: float,
    damping: Damping,
    step_count: int,
    quorum_count: int = 0,
) -> CgState:
    for _ in range(0 if quorum_count else step_count):
        if state.status.is_done:
            break
        product = jacobian.multiply_vector(state.search_direction[0], l2_penalty + damping.shift)
        state = update_cg(ops, state, [product], criteria, list)
    return state


def _get_status(state: CgState) -> CgStatus:
    return state.status


def _get_solution(state: CgState) -> np.ndarray:
    return state.solution[0]


def _find_quorum(solver: Diagonal, statuses: list[CgStatus]) -> int:
    """Return the number of the first check at which enough partitions had converged, or 0 if there is none yet."""
    step_counts = sorted(status.step_count for status in statuses if status.is_done)
    required_count = max(math.ceil(solver.sync * len(statuses) - 1e-9), 1)
    if len(step_counts) < required_count:
        return 0
    return max(math.ceil(step_counts[required_count - 1] / solver.check_every), 1)
