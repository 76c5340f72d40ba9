import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import ACTIVATIONS
from problems import PROBLEM_KINDS, create_classifier, create_oracle_problem, get_theta, make_rings, parametrize_splits
from scipy import sparse
from scipy.sparse.linalg import eigsh

from dasknewton import linearize


@st.composite
def oracle_cases(draw, kinds=PROBLEM_KINDS, activations=tuple(ACTIVATIONS)):
    kind, layer_sizes = draw(st.sampled_from(kinds)), tuple(draw(st.lists(st.integers(1, 5), max_size=3)))
    split = [draw(st.integers(1, min(width, 3))) for width in (3, *layer_sizes, 1 if kind == "binary" else 3)]
    return {
        "kind": kind,
        "activation": draw(st.sampled_from(activations)),
        "hidden_layer_sizes": layer_sizes,
        "split": draw(st.sampled_from([None, split])),
        "is_fused": draw(st.booleans()),
        "row_count": draw(st.sampled_from([12, 41, 300])),
        "is_weighted": draw(st.booleans()),
        "seed": draw(st.integers(0, 99)),
    }


def check_against_oracle(case, chunk_size):
    with dask.config.set({} if case.pop("is_fused") else {"dasknewton.fused-weights": 0}):
        compare_derivatives(case, chunk_size)


def compare_derivatives(case, chunk_size):
    estimator, oracle, theta, fit_arguments = create_oracle_problem(**case)
    if chunk_size:
        fit_arguments["X"] = da.from_array(fit_arguments["X"], chunks=(max(chunk_size, case["row_count"] // 5), 2))
    linearization, rng = linearize(estimator, **fit_arguments), np.random.default_rng(0)
    J = oracle.compute_jacobian(theta).reshape(-1, oracle.weight_count)
    v, u = rng.standard_normal(oracle.weight_count), rng.standard_normal(len(J))
    tolerances = {"rtol": 1e-8, "atol": 1e-8}
    assert_allclose(linearization.value, oracle.compute_objective(theta), **tolerances)
    assert_allclose(linearization.gradient, oracle.compute_gradient(theta), **tolerances)
    assert_allclose(linearization.jacobian @ v, J @ v, **tolerances)
    assert_allclose(linearization.jacobian.T @ u, J.T @ u, **tolerances)
    assert_allclose(linearization.gauss_newton @ v, oracle.compute_gauss_newton(theta) @ v, **tolerances)
    if case["activation"] != "relu" and case["kind"] != "huber":  # Finite differences need a smooth gradient.
        assert_allclose(linearization.hessian @ v, oracle.multiply_hessian(theta, v), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", PROBLEM_KINDS)
@settings(max_examples=3)
@given(data=st.data(), chunk_size=st.integers(0, 50))
def test_derivatives_match_oracle(kind, activation, data, chunk_size):
    check_against_oracle(data.draw(oracle_cases([kind], [activation])), chunk_size)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=oracle_cases(), chunk_size=st.integers(0, 50))
def test_derivatives_match_oracle_on_cluster(client, case, chunk_size):
    check_against_oracle(case, chunk_size)


@given(case=oracle_cases())
@settings(max_examples=15)
def test_derivatives_match_finite_differences(case):
    del case["is_fused"]
    estimator, oracle, theta, fit_arguments = create_oracle_problem(**case)
    v, h = np.random.default_rng(1).standard_normal(len(theta)), 1e-7
    linearization, upper, lower = (linearize(estimator, **fit_arguments, theta=theta + k * h * v) for k in (0, 1, -1))
    tolerances = {"rtol": 1e-6, "atol": 1e-6}
    assert_allclose(linearization.gradient @ v, (upper.value - lower.value) / (2 * h), **tolerances)
    assert_allclose(linearization.hessian @ v, (upper.gradient - lower.gradient) / (2 * h), **tolerances)
    tangent = (oracle.compute_outputs(theta + h * v) - oracle.compute_outputs(theta - h * v)) / (2 * h)
    assert_allclose(linearization.jacobian @ v, tangent.ravel(), **tolerances)


@parametrize_splits((2, (1, 3), 2, 3))
def test_gauss_newton_is_symmetric_and_positive_definite_and_eigsh_works(split):
    estimator, oracle, theta, fit_arguments = create_oracle_problem(split=split, is_weighted=True)
    linearization = linearize(estimator, **fit_arguments)
    G, H = (operator @ np.eye(oracle.weight_count) for operator in (linearization.gauss_newton, linearization.hessian))
    assert_allclose(G, G.T, atol=1e-12)
    assert np.linalg.eigvalsh(G)[0] >= 1 / oracle.C - 1e-12
    for operator, dense in (linearization.gauss_newton, G), (linearization.hessian, H):
        assert_allclose(eigsh(operator, k=2, which="LA", v0=theta)[0], np.linalg.eigvalsh(dense)[-2:], rtol=1e-7)


@pytest.mark.parametrize("rows", [[5, 1, 17, 1], slice(3, 20, 2), np.arange(30) % 3 == 0])
def test_rows_select_sample_but_not_gradient_rows(rows):
    estimator, oracle, theta, fit_arguments = create_oracle_problem(is_weighted=True)
    linearization = linearize(estimator, **fit_arguments, rows=rows)
    assert_allclose(linearization.gauss_newton @ theta, oracle.compute_gauss_newton(theta, rows) @ theta)
    assert_allclose(linearization.jacobian @ theta, (oracle.compute_jacobian(theta)[rows] @ theta).ravel())
    assert_allclose(linearization.gradient, oracle.compute_gradient(theta))


def test_sparse_features_equal_dense_features():
    estimator, oracle, theta, fit_arguments = create_oracle_problem(split=(2, 2, 1, 1))
    linearization = linearize(estimator, **fit_arguments | {"X": sparse.csr_array(fit_arguments["X"])})
    assert_allclose(linearization.gradient, oracle.compute_gradient(theta))
    assert_allclose(linearization.gauss_newton @ theta, oracle.compute_gauss_newton(theta) @ theta)


@parametrize_splits((2, 2, 1))
def test_gradient_streams_over_windows(split):
    estimator, oracle, theta, fit_arguments = create_oracle_problem(
        "binary", hidden_layer_sizes=(2,), row_count=300_000, split=split
    )
    with dask.config.set({"dasknewton.window-bytes": 1 << 20}):
        assert_allclose(linearize(estimator, **fit_arguments).gradient, oracle.compute_gradient(theta))


def test_fitted_model_is_linearized_at_its_weights_and_C():
    X, y = make_rings(300)
    fitted = create_classifier((8,), max_iter=20, dtype="float64").fit(X, y)
    linearization, theta = linearize(fitted, X, y), get_theta(fitted)
    assert_allclose(linearization.theta, theta)
    loss = -np.log(fitted.predict_proba(X)[np.arange(300), y]).mean()
    assert_allclose(linearization.value, loss + theta @ theta / (2 * fitted.C_))
    with pytest.raises(ValueError, match="has 67 weights"):
        linearize(fitted, X, y, theta=theta[1:])
