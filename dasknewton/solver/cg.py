"""The conjugate gradient recurrence, on the whole of G^S as dask arrays or on one partition's block inside a task."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.kernels import dense

VECTOR_COUNT = 6  # vectors that a solve keeps in memory

type Precondition = Callable[[Vector], Vector]


@dataclass(frozen=True, kw_only=True)
class StoppingCriteria:
    """CG stops at ‖r‖ ≤ tolerance ‖g‖, after at least `min_steps` and at most `max_steps`; at once if r is zero."""

    tolerance: float = 1e-3
    min_steps: int = 3
    max_steps: int = 250

    def __post_init__(self) -> None:
        for name, minimum in (("tolerance", 0), ("min_steps", 0), ("max_steps", 1)):
            if not getattr(self, name) >= minimum:
                raise ValueError(f"{name} must be >= {minimum}, got {getattr(self, name)!r}")


@dataclass(frozen=True)
class CgStatus:
    step_count: int
    is_done: bool
    initial_square: float  # gᵀg
    preconditioned_square: float  # rᵀ M⁻¹ r
    beta: float = 0.0


class CgState(NamedTuple):
    solution: Vector  # x
    residual: Vector  # r
    search_direction: Vector  # p
    status: Array  # a `CgStatus`


def init_cg(ops: Ops, right_hand_side: Vector, precondition: Precondition) -> CgState:
    z = precondition(right_hand_side)
    squares = ops.sum_partitions("cg", _compute_squares, right_hand_side, z)
    solution = ops.map_partitions("cg", np.zeros_like, right_hand_side)
    return CgState(solution, right_hand_side, z, ops.apply_scalar("cg", _init_status, squares))


def update_cg(
    ops: Ops, state: CgState, product: Vector, criteria: StoppingCriteria, precondition: Precondition
) -> CgState:
    """Take one step, given the matrix's `product` with the search direction. A finished solve stays unchanged."""
    p = state.search_direction
    alpha = ops.apply_scalar(
        "cg", _compute_alpha, state.status, ops.sum_partitions("cg", dense.compute_dot, p, product)
    )
    solution = ops.map_partitions("cg", dense.add_scaled, state.solution, p, scalars=[alpha])
    residual = ops.map_partitions("cg", _subtract_scaled, state.residual, product, scalars=[alpha])
    z = precondition(residual)
    squares = ops.sum_partitions("cg", _compute_squares, residual, z)
    status = ops.apply_scalar("cg", partial(_update_status, criteria), state.status, alpha, squares)
    return CgState(
        solution, residual, ops.map_partitions("cg", _update_search_direction, z, p, scalars=[status]), status
    )


def _compute_squares(r: np.ndarray, z: np.ndarray) -> np.ndarray:
    square = dense.compute_dot(r, r)
    return np.array([square, square if z is r else dense.compute_dot(r, z)])


def _init_status(squares: np.ndarray) -> CgStatus:
    return CgStatus(0, not squares[1] > 0, *squares.tolist())


def _compute_alpha(status: CgStatus, curvature: float) -> float:
    return status.preconditioned_square / curvature if not status.is_done and 0 < curvature < math.inf else 0.0


def _subtract_scaled(r: np.ndarray, product: np.ndarray, alpha: float) -> np.ndarray:
    return dense.add_scaled(r, product, -alpha)


def _update_status(criteria: StoppingCriteria, status: CgStatus, alpha: float, squares: np.ndarray) -> CgStatus:
    if not alpha:
        return replace(status, is_done=True, beta=0.0)
    step_count, (square, preconditioned_square) = status.step_count + 1, squares.tolist()
    has_converged = step_count >= criteria.min_steps and square <= criteria.tolerance**2 * status.initial_square
    is_done = has_converged or step_count >= criteria.max_steps or not (square > 0 and preconditioned_square > 0)
    beta = preconditioned_square / status.preconditioned_square
    return CgStatus(step_count, is_done, status.initial_square, preconditioned_square, beta)


def _update_search_direction(z: np.ndarray, p: np.ndarray, status: CgStatus) -> np.ndarray:
    return dense.add_scaled(z, p, status.beta)
