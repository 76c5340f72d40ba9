from dataclasses import replace

import numpy as np
import optree
import pytest
from numpy.testing import assert_array_equal
from problems import create_classifier, make_rings

from dasknewton.graphs.ops import Ops
from dasknewton.kernels.blas import single_blas_thread
from dasknewton.solver import trust_region


class StackedOps(Ops):
    """Each member of a stack has its own row weights. Here they are equal."""

    def load_tiles(self, batch):
        return [tile._replace(w=np.tile(tile.w, (*self.network.member_shape, 1))) for tile in super().load_tiles(batch)]


@pytest.mark.parametrize("method", ["diagonal", "subsampled"])
def test_cg_methods_train_with_default_step(method):
    fitted = create_classifier((16,), method=method, max_iter=40).fit(*make_rings(600))
    assert fitted.score(*make_rings(seed=1)) > 0.85
    assert fitted.history_[0]["cg_steps"] >= 3


@pytest.mark.parametrize(("layer_sizes", "class_count"), [((12, 7), 3), ((80,), 2)])
def test_stacked_members_step_exactly_as_separate_networks(layer_sizes, class_count, monkeypatch):
    run_steps, rounds = trust_region.run_steps, []

    def record_round(ops, carry, steps, **settings):
        rounds.append((ops.network, steps, settings, carry, result := run_steps(ops, carry, steps, **settings)))
        return result

    monkeypatch.setattr(trust_region, "run_steps", record_round)
    X, y = make_rings(600)
    for init, C in ("auto", 10.0), ("sparse", 1e3), ("dense", 1e5):  # The seed, and so the batches, are the same.
        estimator = create_classifier(layer_sizes, init=init, C=C, max_iter=80, callbacks=[lambda event: True])
        estimator.fit(X, y % class_count)

    def stack_members(carries):
        states, metrics = zip(*carries, strict=True)
        return optree.tree_map(lambda *leaves: np.stack(leaves), *states), np.stack(metrics, axis=-1)

    (network, *_), (steps, *_), (settings, *_), carries, results = zip(*rounds, strict=True)
    with single_blas_thread:
        actual = run_steps(StackedOps(replace(network, member_shape=(3,))), stack_members(carries), steps, **settings)
    assert len(steps) == 10
    optree.tree_map(assert_array_equal, actual, stack_members(results))
