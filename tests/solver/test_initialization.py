import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_classifier, make_rings

from dasknewton import linearize


def linearize_initial_weights(init, split=None):
    return linearize(create_classifier((300, 90), init=init, split=split, random_state=3), *make_rings(50))


def test_sparse_and_dense_initializations_match_paper():
    sparse_layers, dense_layers = (
        linearize_initial_weights(init)._member.read_layers() for init in ("sparse", "dense")
    )
    for (W, b), nonzero_count in zip(sparse_layers, (2, 18, 10), strict=True):
        assert (np.count_nonzero(W, axis=0) == nonzero_count).all()
        assert not b.any()
    assert_allclose([W.std() for W, _ in dense_layers], [0.1, 0.05, 0.001], rtol=0.15)


@pytest.mark.parametrize("init", ["auto", "sparse"])
def test_initial_weights_do_not_depend_on_split(init):
    assert_array_equal(linearize_initial_weights(init, (2, 3, 2, 1)).theta, linearize_initial_weights(init).theta)
