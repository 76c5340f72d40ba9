import numpy as np
import pytest
from extensions import QuantileLoss
from numpy.testing import assert_allclose
from problems import create_ensemble, make_rings, make_table

from dasknewton import NewtonRegressor, load

X, y = make_rings(400)
X_test, y_test = make_rings(seed=1)


def test_only_ratios_of_weights_matter():
    w = np.where(y == 0, 4.0, 1.0)
    expected = create_ensemble().fit(X, y, sample_weight=w).predict_proba(X)
    assert_allclose(create_ensemble().fit(X, y, sample_weight=w / 2**20).predict_proba(X), expected, atol=1e-3)
    by_class = create_ensemble(class_weight={0: 4.0}).fit(X, y).predict_proba(X)
    assert by_class[:, 0].mean() == pytest.approx(expected[:, 0].mean(), abs=0.03)


def test_labels_of_rows_with_weight_zero_have_no_effect():
    features, w = np.r_[X, X_test[:200]], np.repeat([1, 0], [400, 200])
    first, second = (create_ensemble().fit(features, np.r_[y, (y[:200] + shift) % 3], w) for shift in (0, 1))
    assert_allclose(first.predict_proba(X), second.predict_proba(X), atol=1e-6)


def test_signed_and_balanced_weights_determine_class_prior():
    constant_X, labels = np.zeros((800, 1)), np.arange(800) % 2
    w = np.where(np.arange(800) % 4 == 1, -0.5, 1.0)  # the classes total 400 and 100
    assert create_ensemble().fit(constant_X, labels, w).predict_proba([[0]])[0, 1] == pytest.approx(0.2, abs=0.05)
    balanced = create_ensemble(class_weight="balanced").fit(constant_X, np.arange(800) < 80)
    assert balanced.predict_proba([[0]])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_validation_rows_select_weights_and_are_scored():
    fitted = create_ensemble().fit(X, y, X_val=X_test, y_val=y_test)
    misled = create_ensemble().fit(X, y, X_val=X_test, y_val=(y_test + 1) % 3)
    assert misled.best_iteration_ < fitted.best_iteration_
    assert misled.history_[-1]["validation_score"] < 0.4 < 0.6 < fitted.history_[-1]["validation_score"]


def test_validation_fraction_is_held_out():
    fitted = create_ensemble(validation_fraction=0.25).fit(X, y)
    assert "25%" in fitted.validation_rows_ and len(fitted.estimators_) > 1 and fitted.score(X_test, y_test) > 0.6


def test_squared_error_classifies():
    assert create_ensemble(loss="squared_error").fit(X, X[:, 0] > 0).score(X_test, X_test[:, 0] > 0) > 0.9


def test_several_targets_of_any_scale():
    def make_targets(features):
        return features[:, :2].astype(float) * [1e3, 1e-9] + [1e12, 0]

    assert create_ensemble(NewtonRegressor).fit(X, make_targets(X)).score(X_test, make_targets(X_test)) > 0.8


def test_huber_is_robust_to_outliers_and_poisson_fits_rate():
    contaminated_target = X[:, 0] + 1e4 * (np.arange(len(X)) % 50 == 0)
    robust = create_ensemble(NewtonRegressor, loss="huber").fit(X, contaminated_target)
    assert robust.score(X_test, X_test[:, 0]) > 0.8
    counts = np.random.default_rng(0).poisson(30 * np.exp(X[:, 0] / 2))
    poisson = create_ensemble(NewtonRegressor, loss="poisson").fit(X, counts)
    assert poisson.score(X_test, 30 * np.exp(X_test[:, 0] / 2)) > 0.8


def test_custom_loss_fits_its_quantile():
    target = X[:, 2] + 0.2 * np.random.default_rng(5).standard_normal(len(X))
    fitted = create_ensemble(NewtonRegressor, loss=QuantileLoss(0.85), max_iter=48).fit(X, target)
    assert (target < fitted.predict(X)).mean() == pytest.approx(0.85, abs=0.1)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_warm_start_continues_every_member(is_loaded, tmp_path):
    table, target = make_table()
    fitted = create_ensemble(NewtonRegressor, warm_start=True).fit(table, target)
    initial_loss, networks = fitted.history_[0]["loss"], fitted.model_.describe_networks()
    if is_loaded:
        fitted.save(tmp_path / "model.zarr")
        fitted = load(tmp_path / "model.zarr")
    fitted.fit(*make_table(seed=1))
    assert fitted.history_[0]["loss"] < 0.7 * initial_loss and fitted.model_.describe_networks() == networks
    assert fitted.score(*make_table(seed=2)) > 0.6


def test_warm_start_warns_of_new_categories_and_rejects_other_members():
    table, target = make_table()
    fitted = create_ensemble(NewtonRegressor, warm_start=True, n_estimators=2, max_iter=2).fit(table, target)
    with pytest.warns(UserWarning, match="new categories.*colour"):
        fitted.fit(table.replace({"red": "pink"}), target)
    with pytest.raises(ValueError, match="n_estimators=3"):
        fitted.set_params(n_estimators=3).fit(table, target)
    with pytest.raises(ValueError, match=r"hidden_layer_sizes=\(5,\)"):
        fitted.set_params(n_estimators=2, hidden_layer_sizes=(5,)).fit(table, target)
