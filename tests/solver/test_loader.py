import dask
import numpy as np
from problems import create_classifier, make_rings
from sklearn.metrics import log_loss


def test_sorted_rows_train_as_well_as_shuffled_rows_through_windows():
    (X, y), (X_test, y_test) = make_rings(600_000, noise=0.2), make_rings(20_000, seed=1, noise=0.2)
    orders = slice(None), np.argsort(y, kind="stable")
    with dask.config.set({"dasknewton.window-bytes": 1 << 20}):
        estimators = [create_classifier((32, 32), max_epochs=1).fit(X[order], y[order]) for order in orders]
    shuffled_loss, sorted_loss = (log_loss(y_test, estimator.predict_proba(X_test)) for estimator in estimators)
    assert sorted_loss < shuffled_loss + 0.01 < 0.42
    assert estimators[1].validation_rows_ == "a 2% sample of the given rows"
