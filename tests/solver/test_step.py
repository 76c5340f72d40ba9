"""The default step against a dense float64 implementation of the rules in docs/method.md."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import create_oracle_problem, get_history_column, get_theta, parametrize_splits

from dasknewton.solver import TrustRegion

RULE = TrustRegion(radius=0.4, momentum=0.6, damping=0.1)
STEP_COUNT, ROUND_LENGTH, EMA_DECAY = 24, 3, 0.3  # The last two follow from the first.


class UnsignedSquaredError:
    """Its root ignores the random signs, so that Γ is deterministic for several outputs."""

    def value(self, z, y):
        return np.square(z - y).sum(axis=1)

    def gradient(self, z, y):
        return 2 * (z - y)

    def curvature(self, z, y, v):
        return 2 * v

    def root(self, z, y, v):
        return np.sqrt(2) * np.abs(v)


def compute_factors(oracle, theta, partition):
    """Return A and Γ of a partition on all rows. B must be diagonal."""
    w, J = abs(oracle.w) / abs(oracle.w).sum(), oracle.compute_jacobian(theta)
    z = np.c_[oracle.compute_layers(theta)[partition.matrix_index], np.ones(len(w))][:, partition.input_indices]
    delta = np.einsum("rkl,rko->ro", np.sqrt(oracle.compute_loss_curvature(theta)), J[:, :, partition.bias_indices])
    return (z.T * w) @ z, (delta.T * w) @ delta


def damp_factors(factors, ridge):
    means = [factor.trace() / len(factor) for factor in factors]
    shift = np.sqrt(ridge / np.prod(means))
    return [
        factor + mean * (shift + RULE.damping * np.sqrt(len(factor) / 256)) * np.eye(len(factor))
        for factor, mean in zip(factors, means)
    ]


def run_reference_steps(oracle, theta, partitions, loss_unit, dispersion):
    """Return θ after the first round, and each step's loss and α. Every batch and sample is all rows."""
    w, velocity, losses, step_sizes = abs(oracle.w) / abs(oracle.w).sum(), 0, [], []
    smoothed_loss, ridge = oracle.compute_loss(theta), 0.35 * dispersion / len(w)
    initial_factors = [compute_factors(oracle, theta, partition) for partition in partitions]
    damped_factors = [damp_factors(factors, ridge) for factors in initial_factors]
    for index in range(ROUND_LENGTH):
        velocity, d = oracle.compute_gradient(theta) + RULE.momentum * velocity, np.empty_like(theta)
        for (_, _, indices, _), factors in zip(partitions, damped_factors):
            d[indices.ravel()] = np.linalg.solve(np.kron(*factors), velocity[indices.ravel()])
        if index == 1:  # The second step's factors take effect in the third.
            new_factors = [compute_factors(oracle, theta, partition) for partition in partitions]
            damped_factors = [
                damp_factors([EMA_DECAY * old + (1 - EMA_DECAY) * new for old, new in zip(*pairs)], ridge)
                for pairs in zip(initial_factors, new_factors)
            ]
        losses.append(oracle.compute_loss(theta))
        smoothed_loss = (smoothed_loss + losses[-1]) / 2
        noise = min(smoothed_loss / loss_unit, 1)
        mean_square = w @ np.square(oracle.compute_jacobian(theta) @ d).mean(axis=1)
        norm = np.sqrt(d @ oracle.compute_gauss_newton(theta) @ d + noise * (1 - noise) ** 4 * mean_square)
        radius = RULE.radius * np.sqrt(noise * loss_unit) * min((index + 1) / (0.05 * STEP_COUNT + 1), 1)
        step_sizes.append(radius * (1 - index / STEP_COUNT) ** (0.6 + 0.4 * noise) / norm)
        theta, ridge = theta - step_sizes[-1] * d, 0.3 / oracle.C + 0.35 * noise**3 * dispersion / len(w)
    return theta, losses, step_sizes


@parametrize_splits((2, 2, (1, 2), 1))
@pytest.mark.parametrize("kind", ["binary", "squared_error"])
def test_first_three_steps_match_dense_reference(kind, split):
    parameters = {"split": split, "step": RULE, "max_iter": STEP_COUNT, "callbacks": [lambda event: True]}
    estimator, oracle, theta, fit_arguments = create_oracle_problem(kind, is_weighted=True, **parameters)
    squared_weights = np.square(oracle.w / abs(oracle.w).mean())
    if kind == "binary":  # The unit is the loss of the best constant model, or if that is unknown the first loss.
        priors = np.bincount(fit_arguments["y"], oracle.w) / oracle.w.sum()
        loss_unit = -priors @ np.log(priors)
        dispersion = np.mean(squared_weights * np.square(fit_arguments["y"] - priors[1])) / priors.prod()
    else:
        estimator, loss_unit = estimator.set_params(loss=UnsignedSquaredError()), oracle.compute_loss(theta)
        dispersion = squared_weights.mean()
    partitions = oracle.list_partitions(estimator.fit(**fit_arguments).model_.members[0].grid.groups)
    expected_theta, losses, step_sizes = run_reference_steps(oracle, theta, partitions, loss_unit, dispersion)
    assert_allclose(get_history_column(estimator, "loss"), losses, rtol=1e-10)
    assert_allclose(get_history_column(estimator, "alpha"), step_sizes, rtol=1e-10)
    assert_allclose(get_theta(estimator), expected_theta, atol=1e-10)
