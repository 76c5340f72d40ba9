import numpy as np
import pytest
from problems import create_regressor, get_theta, make_waves
from sklearn.exceptions import ConvergenceWarning

from dasknewton.solver import TrustRegion


@pytest.mark.filterwarnings("ignore:diverged")
@pytest.mark.parametrize(("radius", "min_score"), [(30.0, 0.5), (1e25, -1)])
def test_divergent_rounds_are_rolled_back(radius, min_score):
    X, y = make_waves()
    fitted = create_regressor((32, 32), step=TrustRegion(radius=radius), max_iter=400).fit(X, y)
    assert any(record.get("rolled_back") for record in fitted.history_)
    assert np.isfinite(get_theta(fitted)).all()
    assert fitted.score(X, y) > min_score


def test_fit_that_always_overflows_warns():
    X, y = make_waves(100)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        fitted = create_regressor((8,), scale=False, max_iter=16).fit(X, 3e38 * np.sign(y))
    assert np.isfinite(get_theta(fitted)).all()
