import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from problems import create_classifier, get_theta, make_rings
from threadpoolctl import threadpool_limits


def test_fit_in_another_thread_is_bitwise_equal():
    X = np.random.default_rng(0).normal(size=(1000, 300))

    def fit_weights():
        return get_theta(create_classifier((200, 200), max_iter=3, dtype="float64").fit(X, X[:, 0] * X[:, 1] > 0))

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        expected = fit_weights()
        assert_array_equal(pool.submit(fit_weights).result(), expected)


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")  # The parent's threads are the subject.
def test_fit_completes_in_forked_child():
    def fit_weights():
        return get_theta(create_classifier((8,), max_iter=8).fit(*make_rings(300)))

    expected, context = fit_weights(), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: assert_array_equal(fit_weights(), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
