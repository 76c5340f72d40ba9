from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import pytest
from problems import create_classifier, make_rings
from threadpoolctl import threadpool_info, threadpool_limits

from dasknewton.kernels.blas import single_blas_thread


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_blas_threads():
    with threadpool_limits(2, "blas"):
        assert get_thread_counts() == {2}
        yield


def test_thread_count_is_limited_from_any_thread_and_restored():
    def get_limited_counts():
        with single_blas_thread, single_blas_thread:
            return get_thread_counts()

    assert get_limited_counts() == {1}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_limited_counts).result() == {1}
    assert get_thread_counts() == {2}


def test_lazy_prediction_releases_thread_control():
    classifier = create_classifier((8,), max_iter=2).fit(*make_rings(100))
    classifier.predict(da.zeros((50_000, 4), chunks=((5000, 45_000), 4))).compute(num_workers=2)
    assert get_thread_counts() == {2}
    with threadpool_limits(1, "blas"):
        assert get_thread_counts() == {1}
