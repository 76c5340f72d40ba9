import numpy as np
import pytest

from dasknewton.data.simulate import collisions
from workflows.benchmarks import interfaces


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_method_and_its_alternative_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = {}
    for title, operation, _, alternative in interfaces.iterate_methods(*collisions(200)):
        results[title] = operation(), alternative and alternative()
    np.testing.assert_allclose(results["`predict_proba`, Dask"][0], results["`predict_proba`"][0], atol=1e-6)


def test_seconds_are_formatted():
    assert [interfaces.format_seconds(seconds) for seconds in (None, 0.0123, 1.5)] == ["–", "12 ms", "1.50 s"]
