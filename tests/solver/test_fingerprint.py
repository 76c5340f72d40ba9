import os
import runpy
import subprocess
import sys
import threading

import dask
import pytest
from extensions import QuantileLoss
from problems import create_regressor, make_waves

from dasknewton.solver.fingerprint import compute_checkpoint_name

SCRIPT = """
import numpy as np
from dasknewton import NewtonRegressor
from dasknewton.solver import Kronecker
from dasknewton.solver.fingerprint import compute_checkpoint_name

TARGET_WEIGHTS = np.array([1.0, 2.0])

def compute_residual(z, y):
    return z - y

class CustomLoss:
    def __init__(self):
        super().__init__()
        self.tags, self.transform = {"a", "b", "c", "d"}, lambda values: 3 * values

    @staticmethod
    def get_factor():
        return 4

    def value(self, z, y):
        return sum(TARGET_WEIGHTS * compute_residual(z, y) ** 2 for kind in "ef" if kind in {"e", "f", "g", "h"})

    gradient = curvature = root = value

class CustomPreconditioner:
    exponent = 5
    summarize = prepare = apply = lambda self, *values: values[-1] ** self.exponent

settings = NewtonRegressor((4,), loss=CustomLoss(), method=Kronecker(CustomPreconditioner()))._resolve_settings()
print(compute_checkpoint_name(settings, 0, None, []))
"""


def compute_name(**parameters):
    return compute_checkpoint_name(create_regressor((4,), **parameters)._resolve_settings(), 0, None, [])


@pytest.fixture
def run_script(write_file, capsys):
    def run_as_main(source):
        runpy.run_path(write_file(source, "script.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_as_main


def test_classes_defined_in_main_give_same_name_in_new_process(run_script):
    expected_name, environment = run_script(SCRIPT), os.environ | {"PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "script.py"], env=environment, text=True) == expected_name


@pytest.mark.parametrize(
    ("old", "new"),
    [("2.0]", "3.0]"), ("z - y", "y - z"), ('"d"', '"x"'), ("3 *", "6 *"), ("return 4", "return 7"), ("= 5", "= 8")],
)
def test_name_depends_on_code_and_constants(run_script, old, new):
    assert run_script(SCRIPT.replace(old, new)) != run_script(SCRIPT)


@pytest.mark.parametrize(
    ("key", "changes_name"), [("fused-weights", True), ("window-bytes", True), ("fan-in", False), ("hold-bytes", False)]
)
def test_name_depends_on_dask_settings_that_change_model(key, changes_name):
    default_name = compute_name()
    with dask.config.set({f"dasknewton.{key}": 2}):
        assert (compute_name(max_time=5) != default_name) == changes_name


def test_checkpoint_of_loss_that_compares_equal_is_not_resumed(tmp_path):
    def get_first_iteration(quantile):
        records = []
        callbacks = [lambda event: records.extend(event.records)]
        estimator = create_regressor((4,), loss=QuantileLoss(quantile), max_iter=8, callbacks=callbacks)
        with dask.config.set({"dasknewton.snapshot-seconds": 0}):
            estimator.set_params(checkpoint=tmp_path).fit(*make_waves(100))
        return records[0]["iteration"]

    assert list(map(get_first_iteration, (0.1, 0.9, 0.1))) == [1, 1, 8]


def test_unpicklable_loss_is_rejected():
    with pytest.raises(ValueError, match=r"checkpoint needs parameters that can be pickled.*QuantileLoss"):
        compute_name(loss=QuantileLoss(threading.Lock()))
