from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import create_oracle_problem, fit_paper_preset, get_history_column, get_theta, parametrize_splits

from dasknewton.solver import Diagonal, LineSearch, Subsampled, line_search
from dasknewton.solver.line_search import solve_combination, update_damping


def run_two_iterations(**parameters):
    """Return the oracle, θ after zero, one and two iterations, and the history."""
    estimator, oracle, theta, fit_arguments = create_oracle_problem(**parameters)
    thetas = [get_theta(estimator.set_params(max_iter=max_iter).fit(**fit_arguments)) for max_iter in (1, 2)]
    return oracle, (theta, *thetas), estimator.history_


@parametrize_splits((2, 2, 1, 3))
def test_second_step_solves_equation_61(split):
    parameters = {"split": split, "method": Subsampled(tolerance=1e-12), "step": LineSearch(sample=1.0)}
    oracle, (theta_0, theta_1, theta_2), (first_record, record) = run_two_iterations(**parameters)
    G, g = oracle.compute_gauss_newton(theta_1), oracle.compute_gradient(theta_1)
    direction = -np.linalg.solve(G + record["damping"] * np.eye(len(g)), g)
    P = np.stack([direction, (theta_1 - theta_0) / first_record["alpha"]], axis=1)
    beta = np.linalg.solve(P.T @ G @ P, -P.T @ g)
    step, change = record["alpha"] * P @ beta, oracle.compute_objective(theta_2) - oracle.compute_objective(theta_1)
    assert_allclose(record["beta"], beta)
    assert_allclose(theta_2, theta_1 + step)
    assert_allclose(record["objective"], oracle.compute_objective(theta_2))
    assert_allclose(record["rho"], change / (g @ step + step @ G @ step / 2))
    assert record["damping"] == update_damping(1.0, first_record["rho"])


@parametrize_splits((2, 2, 1, 3))
def test_kronecker_step_minimizes_model_along_itself_previous_step_and_weights(split):
    parameters = {"split": split, "method": "kronecker", "step": LineSearch(sample=1.0, damping=0.1)}
    oracle, (theta_0, theta_1, theta_2), (_, record) = run_two_iterations(**parameters)
    step = (theta_2 - theta_1) / record["alpha"]
    gradient = oracle.compute_gradient(theta_1) + oracle.compute_gauss_newton(theta_1) @ step + record["damping"] * step
    assert_allclose([gradient @ direction for direction in (step, theta_1 - theta_0, theta_1)], 0, atol=1e-10)
    assert record["shrink"]
    assert np.linalg.norm(gradient) > 1e-3


@pytest.mark.parametrize("matrix", [[[2, 0], [0, 0]], [[2, 4], [4, 8]], [[2, 4], [4, 8 + 1e-9]], [[0, 0], [0, 0]]])
def test_singular_system_uses_direction_only(matrix):
    assert solve_combination(np.array(matrix, float), np.array([-1.0, -2.0])).tolist() == [1, 0]


def test_damping_update_depends_on_rho():
    assert [update_damping(3.0, rho) for rho in (0.9, 0.5, 0.1, np.nan)] == [2, 3, 4.5, 4.5]


def test_damping_has_lower_bound():
    assert min(get_history_column(fit_paper_preset(step=LineSearch(least_damping=0.5)), "damping")) == 0.5


@pytest.mark.parametrize("method", ["diagonal", "subsampled", "kronecker", Diagonal(sync=0.25)])
@pytest.mark.parametrize("rule", [LineSearch(), LineSearch(combine=False), LineSearch(levenberg_marquardt=False)])
def test_objective_never_increases(method, rule):
    fitted = fit_paper_preset(method=method, step=rule)
    objectives = get_history_column(fitted, "objective")
    assert (np.diff(objectives) <= 0).all()
    assert objectives[-1] < objectives[0]
    assert any(beta[1] for beta in get_history_column(fitted, "beta")) == rule.combine
    assert any(get_history_column(fitted, "damping")) == rule.levenberg_marquardt


def test_iteration_with_full_step_evaluates_objective_once(monkeypatch):
    monkeypatch.setattr(line_search, "evaluate_objective", spy := Mock(wraps=line_search.evaluate_objective))
    assert get_history_column(fit_paper_preset(method="kronecker", max_iter=6), "alpha") == [1] * 6
    with_gradient_flags = [call.args[4] for call in spy.call_args_list]
    assert with_gradient_flags == [True] * 6 + [False]
