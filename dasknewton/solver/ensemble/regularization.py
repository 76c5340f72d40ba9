"""Regularisation of a group of members: 1 / C from the validation rows, and a relevance for each input column."""

import numpy as np

from dasknewton.graphs.ops import Vector
from dasknewton.kernels import dense
from dasknewton.kernels.kronecker import Factor, KroneckerFactors

_ADAPTATION_RATE, _COSINE_GAIN = 0.4, 30
_MAX_RELEVANCE_RATIO = 300.0


def compute_penalty_change(inverses: Vector, validation_gradient: Vector, penalty_gradient: Vector) -> float:
    """Return the factor by which 1 / C moves against the hypergradient of the validation loss.

    At a minimum of f, dθ / d(1/C) = -G⁻¹ Dθ, where D holds the penalty scales and `penalty_gradient` is Dθ. So the
    validation loss falls with 1 / C if gᵥᵀ G⁻¹ Dθ > 0. That product is normalised to a cosine, and averaged over the
    members, whose folds are small.
    """
    solve = KroneckerFactors().apply
    solved_penalty = list(map(solve, inverses, penalty_gradient))
    solved_gradient = list(map(solve, inverses, validation_gradient))
    squares = _sum_dots(penalty_gradient, solved_penalty) * _sum_dots(validation_gradient, solved_gradient)
    cosines = np.nan_to_num(_sum_dots(validation_gradient, solved_penalty) / np.sqrt(squares), posinf=0, neginf=0)
    return float(np.exp(_ADAPTATION_RATE * np.tanh(_COSINE_GAIN * cosines.mean())))


def compute_penalty_scales(
    input_factor: Factor, input_inverse: Factor, weights: np.ndarray, group_indices: np.ndarray, input_relevance: float
) -> np.ndarray:
    """Return the penalty scale of the bias and of each input, by automatic relevance determination.

    MacKay's estimate of a prior variance is ‖W‖² / γ. The diagonal of (A + damping)⁻¹ A stands for γ, and `weights` is
    the first matrix, (members, 1 + inputs, neurons). An input's variance mixes its own with its group's, and its scale
    is the whole layer's variance divided by that.
    """
    gamma = np.concatenate(list(map(np.vecdot, input_inverse, input_factor)), dtype=np.float64)[1:].clip(1e-6)
    squares = np.vecdot(weights, weights).mean(axis=0, dtype=np.float64)[1:] + 1e-12
    group_variances = (np.bincount(group_indices, squares) / np.bincount(group_indices, gamma))[group_indices]
    variances = group_variances ** (1 - input_relevance) * (squares / gamma) ** input_relevance
    scales = (squares.sum() / gamma.sum() / variances).clip(1 / _MAX_RELEVANCE_RATIO, _MAX_RELEVANCE_RATIO)
    return np.concatenate([[1.0], scales])


def _sum_dots(left: Vector, right: Vector) -> np.ndarray:
    return np.sum(list(map(dense.compute_dot, left, right)), axis=0)
