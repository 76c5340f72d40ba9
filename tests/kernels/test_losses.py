import numpy as np
import pytest
from numpy.testing import assert_allclose

from dasknewton.kernels.losses import BinaryLogLoss, Huber, LogLoss, Poisson, SquaredError


@pytest.mark.parametrize("loss", [SquaredError(), Huber(), Poisson(), BinaryLogLoss(), LogLoss()], ids=repr)
def test_root_times_its_transpose_is_curvature(loss):
    z, y = np.random.default_rng(0).standard_normal((5, 3)) * 2, np.eye(3)[[0, 1, 2, 0, 1]]
    R, B = (
        np.stack([multiply(z, y, np.tile(unit, (5, 1))) for unit in np.eye(3)], axis=2)
        for multiply in (loss.root, loss.curvature)
    )
    assert_allclose(R @ R.mT, B, atol=1e-12)


def test_log_losses_are_exact_for_extreme_logits():
    z, y = np.float32([[1e30, -1e30], [1e4, 0]]), np.float32([[1, 0], [0, 1]])
    with np.errstate(all="raise"):
        assert_allclose(LogLoss().value(z, y), [0, 1e4])
        assert_allclose(LogLoss().gradient(z, y), [[0, 0], [1, -1]], atol=1e-12)
        assert_allclose(BinaryLogLoss().value(z[:, :1], y[:, :1]), [0, 1e4], atol=1e-12)
        assert_allclose(BinaryLogLoss().gradient(-z[:, :1], y[:, :1]), [[-1], [0]], atol=1e-12)
