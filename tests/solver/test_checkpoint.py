import errno
import signal
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from problems import create_classifier, get_history_column, get_theta, make_rings

from dasknewton import presets
from dasknewton.solver.checkpoint import Checkpoint

X, y = make_rings(600)


class SimulatedCrash(Exception):
    pass


def create_crash_callback(iteration):
    def raise_crash(event):
        if event.iteration >= iteration:
            raise SimulatedCrash

    return raise_crash


@pytest.fixture(autouse=True)
def checkpoint_every_round():
    with dask.config.set({"dasknewton.snapshot-seconds": 0}):
        yield


def fit_classifier(checkpoint, *callbacks, labels=y, **parameters):
    """Return the fitted estimator, and the first iteration that this fit ran."""
    records, parameters = [], {"max_iter": 24, "validation_fraction": 0.1, **parameters}
    callbacks = [lambda event: records.extend(event.records), *callbacks]
    fitted = create_classifier((16, 16), checkpoint=checkpoint, callbacks=callbacks, **parameters).fit(X, labels)
    return fitted, records[0]["iteration"]


def crash_fit(checkpoint, iteration, *callbacks, **parameters):
    with pytest.raises(SimulatedCrash):
        fit_classifier(checkpoint, *callbacks, create_crash_callback(iteration), **parameters)


def assert_resumes_at(checkpoint, expected_iteration):
    resumed, first_iteration = fit_classifier(checkpoint)
    assert first_iteration == expected_iteration
    assert_array_equal(get_theta(resumed), get_theta(fit_classifier(None)[0]))


@pytest.mark.parametrize(
    "parameters",
    [{}, {"split": (2, 2, 1, 1)}, presets.PAPER, {**presets.PAPER, "method": "kronecker"}, {"random_state": None}],
)
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, parameters):
    crash_fit(checkpoint := tmp_path / "checkpoint", 15, **parameters)
    resumed, first_iteration = fit_classifier(checkpoint, **parameters)
    expected, _ = fit_classifier(None, **{**parameters, "random_state": resumed.seed_})
    assert first_iteration > 12
    assert_array_equal(get_theta(resumed), get_theta(expected))
    assert get_history_column(resumed, "loss") == get_history_column(expected, "loss")
    resumed.save(tmp_path / "model.zarr")
    assert not list(checkpoint.iterdir())


def test_resumed_line_search_over_windows_equals_uninterrupted_fit(tmp_path):
    def fit_weights(**parameters):
        parameters = {**presets.PAPER, "method": "kronecker", "max_iter": 4, **parameters}
        return get_theta(create_classifier((4,), **parameters).fit(*make_rings(300_000)))

    with dask.config.set({"dasknewton.window-bytes": 1 << 21}):
        with pytest.raises(SimulatedCrash):
            fit_weights(checkpoint=tmp_path, callbacks=[create_crash_callback(3)])
        assert_array_equal(fit_weights(checkpoint=tmp_path), fit_weights())


@pytest.mark.parametrize("change", [{"C": 5.0}, {"random_state": 1}, {"labels": np.r_[y[:-1], (y[-1] + 1) % 3]}])
def test_changed_fit_starts_at_first_iteration(tmp_path, change):
    crash_fit(tmp_path, 15)
    assert fit_classifier(tmp_path, **change)[1] == 1


@pytest.mark.parametrize("is_remote", [False, True])
def test_checkpoint_allows_one_writer(tmp_path, is_remote):
    checkpoint = f"memory://{tmp_path.name}" if is_remote else tmp_path
    with pytest.raises(FileExistsError, match="another running fit"):
        fit_classifier(checkpoint, lambda event: event.iteration > 9 and fit_classifier(checkpoint))
    assert_resumes_at(checkpoint, 10)


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch, capsys):
    write_file = Checkpoint._write_file

    def write_truncated_file(self, location, content):
        write_file(self, location, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(event):
        if event.iteration == 9:
            monkeypatch.setattr(Checkpoint, "_write_file", write_truncated_file)

    crash_fit(tmp_path, 18, fill_disk)
    assert "No space left" in capsys.readouterr().err
    monkeypatch.undo()
    assert_resumes_at(tmp_path, 7)


def test_client_killed_during_write_loses_one_interval(tmp_path):
    script = f"""
import os, signal, sys, dask
sys.path[:0] = {[str(directory) for directory in Path(__file__).parents[:3]]!r}
from test_checkpoint import Checkpoint, fit_classifier

def write_and_die(self, location, content):
    open(location, "wb", buffering=0).write(content[:10])
    os.kill(os.getpid(), signal.SIGKILL)

dask.config.set({{"dasknewton.snapshot-seconds": 0}})
fit_classifier(sys.argv[1], lambda event: event.iteration == 12 and setattr(Checkpoint, "_write_file", write_and_die))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=120).returncode == -signal.SIGKILL
    assert_resumes_at(tmp_path, 10)


def test_damaged_checkpoint_raises_error(tmp_path):
    crash_fit(tmp_path, 15)
    next(tmp_path.rglob("0.npz")).write_bytes(b"PK")
    with pytest.raises(OSError, match="damaged"):
        fit_classifier(tmp_path)
