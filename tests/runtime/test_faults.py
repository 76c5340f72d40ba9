import os
import signal
import threading
import time

import dask
import dask.array as da
import problems
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from problems import get_theta, make_rings
from processes import start_cluster

from dasknewton.runtime import create_runtime
from dasknewton.runtime.workers import WorkerMonitor
from dasknewton.solver import TrustRegion

X, y = make_rings(4000)
ROUND_ENDS = list(range(4, 33, 4))


def create_classifier(*callbacks, **parameters):
    defaults = {"max_iter": 32, "validation_fraction": 0.1, "step": TrustRegion(batch_size=1024)}
    return problems.create_classifier((200, 200), callbacks=callbacks, **defaults | parameters)


@pytest.fixture(scope="module")
def expected_weights():
    return get_theta(create_classifier().fit(X, y))


@pytest.fixture(autouse=True)
def snapshot_every_round():
    with dask.config.set({"dasknewton.snapshot-seconds": 0}):
        yield


@pytest.fixture
def set_pause_fraction():
    """Return a function for `Client.run`. It is a closure, so that workers receive it by value."""

    def set_fraction(dask_worker, fraction):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    return set_fraction


def test_killed_and_added_workers_do_not_change_model(tmp_path, expected_weights, capsys):
    iterations = []
    with start_cluster(tmp_path, 4) as (processes, client):

        def change_workers(event):
            iterations.append(event.iteration)
            if event.iteration == 4:  # between rounds, before the snapshot
                processes.kill_worker()
            if event.iteration == 8:  # while tasks run
                threading.Timer(0.1, processes.kill_worker).start()
            if event.iteration == 20:  # the last worker
                processes.kill_worker()
                processes.add_worker()
            if event.iteration == 24:
                processes.add_worker()
                client.wait_for_workers(2, timeout=60)

        processes.workers[0].send_signal(signal.SIGSTOP)  # This one dies before it answers the fit's first request.
        threading.Timer(1, processes.kill_worker).start()
        fitted = create_classifier(change_workers).fit(X, y)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_array_equal(get_theta(fitted), expected_weights)
    assert iterations == ROUND_ENDS
    assert len(fitted.history_) == 32
    assert "for workers to join" in capsys.readouterr().err


def test_frozen_worker_is_excluded_once_after_stall_timeout(tmp_path, expected_weights, capsys):
    iterations = []
    with start_cluster(tmp_path, 2) as (processes, client), dask.config.set({"dasknewton.stall-timeout": "3s"}):

        def freeze_worker(event):
            iterations.append(event.iteration)
            if event.iteration == 8:
                processes.workers[0].send_signal(signal.SIGSTOP)

        fitted = create_classifier(freeze_worker).fit(da.from_array(X, chunks=1000), y)
        assert len(client.nthreads()) == 2  # The scheduler has not removed it.
        assert not any(client.processing().values())
    assert capsys.readouterr().err.count("has stopped responding") == 1
    assert iterations == ROUND_ENDS
    assert_array_equal(get_theta(fitted), expected_weights)


def test_only_worker_frozen_ends_in_snapshot_on_interrupt_or_in_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("dasknewton.runtime.cluster._EXIT_TIMEOUT", 1.0)
    with start_cluster(tmp_path, 1) as (processes, _):

        def freeze_and_interrupt(event):
            if event.iteration == 12:
                processes.workers[0].send_signal(signal.SIGSTOP)
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

        interrupted = create_classifier(freeze_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            interrupted.fit(X, y)
        assert interrupted.n_iter_ == 8
        assert (interrupted.predict(X) == y).mean() > 0.8
        timeouts = dask.config.set({"dasknewton.stall-timeout": "3s", "dasknewton.worker-timeout": "0.3s"})
        with timeouts, pytest.raises(ConnectionError, match="no workers"):
            create_classifier().fit(X, y)


def test_errors_for_missing_workers_and_scheduler_explain_resumption(tmp_path, expected_weights):
    checkpoint, iterations = tmp_path / "checkpoint", []
    with start_cluster(tmp_path, 0) as (processes, _):
        short_timeout = dask.config.set({"dasknewton.worker-timeout": "0.3s"})
        with short_timeout, pytest.raises(ConnectionError, match=r"no workers.*checkpoint=DIR"):
            create_classifier().fit(X, y)
        processes.add_worker()
        failing = create_classifier(lambda event: event.iteration == 12 and processes.scheduler.kill())
        with pytest.raises(ConnectionError, match=r"scheduler.*To resume from"):
            failing.set_params(checkpoint=checkpoint).fit(X, y)
    resumed = create_classifier(lambda event: iterations.append(event.iteration), checkpoint=checkpoint).fit(X, y)
    assert iterations[0] == 12
    assert_array_equal(get_theta(resumed), expected_weights)


def test_paused_worker_is_awaited_until_stall_timeout(tmp_path, expected_weights, set_pause_fraction, capsys):
    with start_cluster(tmp_path, 2) as (_, client):
        runtime = create_runtime()
        client.run(set_pause_fraction, fraction=1e-9)
        while WorkerMonitor(client).list_running_workers():
            time.sleep(0.05)
        threading.Timer(1.2, client.run, (set_pause_fraction,), {"fraction": 0.8}).start()
        assert runtime.gather_values([runtime.scatter_value(7)]) == [7]
        while len(WorkerMonitor(client).list_running_workers()) < 2:
            time.sleep(0.05)

        def pause_worker(event):
            if event.iteration == 8:
                client.run(set_pause_fraction, fraction=1e-9, workers=[min(client.nthreads())])

        with dask.config.set({"dasknewton.stall-timeout": "3s"}):
            fitted = create_classifier(pause_worker).fit(X, y)
    assert "has paused" in capsys.readouterr().err
    assert_array_equal(get_theta(fitted), expected_weights)


def test_adaptive_cluster_scales_up_from_zero_workers(expected_weights):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="0.2s", wait_count=150)
        with dask.config.set({"dasknewton.worker-timeout": "60s"}):
            assert_array_equal(get_theta(create_classifier().fit(X, y)), expected_weights)
