import gc
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import dask.array as da
import extensions
import joblib
import numpy as np
import problems
import pytest
from dask.utils import key_split
from distributed import Client, get_task_stream
from numpy.testing import assert_array_equal
from problems import create_regressor, get_theta, make_rings
from sklearn.model_selection import GridSearchCV

from dasknewton import data, load, plan, presets
from dasknewton.runtime import create_runtime
from dasknewton.solver import Kronecker, Subsampled, TrustRegion

X, y = make_rings(3000)


def create_classifier(hidden_layer_sizes=(200, 200), **parameters):
    defaults = {"max_iter": 8, "step": TrustRegion(batch_size=1024)}
    return problems.create_classifier(hidden_layer_sizes, **defaults | parameters)


def use_threads():
    return dask.config.set(scheduler="threads")


def count_scheduler_tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


def assert_tasks_are_released(client, timeout=5):
    gc.collect()
    deadline = time.monotonic() + timeout
    while count_scheduler_tasks(client):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("split", "parameters", "task_names"),
    [
        (None, {}, {"forward+backward", "factors", "gauss-newton"}),
        ((2, 2, 1, 1), {"max_iter": 32}, {"forward+backward", "factors", "gauss-newton"}),
        (("blockwise", (2, 2, 1, 1)), {"max_iter": 3}, {"forward", "backward", "precondition", "tree-sum"}),
        (None, {**presets.PAPER, "max_iter": 2}, {"jacobian", "cg"}),
        ((2, 2, 1, 1), {**presets.PAPER, "max_iter": 5}, {"forward", "jacobian", "cg", "gauss-newton", "tree-sum"}),
        (("blockwise", (2, 2, 1, 1)), {**presets.PAPER, "max_iter": 2}, {"jacobian", "cg"}),
        (None, {**presets.PAPER, "max_iter": 2, "method": Subsampled(max_steps=6)}, {"gauss-newton", "cg"}),
    ],
    indirect=["split"],
)
def test_cluster_equals_threads_and_uses_documented_task_names(client, split, parameters, task_names):
    with get_task_stream(client) as stream:
        fitted = create_classifier(**parameters, split=split).fit(X, y)
    with use_threads():
        assert_array_equal(get_theta(fitted), get_theta(create_classifier(**parameters, split=split).fit(X, y)))
    assert task_names <= {key_split(task["key"]) for task in stream.data}
    assert len({task["worker"] for task in stream.data}) == 2
    assert client.get_events("dasknewton")[-1][1]["iteration"] == fitted.n_iter_
    assert_tasks_are_released(client)


def test_step_of_fused_network_is_one_task_per_worker(client):
    with get_task_stream(client) as stream:
        create_classifier(max_iter=80).fit(X, y)
    counts = Counter(key_split(task["key"]) for task in stream.data)
    assert counts["forward+backward"] == 2 * 80
    assert counts["gauss-newton"] <= 2 * 8  # The last update of each round is a separate task.


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_iter": 40},
        {"max_iter": 16, "hidden_layer_sizes": (800, 800)},
        {**presets.PAPER, "max_iter": 4, "split": (1, 2, 2, 1)},
    ],
)
def test_transferred_bytes_match_plan(client, parameters):
    def count_sent_bytes():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    initial_bytes = count_sent_bytes()
    fitted = create_classifier(**parameters).fit(X, y)
    bytes_per_iteration = (count_sent_bytes() - initial_bytes) / fitted.n_iter_
    assert 0.7 < bytes_per_iteration / plan(X, y, **fitted.get_params()).total("traffic") < 1.4


def test_available_memory_excludes_interpreter_and_spill_reserve(client):
    limit = min(worker["memory_limit"] for worker in client.scheduler_info()["workers"].values())
    assert 0.7 * limit - 320e6 < min(create_runtime().get_available_memory()) < 0.7 * limit - 80e6


def test_workers_read_store_without_client(client, tmp_path, monkeypatch):
    data.write_store(data.as_source(*make_rings(400_000), task="classification"), store := tmp_path / "rows.zarr")
    with dask.config.set({"dasknewton.window-bytes": 1 << 21, "dasknewton.snapshot-seconds": 1e9}):
        estimator = create_classifier((90, 90), step=TrustRegion(batch_size=16_384), max_iter=30)
        with use_threads():
            expected = get_theta(estimator.fit(store))
        monkeypatch.setattr(Client, "scatter", None)
        monkeypatch.setattr("dasknewton.runtime.snapshot.Snapshot.from_state", None)
        assert_array_equal(get_theta(estimator.fit(store)), expected)


def test_dask_input_with_empty_blocks(client):
    lazy_X = da.from_array(X, chunks=((0, 2000, 0, 1000), 3))
    fitted = create_classifier().fit(lazy_X, da.from_array(y, chunks=700))
    assert_array_equal(get_theta(fitted), get_theta(create_classifier().fit(X, y)))
    assert_array_equal(fitted.predict(lazy_X).compute(), fitted.predict(X))


def test_scheduler_task_count_is_bounded_and_failed_fit_releases_tasks(client):
    counts = []

    def record_task_count(event):
        counts.append(count_scheduler_tasks(client))
        if event.iteration == event.max_iter:
            raise ZeroDivisionError

    with dask.config.set({"dasknewton.snapshot-seconds": 0}), pytest.raises(ZeroDivisionError) as failure:
        create_classifier(max_iter=64, callbacks=[record_task_count]).fit(X, y)
    assert max(counts[2:]) < 2 * counts[0]
    assert_tasks_are_released(client)
    assert failure.traceback  # It is still referenced, as in a notebook.


def test_model_outlives_client(cluster, tmp_path):
    with Client(cluster):
        fitted = create_classifier().fit(X, y)
    fitted.save(tmp_path / "model.zarr")
    for copy in load(tmp_path / "model.zarr"), pickle.loads(pickle.dumps(fitted)):
        assert_array_equal(copy.predict(X), fitted.predict(X))
        assert copy.coefs_[0].compute().shape == (4, 200)


def test_concurrent_fits_equal_sequential_fits(client):
    def fit_weights(seed):
        return get_theta(create_classifier(random_state=seed).fit(X, y))

    with ThreadPoolExecutor(2) as pool:
        concurrent_weights = list(pool.map(fit_weights, (0, 1)))
    with use_threads():
        assert_array_equal(concurrent_weights, [fit_weights(0), fit_weights(1)])


def test_fit_inside_worker_task(client):
    with joblib.parallel_config("dask"):
        search = GridSearchCV(create_classifier(), {"C": [1e-3, 1e3]}, cv=2, n_jobs=-1, refit=False).fit(X, y)
    assert search.best_params_ == {"C": 1e3}


def test_error_names_worker_that_cannot_read_store(client, tmp_path):
    store = f"memory://{tmp_path.name}/rows.zarr"  # It exists in this process only.
    data.write_store(data.as_source(X, y, task="classification"), store)
    with pytest.raises(OSError, match=r"Worker tcp://127.0.0.1:\d+ cannot read"):
        create_classifier().fit(store)


def test_error_names_worker_with_different_version(client, monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.cluster.__version__", "99")
    with pytest.raises(RuntimeError, match=r"dasknewton 99 on every worker: worker tcp://127.0.0.1:\d+ has"):
        create_classifier().fit(X, y)


def test_custom_loss_and_preconditioner_run_on_workers(client):
    cloudpickle.register_pickle_by_value(extensions)
    targets = X[:, 0] + np.random.default_rng(0).standard_normal(len(X))
    loss, preconditioner = extensions.QuantileLoss(0.9), extensions.JacobiPreconditioner()
    regressor = create_regressor((16,), loss=loss, method=Kronecker(preconditioner), max_iter=80)
    predictions = regressor.fit(X, targets).predict(X)
    assert np.mean(targets < predictions) == pytest.approx(0.9, abs=0.03)
    assert np.corrcoef(predictions, X[:, 0])[0, 1] > 0.9
    method = Subsampled(preconditioner=preconditioner, max_steps=3)
    history = create_classifier(method=method, step="line_search", max_iter=3).fit(X, y).history_
    assert history[-1]["objective"] < history[0]["objective"]


def test_workers_release_consumed_windows(client, monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.cluster.POLL_SECONDS", 0.01)
    window_counts = []

    def record_window_count(event):
        time.sleep(0.05)
        resident_keys = {key for keys in client.has_what().values() for key in keys}
        window_counts.append(sum(key_split(key) == "read" for key in resident_keys) / 8)

    estimator = create_classifier((90, 90), step=TrustRegion(batch_size=16_384), max_iter=48, validation_fraction=0)
    gc.disable()
    try:
        with dask.config.set({"dasknewton.window-bytes": 1 << 21, "dasknewton.snapshot-seconds": 0.1}):
            estimator.set_params(callbacks=[record_window_count]).fit(*make_rings(400_000))
    finally:
        gc.enable()
    assert max(window_counts) == 1
