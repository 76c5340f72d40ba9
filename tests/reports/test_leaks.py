import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dasknewton.data import as_source
from dasknewton.reports.leaks import find_leaks


@pytest.mark.parametrize(("row_count", "positive_fraction"), [(300, 0.5), (40_000, 0.5), (40_000, 0.01)])
def test_only_columns_that_determine_the_class_are_reported(row_count, positive_fraction):
    rng = np.random.default_rng(0)
    y = np.sort(rng.random(row_count) < positive_fraction)
    table = {
        "useful": 2 * y + rng.normal(size=row_count),
        "constant": 1.0,
        "copy": y + 0.1 * rng.random(row_count),
        "closed_on": np.where(y, rng.random(row_count), np.nan),
        "status": np.where(y, rng.choice(["a", "c"], row_count), rng.choice(["b", "d"], row_count)),
    }
    assert find_leaks(as_source(pd.DataFrame(table), y, task="classification")) == ["copy", "closed_on", "status"]


def test_transformed_target_is_reported_in_a_sparse_matrix():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    y = np.exp(3 * x[:, 2])
    x[:, 0] += x[:, 2]
    assert find_leaks(as_source(sparse.csr_matrix(x), y, task="regression")) == ["2"]


def test_nothing_is_reported_for_too_few_rows():
    assert find_leaks(as_source(np.arange(8.0)[:, None], np.arange(8) > 3, task="classification")) == []
