import numpy as np
import pytest

from dasknewton import NewtonClassifier, NewtonRegressor
from dasknewton.kernels.losses import LogLoss, SquaredError
from dasknewton.session import Session
from dasknewton.solver.preparation import prepare_problem

RNG = np.random.default_rng(0)
X, LABELS, WEIGHTS = RNG.standard_normal((200, 2)), RNG.choice(3, 200, p=[0.6, 0.3, 0.1]), RNG.lognormal(size=200)


class AffineLoss:
    def __init__(self, loss, link, factor, offset):
        self.loss, self.link, self.factor, self.offset = loss, link, factor, offset

    def value(self, z, y):
        return self.factor * self.loss.value(z, y) + self.offset

    def gradient(self, z, y):
        return self.factor * self.loss.gradient(z, y)

    def curvature(self, z, y, v):
        return self.factor * self.loss.curvature(z, y, v)

    def root(self, z, y, v):
        return self.factor**0.5 * self.loss.root(z, y, v)


def compute_baseline(estimator_class, y, sample_weight=None, **parameters):
    estimator = estimator_class((), **parameters)
    source = estimator._read_source(X, y, sample_weight, None)
    with Session() as session:
        return prepare_problem(session, estimator._resolve_settings(), source, None, 0, None).baseline


def test_equal_weights_have_dispersion_one():
    assert compute_baseline(NewtonClassifier, LABELS, np.full(200, 0.3)).dispersion == 1


def test_regression_dispersion_is_rows_over_effective_rows():
    effective_row_count = WEIGHTS.sum() ** 2 / (WEIGHTS**2).sum()
    assert compute_baseline(NewtonRegressor, X[:, 0], WEIGHTS).dispersion == pytest.approx(200 / effective_row_count)


def test_classification_dispersion_is_gradient_variance_over_curvature():
    w = WEIGHTS * np.array([1, 1, 5])[LABELS]
    w, priors = w / w.mean(), np.bincount(LABELS, w) / w.sum()
    gradient_variance = np.mean(w**2 * np.square(priors - np.eye(3)[LABELS]).sum(axis=1))
    baseline = compute_baseline(NewtonClassifier, LABELS, WEIGHTS, class_weight={2: 5})
    assert baseline.dispersion == pytest.approx(gradient_variance / (priors @ (1 - priors)))
    assert baseline.loss == pytest.approx(-priors @ np.log(priors))


@pytest.mark.parametrize(
    ("estimator_class", "y", "loss", "link"),
    [(NewtonClassifier, LABELS, LogLoss(), "softmax"), (NewtonRegressor, X[:, 0], SquaredError(), "identity")],
)
def test_calibration_recovers_factor_and_offset_of_custom_loss(estimator_class, y, loss, link):
    baseline = compute_baseline(estimator_class, y, loss=AffineLoss(loss, link, 40.0, -3.0))
    assert (baseline.scale, baseline.minimum) == pytest.approx((40, -3), rel=1e-4)
    assert baseline.loss == pytest.approx(compute_baseline(estimator_class, y).loss)
