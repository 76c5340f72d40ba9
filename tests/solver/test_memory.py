import dask
import pytest
from problems import create_classifier, make_rings

from dasknewton.solver import LineSearch


def test_memory_error_suggests_smaller_sample(monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.base.get_memory_limit", lambda: 50_000_000)
    X, y = make_rings(20_000)
    with pytest.raises(MemoryError, match=r"would fit with step=LineSearch\(sample=\d+\)"):
        create_classifier((300, 300), method="diagonal", step=LineSearch(sample=1.0), max_iter=40).fit(X, y)
    with pytest.raises(MemoryError, match="No split or sample size fits"):
        create_classifier((10**6, 10**6), split=(1, 1, 1, 1), max_iter=40).fit(X, y)


def test_memory_error_suggests_smaller_window(monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.base.get_memory_limit", lambda: 52_000_000)
    (X, y), estimator = make_rings(2_000_000), create_classifier((32, 32), max_iter=2)
    with pytest.raises(MemoryError, match=f"would fit with the Dask setting dasknewton.window-bytes={1 << 24}"):
        estimator.fit(X, y)
    with dask.config.set({"dasknewton.window-bytes": 1 << 24}):
        assert estimator.fit(X, y).n_iter_ == 2
