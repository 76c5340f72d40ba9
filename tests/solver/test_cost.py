import tracemalloc

import pytest
from problems import create_classifier, make_rings

from dasknewton import plan
from dasknewton.solver import LineSearch


@pytest.mark.parametrize(
    "parameters",
    [{}, {"split": (1, 2, 2, 1)}, {"method": "diagonal", "step": LineSearch(sample=1000), "max_iter": 1}],
)
def test_memory_estimate_matches_allocations(parameters):
    X, y = make_rings(3000)
    estimator = create_classifier((1200, 1200), **{"max_iter": 4, **parameters})
    tracemalloc.start()
    try:
        estimator.fit(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.5 < plan(X, y, **estimator.get_params()).memory_per_worker / peak_bytes < 2


def test_plan_counts_weights_and_tree_levels():
    result = plan((73_257, 3072, 10), hidden_layer_sizes=(4000, 4000), split=(5, 2, 2, 1), workers=16)
    assert sum(cost.inputs * cost.outputs for cost in result.partitions) == result.weights == 28_336_010
    assert len(result.to_json()["partitions"]) == 16
    assert result.tree_depth["input groups"] == 2
    assert "3072-4000-4000-10" in str(result)
    assert plan((10_000, 28, 2), hidden_layer_sizes=(192, 192), workers=1).total("traffic") == 0
