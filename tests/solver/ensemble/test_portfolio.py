import numpy as np
import pytest
from extensions import JacobiPreconditioner
from problems import create_ensemble, make_rings
from scipy import sparse

from dasknewton import NewtonRegressor
from dasknewton.solver import Kronecker

X, y = make_rings(300)
X_test, y_test = make_rings(seed=1)


@pytest.mark.parametrize("member_count", [1, 2, 3, 7])
def test_explicit_member_count_is_kept(member_count):
    fitted = create_ensemble(n_estimators=member_count).fit(X, y)
    assert len(fitted.estimators_) == member_count and fitted.estimator_weights_.sum() == pytest.approx(1)
    assert (fitted.oof_score_ is None) == (member_count == 1)
    assert fitted.score(X_test, y_test) > 0.6


@pytest.mark.parametrize(
    "parameters",
    [
        {"hidden_layer_sizes": (12,)},
        {"hidden_layer_sizes": ()},
        {"hidden_layer_sizes": (12,), "split": (2, 2, 1)},
        {"hidden_layer_sizes": (12,), "method": "diagonal", "max_iter": 4},
        {"hidden_layer_sizes": (12,), "method": Kronecker(JacobiPreconditioner())},
        {"step": "line_search", "max_iter": 4},
        {"init": "sparse"},
    ],
    ids="-".join,
)
def test_explicit_network_is_single_unless_member_count_is_given(parameters):
    labels, test_labels = X[:, 0] > 0, X_test[:, 0] > 0
    assert len(create_ensemble(**parameters | {"max_iter": 1}).fit(X, labels).estimators_) == 1
    fitted = create_ensemble(n_estimators=3, **parameters).fit(X, labels)
    assert len(fitted.estimators_) == 3 and fitted.score(X_test, test_labels) > 0.8 and fitted.oof_score_ > 0.8
    for member in fitted.estimators_:
        assert member.hidden_layer_sizes == parameters.get("hidden_layer_sizes", member.hidden_layer_sizes)


@pytest.mark.parametrize("member_count", [0, 2.5, "many"])
def test_error_names_invalid_member_count(member_count):
    with pytest.raises(ValueError, match=f"n_estimators.*{member_count}"):
        create_ensemble(n_estimators=member_count).fit(X, y)


def test_every_member_follows_explicit_parameters():
    fitted = create_ensemble(C=500.0, activation="tanh", scale=False, dtype="float64", max_iter=32).fit(X, y)
    assert (fitted.activation_, fitted.C_) == ("tanh", pytest.approx(500)) and fitted.score(X_test, y_test) > 0.6
    assert len(fitted.estimators_) > 1
    assert {(member.coefs_[0].shape[0], member.coefs_[0].dtype.name) for member in fitted.estimators_} == {
        (4, "float64")
    }


def test_wide_sparse_features_are_learned():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=600)
    columns = np.c_[10 * labels + rng.integers(10, size=600), rng.integers(20, 20_000, size=(600, 4))]
    wide = sparse.csr_array((np.ones(3000), columns.ravel(), np.arange(0, 3001, 5)), shape=(600, 20_000))
    assert create_ensemble().fit(wide[:400], labels[:400]).score(wide[400:], labels[400:]) > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("member_count", ["auto", 6])
class TestTinyTables:
    def test_class_with_one_row_is_kept(self, member_count):
        fitted = create_ensemble(n_estimators=member_count).fit(X[:32], np.r_[9, X[1:32, 0] > 0])
        assert fitted.classes_.tolist() == [0, 1, 9] and fitted.score(X_test, X_test[:, 0] > 0) > 0.7

    def test_constant_target_is_predicted(self, member_count):
        fitted = create_ensemble(NewtonRegressor, n_estimators=member_count).fit(X[:36], np.full(36, 7.0))
        assert fitted.predict(X_test) == pytest.approx(7, abs=1e-4)

    def test_constant_features_give_class_priors(self, member_count):
        fitted = create_ensemble(n_estimators=member_count).fit(np.ones((40, 2)), np.arange(40) % 4 == 0)
        assert fitted.predict_proba([[1, 1]])[0, 1] == pytest.approx(0.25, abs=0.08)

    def test_empty_folds_give_no_score(self, member_count):
        fitted = create_ensemble(NewtonRegressor, n_estimators=member_count).fit(X[:40], X[:40, 0], np.arange(40) < 1)
        assert fitted.predict(X[:1]) == pytest.approx(X[0, 0], abs=1e-4) and np.isnan(fitted.oof_score_)

    def test_fewer_rows_than_folds_give_finite_predictions(self, member_count):
        fitted = create_ensemble(n_estimators=member_count).fit(X[:3], [0, 1, 1])
        assert fitted.predict_proba(X[:10]).sum(axis=1) == pytest.approx(1)
