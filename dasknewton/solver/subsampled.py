"""`method="subsampled"`: conjugate gradients on the whole of G^S. Every product involves all partitions."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasknewton.graphs import passes
from dasknewton.graphs.ops import Array, Ops, Tiled, Vector
from dasknewton.kernels import dense
from dasknewton.kernels.kronecker import KroneckerFactors, Preconditioner
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver.cg import VECTOR_COUNT, CgState, StoppingCriteria, init_cg, update_cg
from dasknewton.solver.kronecker import Kronecker, apply_preconditioner, check_preconditioner
from dasknewton.solver.state import Damping, PartitionSizes, Schedule, SolverCost, TrainingState

_REMOTE_STEPS_PER_GRAPH = 4  # Steps after convergence change nothing, so this changes no result.


@dataclass(frozen=True, kw_only=True)
class Subsampled(StoppingCriteria):
    """`preconditioner` is None, "kronecker", or an object that implements `Preconditioner`."""

    preconditioner: Preconditioner | str | None = None

    is_iterative, spreads_partitions = True, False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.preconditioner, str):
            if self.preconditioner != "kronecker":
                raise ValueError(f"preconditioner must be None, 'kronecker' or an object, got {self.preconditioner!r}")
        elif self.preconditioner is not None:
            check_preconditioner(self.preconditioner)

    def get_preconditioner(self) -> Preconditioner | None:
        return KroneckerFactors() if isinstance(self.preconditioner, str) else self.preconditioner

    def solve_direction(
        self, ops: Executor, state: TrainingState[Any], right_hand_side: Vector, forward_cache: Tiled, damping: Array
    ) -> tuple[Vector, int]:
        cg_state = _start_solve(ops, state, right_hand_side, solver=self)
        while True:
            for _ in range(_REMOTE_STEPS_PER_GRAPH if ops.runtime.is_remote else 1):
                cg_state = _run_cg_step(ops, state, cg_state, forward_cache, damping, solver=self)
            (status,) = ops.gather_values(cg_state.status)
            if status.is_done:
                return cg_state.solution, status.step_count

    def estimate_cost(self, sizes: PartitionSizes, schedule: Schedule) -> SolverCost:
        cost = Kronecker().estimate_cost(sizes, schedule) if self.preconditioner is not None else SolverCost()
        block_size, sample_size = sizes.input_count * sizes.output_count, schedule.sample.row_count
        reader_count = min(sizes.replica_count, schedule.sample.tile_count)
        vector_traffic = (4 if sizes.is_fused else 2) * block_size * (reader_count - 1)
        return cost._replace(
            memory=cost.memory + VECTOR_COUNT * block_size,
            cg_flops=8 * sizes.product_flops * sample_size,
            cg_traffic=2 * sizes.neuron_count * sample_size * sizes.remote_probability + vector_traffic,
        )


@compile_function
def _start_solve(ops: Ops, state: TrainingState[Any], right_hand_side: Vector, *, solver: Subsampled) -> CgState:
    precondition = partial(apply_preconditioner, ops, solver.get_preconditioner(), state.curvature)
    with ops.fuse_tasks("cg", "network"):
        return init_cg(ops, right_hand_side, precondition)


@compile_function
def _run_cg_step(
    ops: Ops, state: TrainingState[Any], cg_state: CgState, forward_cache: Tiled, damping: Array, *, solver: Subsampled
) -> CgState:
    p = cg_state.search_direction
    precondition = partial(apply_preconditioner, ops, solver.get_preconditioner(), state.curvature)
    product = ops.sum_tiles("gauss-newton", passes.multiply_gauss_newton, forward_cache, state.weights, p)
    with ops.fuse_tasks("cg", "network"):
        product = ops.map_partitions("cg", _add_diagonal_term, product, p, scalars=[state.l2_penalty, damping])
        return update_cg(ops, cg_state, product, solver, precondition)


def _add_diagonal_term(product: np.ndarray, p: np.ndarray, l2_penalty: float, damping: Damping) -> np.ndarray:
    return dense.add_scaled(product, p, l2_penalty + damping.shift)
