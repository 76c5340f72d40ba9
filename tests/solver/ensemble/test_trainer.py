import os
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_ensemble, get_history_column, get_theta, make_rings, make_table
from processes import start_cluster
from sklearn.base import clone

from dasknewton import NewtonRegressor, data
from dasknewton.solver.ensemble import trainer

X, y = make_rings(400)
X_test, y_test = make_rings(seed=1)


class SimulatedCrash(Exception):
    pass


@pytest.fixture(scope="module", autouse=True)
def reallocate_in_every_race():
    """Keep only the types of at least average weight, so that each race replaces a group."""
    blend_members = trainer.blend_members

    def blend_with_one_loser(*arguments):
        blend = blend_members(*arguments)
        return blend._replace(type_weights=blend.type_weights * (blend.type_weights >= blend.type_weights.mean()))

    with pytest.MonkeyPatch.context() as monkeypatch, dask.config.set({"dasknewton.snapshot-seconds": 0}):
        monkeypatch.setattr(trainer, "blend_members", blend_with_one_loser)
        yield


@pytest.fixture(scope="module")
def events():
    return []


@pytest.fixture(scope="module")
def expected(events):
    with dask.config.set(num_workers=2):
        return create_ensemble(callbacks=[events.append]).fit(X, y)


def assert_same_model(actual, expected):
    assert_array_equal(get_theta(actual), get_theta(expected))
    assert_array_equal(actual.estimator_weights_, expected.estimator_weights_)
    assert get_history_column(actual, "loss") == get_history_column(expected, "loss")


def test_history_and_events_cover_every_iteration(expected, events):
    assert get_history_column(expected, "iteration") == list(range(1, 17))
    assert [record for event in events for record in event.records] == expected.history_
    assert all({"seconds", "rows", "loss", "alpha", "C"} <= record.keys() for record in expected.history_)
    assert (events[-1].fraction, events[-1].max_iter, expected.n_iter_) == (1, 16, 16)
    assert expected.stop_reason_.startswith("budget") and 1 <= expected.best_iteration_ <= 16
    assert expected.history_[-1]["validation_score"] > 0.6 and "fold" in expected.validation_rows_


def test_one_thread_gives_same_model(expected):
    with dask.config.set(num_workers=1):
        assert_same_model(create_ensemble().fit(X, y), expected)


def test_dask_and_store_input_give_same_model(expected, tmp_path):
    assert_same_model(create_ensemble().fit(da.from_array(X, chunks=150), da.from_array(y, chunks=150)), expected)
    data.write_store(data.as_source(X, y, task="classification"), tmp_path / "rows.zarr")
    assert_same_model(create_ensemble().fit(tmp_path / "rows.zarr"), expected)


def test_workers_share_groups_and_a_killed_worker_does_not_change_model(expected, tmp_path):
    def count_group_tasks(dask_worker):
        return sum("members" in str(entry[0]) for entry in dask_worker.state.log)

    with start_cluster(tmp_path, 2) as (processes, client):
        assert_same_model(create_ensemble().fit(X, y), expected)
        assert all(client.run(count_group_tasks).values())
        killing = create_ensemble(callbacks=[lambda event: event.iteration == 8 and processes.kill_worker()])
        assert_same_model(killing.fit(X, y), expected)


@pytest.mark.parametrize(
    "parameters",
    [{"n_estimators": 3}, {"n_estimators": 2, "hidden_layer_sizes": (8,), "split": (2, 2, 1), "max_iter": 4}],
    ids=["stacked", "split"],
)
def test_dask_frame_on_workers_gives_same_model_as_threads(client, parameters):
    table, target = make_table()
    frame = dd.from_pandas(table.assign(target=target), npartitions=3)
    fitted = create_ensemble(NewtonRegressor, **parameters).fit(frame[list(table)], frame["target"])
    assert_allclose(fitted.predict(frame).compute(), fitted.predict(table), rtol=1e-4)
    with dask.config.set(scheduler="threads"):
        assert_same_model(fitted, create_ensemble(NewtonRegressor, **parameters).fit(table, target))


def test_fit_resumes_after_every_round(expected, events, tmp_path):
    """Each run completes one round and crashes in the next, so one of them starts with the race."""
    iterations = []

    def crash_in_second_round(event):
        iterations[-1].append(event.iteration)
        if len(iterations[-1]) == 2 and event.iteration <= event.max_iter * 5 / 8:
            raise SimulatedCrash

    resumed = create_ensemble(checkpoint=tmp_path, callbacks=[crash_in_second_round])
    while not hasattr(resumed, "model_"):
        iterations.append([])
        try:
            resumed.fit(X, y)
        except SimulatedCrash:
            continue
    assert len(iterations) > 3
    assert [run[0] for run in iterations] == [event.iteration for event in events[: len(iterations)]]
    assert_same_model(resumed, expected)


def test_interrupt_keeps_best_model_and_checkpoint(expected, tmp_path):
    def interrupt_fit(event):
        if event.iteration == 12:
            os.kill(os.getpid(), signal.SIGINT)

    interrupted = create_ensemble(checkpoint=tmp_path, callbacks=[interrupt_fit])
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(X, y)
    assert interrupted.n_iter_ == 12 and interrupted.score(X_test, y_test) > 0.6
    assert_same_model(interrupted.set_params(callbacks=None).fit(X, y), expected)


def test_callback_reads_current_model_and_stops_fit():
    models = []
    stopped = create_ensemble(callbacks=[lambda event: models.append(event.model()) or event.iteration >= 8]).fit(X, y)
    assert stopped.n_iter_ == 8 and stopped.stop_reason_.startswith("callback")
    assert_array_equal(models[-1].predict_raw(X), stopped.predict_proba(X))


def test_max_time_stops_after_first_round(events, expected):
    stopped = create_ensemble(max_time=1e-9).fit(X, y)
    assert stopped.n_iter_ == events[0].iteration and stopped.stop_reason_.startswith("max_time")
    assert np.isfinite(stopped.predict_proba(X)).all()


def test_max_epochs_sets_rows_of_each_member_and_progress_is_shown(capsys):
    fitted = create_ensemble(max_iter=None, max_epochs=4, verbose=True).fit(X, y)
    assert fitted.history_[-1]["rows"] == pytest.approx(4 * len(y), rel=0.1)
    assert fitted.score_name_ in capsys.readouterr().err


def test_rows_sorted_by_label_train_in_windows(client):
    features, labels = make_rings(16 * 16_384)  # 16 blocks, the minimum for two windows
    order = np.argsort(labels)
    estimator = create_ensemble(n_estimators=2, max_iter=40)
    with dask.config.set({"dasknewton.window-bytes": "512 KiB"}):
        fitted = clone(estimator).fit(features[order], labels[order])
        with dask.config.set(scheduler="threads"):
            assert_same_model(estimator.fit(features[order], labels[order]), fitted)
    assert fitted.score(X_test, y_test) > 0.85
