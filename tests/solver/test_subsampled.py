import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_classifier, create_oracle_problem, get_theta, make_rings, parametrize_splits

from dasknewton.solver import KroneckerFactors, LineSearch, Subsampled


@parametrize_splits((2, 2, 1, 3))
def test_direction_solves_whole_system(split):
    parameters = {"method": Subsampled(tolerance=1e-12), "step": LineSearch(sample=1.0), "max_iter": 1}
    estimator, oracle, theta, fit_arguments = create_oracle_problem(split=split, is_weighted=True, **parameters)
    direction = (get_theta(estimator.fit(**fit_arguments)) - theta) / estimator.history_[0]["alpha"]
    matrix = oracle.compute_gauss_newton(theta) + np.eye(len(theta))
    assert_allclose(direction, -np.linalg.solve(matrix, oracle.compute_gradient(theta)))


def test_preconditioner_speeds_up_cg_and_preserves_solution():
    parameters = {"C": 1e6, "step": LineSearch(sample=1.0, damping=1e-6), "max_iter": 1}
    estimator, _, _, fit_arguments = create_oracle_problem("one_hot", "tanh", (), row_count=600, **parameters)
    fit_arguments["X"] = fit_arguments["X"] * [1, 6, 0.5] + 1

    def fit_weights(**fields):
        return get_theta(estimator.set_params(method=Subsampled(**fields)).fit(**fit_arguments))

    expected = fit_weights(tolerance=1e-7, min_steps=0)
    assert_allclose(fit_weights(tolerance=1e-7, min_steps=0, preconditioner="kronecker"), expected, atol=1e-5)
    preconditioned_error = np.linalg.norm(fit_weights(max_steps=1, preconditioner="kronecker") - expected)
    assert preconditioned_error < np.linalg.norm(fit_weights(max_steps=1) - expected) / 2


def test_preconditioner_name_and_instance_give_same_model():
    by_name, by_instance = (
        create_classifier((8,), method=Subsampled(preconditioner=preconditioner), max_iter=16).fit(*make_rings(300))
        for preconditioner in ("kronecker", KroneckerFactors())
    )
    assert_array_equal(get_theta(by_name), get_theta(by_instance))
