import dask
import dask.threaded
import numpy as np
import pytest
from dask.core import toposort
from dask.task_spec import Task
from dask.utils import key_split
from extensions import JacobiPreconditioner, QuantileLoss
from numpy.testing import assert_array_equal
from problems import create_classifier, create_regressor, get_history_column, get_theta, make_rings
from scipy import sparse

from dasknewton.graphs.placement import Placement
from dasknewton.solver import Kronecker, TrustRegion


def record_graphs(estimator, X, y):
    """Fit `estimator` on two threads, and return the graphs that it submits."""
    graphs = []

    def run_graph(graph, keys, **options):
        graphs.append(dict(graph))
        return dask.threaded.get(graph, keys, **options)

    with dask.config.set(scheduler=run_graph, num_workers=2):
        estimator.fit(X, y)
    return graphs


def compute_depth(graph):
    depths = {}
    for key in toposort(graph):
        depths[key] = 1 + max((depths[dependency] for dependency in graph[key].dependencies), default=0)
    return max(depths.values())


def count_tasks(graph):
    return sum(isinstance(node, Task) for node in graph.values())


@pytest.mark.parametrize(
    ("split", "max_task_count", "max_depth"),
    [(None, 9, 3.5), ((2, 2, 1, 1), 12, 3.5), (("blockwise", (2, 2, 1, 1)), 120, 26)],
    indirect=["split"],
)
def test_task_count_and_graph_depth_per_iteration_are_bounded(split, max_task_count, max_depth):
    estimator = create_classifier((300, 300), split=split, max_iter=64, step=TrustRegion(batch_size=512))
    graphs = record_graphs(estimator, *make_rings())
    assert len(graphs) <= 1 + 64 / 8  # the statistics, then one graph for each round of eight iterations
    assert len(graphs[-1]) <= 8 * max_task_count
    assert compute_depth(graphs[-1]) <= 8 * max_depth
    assert {"forward", "factors", "gauss-newton"} <= set(map(key_split, graphs[-1]))


@pytest.mark.parametrize(
    ("container", "parameters"),
    [
        (np.asarray, {"validation_fraction": 0.1}),
        (np.asarray, {"method": Kronecker(JacobiPreconditioner()), "dtype": "float64"}),
        (sparse.csr_array, {"class_weight": "balanced"}),
    ],
)
def test_round_as_one_task_equals_traced_steps(container, parameters, monkeypatch):
    X, y = make_rings()
    eager, traced = (create_classifier((24, 16), max_iter=40, **parameters) for _ in range(2))
    assert count_tasks(record_graphs(eager, container(X), y)[-1]) <= 2  # five steps, and any validation
    monkeypatch.setattr(Placement, "is_eager", False)
    assert count_tasks(record_graphs(traced, container(X), y)[-1]) >= 5
    assert_array_equal(get_theta(eager), get_theta(traced))
    for key in "loss", "alpha", "C":
        assert get_history_column(eager, key) == get_history_column(traced, key)


def test_templates_are_not_shared_between_losses_that_compare_equal():
    X, _ = make_rings(1000)
    y = X[:, 0] + np.random.default_rng(1).standard_normal(len(X))
    assert QuantileLoss(0.1) == QuantileLoss(0.9)
    for quantile in 0.1, 0.9:
        estimator = create_regressor((8,), split=(1, 2, 1), loss=QuantileLoss(quantile), max_iter=60).fit(X, y)
        assert np.mean(y < estimator.predict(X)) == pytest.approx(quantile, abs=0.1)
