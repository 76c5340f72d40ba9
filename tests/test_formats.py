"""Files of every format version keep opening. Never rewrite those in `tests/formats`.

Version 0.3.0 wrote the ensembles in `2`, with some rows and their predictions in `expected.json`.

Version 0.2.0 wrote the files in `1`. `trained` holds its models of `make_table()`, its checkpoints of the same fits,
and in `expected.json` its predictions, losses and final weights. Comparisons allow for the rounding of other CPUs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton import NewtonClassifier, NewtonRegressor, data, load, presets
from dasknewton.solver import LineSearch

DIRECTORY = Path(__file__).parent / "formats" / "1"
TABLE = pd.DataFrame({"size": [1.0, 2.0, np.nan, 4.0, 5.0, 6.0], "colour": ["red", "blue"] * 3})
LABELS = ["small"] * 3 + ["large"] * 3
PARAMETERS = {"hidden_layer_sizes": (3,), "split": (1, 2, 1), "max_iter": 16, "dtype": "float64", "random_state": 0}
TRAINED_FITS = {
    "classifier": (NewtonClassifier, {"max_iter": 32, "validation_fraction": 0.2, "activation": "silu"}),
    "regressor": (NewtonRegressor, {"max_iter": 32, "activation": "tanh"}),
    "line-search": (NewtonClassifier, {**presets.PAPER, "scale": True, "max_iter": 8}),
}


def make_table():
    """Return a frame with numbers, text, rare text, dates and missing values, and each fit's targets."""
    index = np.arange(240)
    size, day, colour_index = index * 37 % 41 / 4, index * 53 % 700, index * 5 % 7 % 3
    table = pd.DataFrame(
        {
            "size": np.where(index % 11 == 0, np.nan, size),
            "colour": np.where(index % 13 == 0, None, np.array(["red", "green", "blue"], object)[colour_index]),
            "shop": [f"shop {999 - row if row % 17 == 0 else row % 2}" for row in index],
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.where(index % 19 == 0, np.nan, day), "D"),
        }
    )
    price = 100 + 8 * size + 32 * colour_index + day / 8
    labels = np.array(["low", "medium", "high"])[np.digitize(price, [190, 230])]
    return table, {"classifier": labels, "regressor": price, "line-search": labels}


def create_trained_estimator(name):
    estimator_class, parameters = TRAINED_FITS[name]
    return estimator_class((6,), random_state=0, **parameters)


def predict_values(estimator, table):
    return getattr(estimator, "predict_proba", estimator.predict)(table[:24])


def get_weights(estimator):
    return np.concatenate([np.ravel(array.compute()) for array in (*estimator.coefs_, *estimator.intercepts_)])


def read_expected(name):
    return json.loads((DIRECTORY / "trained" / "expected.json").read_text())[name]


def resume_fit(estimator, checkpoint, temporary_directory, X=TABLE, y=LABELS):
    """Fit `estimator` on a copy of `checkpoint`, and return the last iteration of each round."""
    events, copy = [], shutil.copytree(DIRECTORY / checkpoint, temporary_directory / "checkpoint")
    estimator.set_params(checkpoint=copy, callbacks=[events.append]).fit(X, y)
    return [event.iteration for event in events]


def test_store_opens():
    rows = data.open_store(DIRECTORY / "store").gather()
    assert_array_equal(rows.x, np.c_[TABLE["size"], [1, 0] * 3])
    assert rows.y.tolist() == [1, 1, 1, 0, 0, 0]


def test_split_model_opens():
    model = load(DIRECTORY / "model")
    assert (model.classes_.tolist(), model.split, model.n_iter_) == (["large", "small"], (1, 2, 1), 16)
    expected = [0.5001284, 0.500128, 0.5001284, 0.5001285, 0.5001285, 0.5001344]
    assert_allclose(model.predict_proba(TABLE)[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_trained_model_predicts_as_before_and_after_saving_again(name, tmp_path):
    (table, targets), model = make_table(), load(DIRECTORY / "trained" / f"{name}-model")
    model.save(tmp_path / "model.zarr")
    for loaded in model, load(tmp_path / "model.zarr"):
        assert_allclose(predict_values(loaded, table), read_expected(name)["predictions"], rtol=1e-5, atol=1e-5)
    assert model.score(table, targets[name]) > 0.85


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_ensemble_predicts_as_before(name):
    directory = DIRECTORY.with_name("2")
    expected, model = json.loads((directory / "expected.json").read_text()), load(directory / name)
    table = pd.DataFrame(expected["rows"]).astype({"time": "datetime64[s]"})
    assert len(model.estimators_) > 1
    assert_allclose(predict_values(model, table), expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", TRAINED_FITS)
def test_resumed_checkpoint_reaches_same_weights(name, tmp_path):
    (table, targets), estimator, expected = make_table(), create_trained_estimator(name), read_expected(name)
    iterations = resume_fit(estimator, f"trained/{name}-checkpoint", tmp_path, table, targets[name])
    assert iterations == expected["resumed_iterations"]
    assert_allclose([record["loss"] for record in estimator.history_], expected["losses"], rtol=1e-3)
    assert_allclose(get_weights(estimator), expected["weights"], atol=1e-3)
    assert_allclose(predict_values(estimator, table), expected["predictions"], rtol=1e-3, atol=1e-3)


def test_checkpoint_of_split_network_resumes(tmp_path):
    estimator = NewtonClassifier(**PARAMETERS)
    assert resume_fit(estimator, "checkpoint", tmp_path) == [8, 10, 12, 14, 16]
    assert_allclose(get_weights(estimator), get_weights(load(DIRECTORY / "model")), atol=1e-9)


def test_checkpoint_of_paper_preset_resumes(tmp_path):
    resumed, uninterrupted = (NewtonClassifier(**{**presets.PAPER, **PARAMETERS, "max_iter": 5}) for _ in range(2))
    assert resume_fit(resumed, "paper-checkpoint", tmp_path) == [3, 4, 5]
    assert_allclose(resumed.predict_proba(TABLE), uninterrupted.fit(TABLE, LABELS).predict_proba(TABLE))


@pytest.mark.parametrize(("step", "first_iteration"), [("line_search", 3), (LineSearch(sample=0.2), 1)])
def test_kronecker_checkpoint_resumes_only_with_default_sample(tmp_path, step, first_iteration):
    estimator = NewtonClassifier(**{**presets.PAPER, **PARAMETERS, "method": "kronecker", "step": step, "max_iter": 5})
    assert resume_fit(estimator, "kronecker-checkpoint", tmp_path) == list(range(first_iteration, 6))
    assert (np.diff([record["objective"] for record in estimator.history_]) < 0).all()
