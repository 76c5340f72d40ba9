import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_classifier, get_theta, make_rings, parametrize_splits
from scipy import sparse

from dasknewton import presets
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.placement import Placement
from dasknewton.solver import TrustRegion


def test_partitions_are_balanced_over_workers():
    grid, loads = Grid.from_widths((3072, 4000, 4000, 10), (3, 2, 2, 1)), np.zeros(4)
    for partition, owner_index in Placement.from_resources(grid, range(4), 4).owner_indices.items():
        loads[owner_index] += np.prod(grid.get_block_shape(*partition))
    assert loads.max() < 0.3 * grid.weight_count


@parametrize_splits((2, 3, 2, 1))
def test_weights_do_not_depend_on_thread_count_or_fan_in(split):
    def fit_weights(thread_count, fan_in):
        with dask.config.set({"num_workers": thread_count, "dasknewton.fan-in": fan_in}):
            estimator = create_classifier((400, 20), split=split, max_iter=3, step=TrustRegion(batch_size=6400))
            return get_theta(estimator.fit(*make_rings(7000)))

    expected = fit_weights(1, 4)
    for thread_count, fan_in in (2, 2), (3, 4), (16, 2), (16, 8):
        assert_array_equal(fit_weights(thread_count, fan_in), expected)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("parameters", [{}, presets.PAPER], ids=["default", "paper"])
def test_fused_and_blockwise_splits_are_same_optimizer(container, parameters):
    X, y = make_rings(200)

    def fit_weights(split):
        estimator = create_classifier((9, 6), **parameters, split=split, max_iter=3, dtype="float64")
        return get_theta(estimator.fit(container(X), y))

    fused_weights = fit_weights((2, 3, 2, 2))
    with dask.config.set({"dasknewton.fused-weights": 0}):
        assert_allclose(fit_weights((2, 3, 2, 2)), fused_weights, atol=1e-7)
    assert not np.allclose(fit_weights(None), fused_weights, atol=1e-4)
