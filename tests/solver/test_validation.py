import pytest
from problems import create_classifier, get_history_column, make_rings
from sklearn.metrics import log_loss


def test_model_with_lowest_validation_loss_is_kept():
    (X, y), (X_val, y_val) = make_rings(200, noise=1.0), make_rings(300, seed=1, noise=1.0)
    fitted = create_classifier((64, 64), C=1e9, max_iter=400).fit(X, y, X_val=X_val, y_val=y_val)
    validated_records = [record for record in fitted.history_ if "validation_loss" in record]
    best = min(validated_records, key=lambda record: record["validation_loss"])
    assert fitted.best_iteration_ == best["iteration"] < fitted.n_iter_
    assert log_loss(y_val, fitted.predict_proba(X_val)) == pytest.approx(best["validation_loss"], rel=1e-3)
    assert fitted.score(X_val, y_val) == pytest.approx(best["validation_score"])


def test_validation_rows_affect_neither_batches_nor_scaling():
    X, y = make_rings(500)
    estimator = create_classifier((32, 32), max_iter=40)
    expected_losses = get_history_column(estimator.fit(X, y), "loss")
    assert get_history_column(estimator.fit(X, y, X_val=1000 * X, y_val=y), "loss") == expected_losses


def test_fit_stopped_between_validations_is_validated_at_last_iteration():
    (X, y), (X_val, y_val) = make_rings(), make_rings(20_000, seed=1)
    estimator = create_classifier((32, 32), max_iter=80, callbacks=[lambda event: event.iteration == 30])
    assert estimator.fit(X, y, X_val=X_val, y_val=y_val).best_iteration_ == 30
    assert estimator.history_[-1]["validation_score"] > 0.8
