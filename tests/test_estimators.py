import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import problems
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import get_theta, make_rings, make_waves
from scipy import sparse
from sklearn.base import clone
from sklearn.callback import ProgressBar
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_estimators_pickle,
    check_fit_idempotent,
    check_methods_subset_invariance,
    parametrize_with_checks,
)

from dasknewton import NewtonClassifier, NewtonRegressor

X, y = make_rings(600)
X_test, y_test = make_rings(seed=1)

_FAILURE_REASON = "batches, scaling and C depend on the row count, so a weight of 2 differs from a repeated row"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": _FAILURE_REASON,
    "check_sample_weight_equivalence_on_sparse_data": _FAILURE_REASON,
}


def create_classifier(**parameters):
    return problems.create_classifier((24,), **{"max_iter": 60, **parameters})


def create_regressor(**parameters):
    return problems.create_regressor((32, 32), **{"max_iter": 120, **parameters})


@parametrize_with_checks(
    [NewtonClassifier((8,), max_iter=30), NewtonRegressor((8,), max_iter=30)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("check", [check_estimators_pickle, check_fit_idempotent, check_methods_subset_invariance])
def test_scikit_learn_checks_on_default_ensemble(check):
    check("NewtonClassifier", problems.create_ensemble(max_iter=4))


def test_pipeline_search_clone_and_pickle():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), create_classifier()), {"newtonclassifier__C": [1e-2, 1e3]}, cv=2
    )
    best = search.fit(X, y).best_estimator_
    assert search.best_params_ == {"newtonclassifier__C": 1e3} and best.score(X_test, y_test) > 0.9
    for copy in pickle.loads(pickle.dumps(best)), clone(best).fit(X, y):
        assert_array_equal(copy.predict_proba(X), best.predict_proba(X))


def test_coefs_and_intercepts_reproduce_predictions():
    fitted = create_classifier(scale=False, activation="tanh", split=(2, 5, 1)).fit(X, y)
    (W1, W2), (b1, b2) = fitted.coefs_, fitted.intercepts_
    assert isinstance(W1, da.Array) and W1.chunks == ((2, 2), (5, 5, 5, 5, 4))
    odds = da.exp(da.tanh(X @ W1.compute() + b1) @ W2 + b2).compute()
    assert_allclose(fitted.predict_proba(X), odds / odds.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("loss", ["log_loss", "squared_error"])
@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], [-1, 1], [3, 70]])
def test_predictions_preserve_label_type(labels, loss):
    train_labels, test_labels = np.array(labels)[(y > 0) * 1], np.array(labels)[(y_test > 0) * 1]
    fitted = create_classifier(loss=loss, validation_fraction=0.1).fit(X, train_labels)
    assert fitted.predict(X_test).dtype == train_labels.dtype and fitted.score(X_test, test_labels) > 0.9
    assert fitted.predict_proba(X).shape == (600, 2) and np.allclose(fitted.predict_proba(X).sum(1), 1)
    assert fitted.history_[-1]["validation_score"] > 0.95


def test_class_with_one_row_is_kept():
    fitted = create_classifier(validation_fraction=0.3).fit(X, np.r_[9, y[1:]])
    assert fitted.classes_.tolist() == [0, 1, 2, 9] and fitted.score(X_test, y_test) > 0.85


def test_only_ratios_of_weights_matter():
    w = np.random.default_rng(0).uniform(0.1, 3, len(y))
    expected = create_classifier().fit(X, y, sample_weight=w).predict_proba(X)
    assert_allclose(create_classifier().fit(X, y, sample_weight=1e-6 * w).predict_proba(X), expected, atol=1e-4)
    by_class = create_classifier(class_weight={0: 5.0}).fit(X, y).predict_proba(X)
    assert_allclose(
        create_classifier().fit(X, y, sample_weight=np.where(y == 0, 5, 1)).predict_proba(X), by_class, atol=1e-4
    )


def test_signed_weights_determine_class_prior():
    constant_X, labels = np.zeros((400, 1)), np.arange(400) % 2
    w = np.where(np.arange(400) % 4 == 1, -0.5, 1.0)  # the classes total 200 and 50
    assert create_classifier().fit(constant_X, labels, w).predict_proba([[0]])[0, 1] == pytest.approx(0.2, abs=0.02)
    balanced = create_classifier(class_weight="balanced").fit(constant_X, np.arange(400) < 40)
    assert balanced.predict_proba([[0]])[0, 1] == pytest.approx(0.5, abs=0.03)


def test_rows_of_weight_zero_are_ignored():
    fitted = create_classifier().fit(np.r_[X, X], np.r_[y, (y + 1) % 3], np.repeat([1, 0], 600))
    assert fitted.score(X_test, y_test) > 0.9


def test_regression_on_several_targets_of_any_scale():
    (features, target), (test_features, test_target) = make_waves(), make_waves(seed=1)

    def make_targets(values):
        return np.c_[1e12 + 1e3 * values, -1e-9 * values]

    assert create_regressor().fit(features, make_targets(target)).score(test_features, make_targets(test_target)) > 0.97


def test_huber_is_robust_to_outliers_and_poisson_fits_rate():
    (features, target), (test_features, test_target) = make_waves(), make_waves(seed=1)
    contaminated_target = target + 1e4 * (np.arange(len(target)) % 50 == 0)
    assert create_regressor(loss="huber").fit(features, contaminated_target).score(test_features, test_target) > 0.9
    counts = np.random.default_rng(0).poisson(30 * np.exp(features[:, 0]))
    assert (
        create_regressor(loss="poisson").fit(features, counts).score(test_features, 30 * np.exp(test_features[:, 0]))
        > 0.98
    )
    with pytest.raises(ValueError, match="at least 0"):
        create_regressor(loss="poisson").fit(features, target)


def test_warm_start_continues_from_fitted_weights():
    fitted = create_classifier(warm_start=True).fit(X, y)
    initial_loss, encoder = fitted.history_[0]["loss"], fitted.model_.encoder
    assert fitted.fit(X[y < 2], y[y < 2]).history_[0]["loss"] < initial_loss / 3
    assert fitted.model_.encoder.to_json() == encoder.to_json() and len(fitted.classes_) == 3
    with pytest.raises(ValueError, match="this network needs"):
        fitted.set_params(hidden_layer_sizes=(5,)).fit(X, y)


def test_single_network_does_not_recover_labels_from_target_means():
    rng = np.random.default_rng(0)
    table, labels = pd.DataFrame({"code": [f"code {i}" for i in rng.integers(100, size=1000)]}), rng.random(1000) < 0.5
    assert create_classifier(feature_encoding="auto").fit(table, labels).history_[-1]["loss"] > 0.95 * np.log(2)


def test_seed_determines_model():
    unseeded = create_classifier(random_state=None).fit(X, y)
    assert_array_equal(get_theta(create_classifier(random_state=unseeded.seed_).fit(X, y)), get_theta(unseeded))
    assert (get_theta(create_classifier(random_state=None).fit(X, y)) != get_theta(unseeded)).any()


def test_dask_input_is_predicted_lazily_with_its_index():
    frame = pd.DataFrame(X, index=np.arange(600) * 2, columns=list("abcd"))
    fitted = create_classifier().fit(frame, pd.Series(np.array(["x", "y", "z"])[y], name="kind"))
    lazy = dd.from_pandas(frame[list("dcba")].assign(extra=1), npartitions=3)
    labels, probabilities = fitted.predict(lazy), fitted.predict_proba(lazy)
    assert labels.npartitions == 3 and labels.compute().index.equals(frame.index)
    assert_array_equal(labels.compute(), fitted.predict(frame))
    assert list(probabilities.columns) == ["x", "y", "z"]
    array = da.from_array(X, chunks=((200, 0, 400), 2))
    unknown_chunks = array[array[:, 0] > 0]
    assert_allclose(fitted.predict_proba(unknown_chunks).compute(), fitted.predict_proba(X[X[:, 0] > 0]), atol=1e-6)


def test_many_rows_are_predicted_in_order():
    fitted, tiled_X = create_classifier().fit(X, y), np.tile(X, (200, 1))
    assert_allclose(fitted.predict_proba(tiled_X), np.tile(fitted.predict_proba(X), (200, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.where(X > 3, np.inf, X), y, "infinity"),
        (X, np.where(y == 2, np.nan, y), "NaN|missing"),
        (X, y[1:], "599"),
        (X, 0 * y, "one class"),
    ],
)
def test_error_describes_invalid_data(features, labels, message):
    with pytest.raises(ValueError, match=message):
        create_classifier().fit(features, labels)


@pytest.mark.parametrize(
    "parameters",
    [
        {"hidden_layer_sizes": (0,)},
        {"split": (9, 1, 1)},
        {"method": "adam"},
        {"step": 0.1},
        {"activation": "gelu"},
        {"loss": "huber"},
        {"C": 0},
        {"max_iter": 2.5},
        {"max_epochs": -1},
        {"dtype": "int8"},
        {"init": "zeros"},
        {"class_weight": {7: 1}},
        {"validation_fraction": 1},
        {"callbacks": [3]},
    ],
)
def test_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        create_classifier().set_params(**parameters).fit(X, y)


def test_class_weight_ignores_absent_class():
    class_weight = {0: 1, 1: 3, 2: 1}
    expected = create_classifier(class_weight=class_weight).fit(X, y).predict_proba(X)
    assert_array_equal(create_classifier(class_weight=class_weight | {7: 10}).fit(X, y).predict_proba(X), expected)


def test_bagging_accepts_bootstrap_sample_without_rare_class():
    labels = np.r_[2, X[1:, 0] > 0]
    ensemble = BaggingClassifier(create_classifier(max_iter=16), n_estimators=4, max_samples=0.3, random_state=0)
    assert ensemble.fit(X, labels).score(X, labels) > 0.9
    assert any(0 not in indices for indices in ensemble.estimators_samples_)


@pytest.mark.filterwarnings("error")
def test_pipeline_propagates_scikit_learn_callbacks(capsys):
    pipeline = make_pipeline(StandardScaler(), create_classifier(max_iter=16))
    pipeline.set_callbacks(ProgressBar()).fit(X, y)
    assert "NewtonClassifier" in capsys.readouterr().out


def test_array_query_planning_is_rejected_by_name():
    with dask.config.set({"array.query-planning": True}), pytest.raises(ValueError, match=r"array\.query-planning"):
        create_classifier().fit(X, y)


def test_wide_sparse_features_train_with_diagonal_input_factor():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=600)
    columns = np.c_[10 * labels + rng.integers(10, size=600), rng.integers(20, 50_000, size=(600, 4))]
    wide = sparse.csr_array((np.ones(3000), columns.ravel(), np.arange(0, 3001, 5)), shape=(600, 50_000))
    assert create_classifier(max_iter=20).fit(wide[:400], labels[:400]).score(wide[400:], labels[400:]) > 0.95
