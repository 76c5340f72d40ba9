import numpy as np
from problems import create_classifier, make_rings
from sklearn.metrics import log_loss


def test_evidence_regularizes_random_labels_more_than_true_labels():
    (X, y), (X_test, y_test) = make_rings(500), make_rings(seed=1)
    signal_fit = create_classifier((32, 32)).fit(X, y)
    noise_fit = create_classifier((32, 32)).fit(X, np.random.default_rng(0).permutation(y))
    assert signal_fit.C_ > 10 * noise_fit.C_
    assert log_loss(y_test, noise_fit.predict_proba(X_test)) < np.log(3) + 0.05
