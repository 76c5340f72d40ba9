import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_oracle_problem, fit_paper_preset, get_history_column, get_theta, parametrize_splits

from dasknewton import linearize
from dasknewton.runtime.compilation import list_blocks
from dasknewton.solver import Diagonal, LineSearch, diagonal


@parametrize_splits((2, 2, 1, 3))
@pytest.mark.parametrize("kind", ["log_loss", "one_hot", "huber"])
def test_direction_solves_each_diagonal_block(split, kind):
    parameters = {"method": Diagonal(tolerance=1e-12), "step": LineSearch(sample=1.0), "max_iter": 1}
    estimator, oracle, theta, fit_arguments = create_oracle_problem(kind, split=split, is_weighted=True, **parameters)
    direction = (get_theta(estimator.fit(**fit_arguments)) - theta) / estimator.history_[0]["alpha"]
    G, g = oracle.compute_gauss_newton(theta) + np.eye(len(theta)), oracle.compute_gradient(theta)
    for partition in oracle.list_partitions(estimator.model_.members[0].grid.groups):
        indices = partition.theta_indices.ravel()
        assert_allclose(direction[indices], -np.linalg.solve(G[np.ix_(indices, indices)], g[indices]), atol=1e-10)


@parametrize_splits((2, 2, 1, 3))
def test_stored_jacobian_equals_dense_jacobian(split):
    estimator, oracle, theta, fit_arguments = create_oracle_problem("one_hot", split=split)
    linearization = linearize(estimator, **fit_arguments)
    executor, weights = linearization._executor, linearization._weights
    jacobians = executor.run_function(diagonal.compute_jacobian_blocks, weights, linearization._forward_cache)
    blocks, grid = executor.gather_values(*list_blocks(jacobians)), executor.grid
    J = oracle.compute_jacobian(theta) * np.sqrt(2 / 30)  # M includes √B and the coefficient of the mean.
    for (_, i, _), (z, m), partition in zip(grid.partitions, blocks, oracle.list_partitions(grid.groups), strict=True):
        z = np.roll(z, -1, axis=0) if i == 0 else z
        assert_allclose(np.einsum("tr,rko->rkto", z, m), J[:, :, partition.theta_indices], atol=1e-12)


def test_skipped_quorum_checks_do_not_change_result(monkeypatch):
    def fit_with_fraction(unchecked_fraction):
        monkeypatch.setattr(diagonal, "_UNCHECKED_FRACTION", unchecked_fraction)
        method = Diagonal(sync=0.5, check_every=2)
        fitted = fit_paper_preset(method=method, step=LineSearch(damping=1e-3), split=(1, 2, 2, 1))
        return get_theta(fitted).tolist(), get_history_column(fitted, "cg_steps")

    assert fit_with_fraction(0) == fit_with_fraction(0.75) == fit_with_fraction(5)


def test_smaller_quorum_stops_sooner_and_is_reproducible():
    first, second, full_quorum = (
        fit_paper_preset(method=Diagonal(sync=sync, check_every=1), step=LineSearch(damping=1e-4), split=(1, 2, 2, 1))
        for sync in (0.25, 0.25, 1.0)
    )
    assert first.history_[0]["cg_steps"] < full_quorum.history_[0]["cg_steps"]
    assert_array_equal(get_theta(first), get_theta(second))
