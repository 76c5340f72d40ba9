import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
from encoding_helpers import run_onnx
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from dasknewton import NewtonClassifier, NewtonRegressor
from dasknewton.model.export import to_onnx

SMALL_NETWORK = {"hidden_layer_sizes": (8, 6), "max_iter": 10, "random_state": 0}
CITIES = ["Oslo      ", " Lima", "Pune\t", "New  York", unicodedata.normalize("NFD", "Málaga"), "Köln"]


def read_metadata(model):
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}


def convert_dates(table):
    return table.assign(time=(table["time"] - pd.Timestamp(0)).dt.total_seconds())


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("classes", "parameters"),
    [
        ([False, True], {"activation": "silu"}),
        ([-1, 1], {"activation": "tanh", "loss": "squared_error"}),
        (["a", "b", "é"], {"activation": "relu", "scale": False}),
        ([2.0, 5.0, 9.0], {"activation": "logistic", "dtype": "float64", "split": (2, 2, 1, 1)}),
    ],
)
def test_classifier_matches_predict(x, classes, parameters):
    y = np.array(classes)[x[:, : len(classes)].argmax(axis=1)]
    classifier = NewtonClassifier(**SMALL_NETWORK, **parameters).fit(x, y)
    x[0], x[1, 2] = 30, np.nan
    model = to_onnx(classifier.model_)
    labels, probabilities = run_onnx(model, {"X": x})
    assert_allclose(probabilities, classifier.predict_proba(x), rtol=0, atol=1e-5)
    assert labels.tolist() == classifier.predict(x).tolist()
    assert read_metadata(model)["classes"] == classes


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_regressor_with_several_targets_matches_predict(x, loss):
    y = np.exp(x[:, :2].astype(float)) * [1, 1e4] + (0 if loss == "poisson" else [0, 1e12])
    regressor = NewtonRegressor(**SMALL_NETWORK, loss=loss).fit(x, y)
    (predictions,) = run_onnx(to_onnx(regressor.model_), {"X": x})
    assert (np.abs(predictions - regressor.predict(x)) < 1e-4 * y.std(axis=0)).all()


def test_sparse_model_takes_dense_rows(x):
    x[x < 0.5] = 0
    classifier = NewtonClassifier(**SMALL_NETWORK).fit(sparse.csr_matrix(x), x[:, 0] > 0)
    _, probabilities = run_onnx(to_onnx(classifier.model_), {"X": x})
    assert_allclose(probabilities, classifier.predict_proba(sparse.csr_matrix(x)), rtol=0, atol=1e-5)


def test_output_keeps_its_name_when_a_numeric_feature_has_that_name(x):
    regressor = NewtonRegressor(**SMALL_NETWORK).fit(pd.DataFrame(x, columns=["prediction", "X", "c", "d"]), x[:, 0])
    assert [output.name for output in to_onnx(regressor.model_).graph.output] == ["prediction"]


@pytest.fixture(scope="module")
def table_model():
    """A training table with every kind of column, a classifier fitted on it, and its export."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(600, 4))
    table = pd.DataFrame(
        {
            "label": np.where(x[:, 1] > 1, np.nan, x[:, 0]),  # The name of an output.
            "sentinel": np.where(x[:, 2] > 0.5, -999, x[:, 1]),
            "declared": np.where(x[:, 3] > 1, 2, x[:, 2]),
            "large offset": 1e12 + x[:, 3],
            "flag": x[:, 0] > 0,
            "time": pd.to_datetime(rng.integers(16e8, 17e8, 600), unit="s"),
            "city": rng.choice([*CITIES, "?", None], 600),
            "size": pd.Categorical(rng.choice([1.0, 2.5, 4.0], 600)),
            "shop": [f"shop {index}" for index in rng.integers(0, 60, 600)],
            "id": [f"row {index}" for index in range(600)],
        }
    )
    y = table["city"].isin(CITIES[::2]) ^ (x[:, 3] > 0)
    classifier = NewtonClassifier(**SMALL_NETWORK, missing_values=[2, "?"]).fit(table, y)
    return table, classifier, to_onnx(classifier.model_)


def test_training_table_matches_predict(table_model):
    table, classifier, model = table_model
    assert_allclose(run_onnx(model, convert_dates(table))[1], classifier.predict_proba(table), rtol=0, atol=1e-5)
    assert read_metadata(model)["columns"] == list(table.columns)


NUMBERS = st.floats(allow_infinity=False, width=32) | st.floats(-4, 4) | st.sampled_from([-999.0, 2.0, np.nan])
PADDING = st.text(" ", max_size=12)
CITY = st.sampled_from([*map(str.strip, CITIES), "Riga", "?", "NA", ""])
UNICODE_CITY = st.builds(unicodedata.normalize, st.sampled_from(["NFC", "NFD"]), CITY)
ROW = st.fixed_dictionaries(
    {
        "label": NUMBERS,
        "sentinel": NUMBERS,
        "declared": NUMBERS.map(lambda value: float(np.float32(value))),
        "large offset": NUMBERS.map(lambda value: 1e12 + value),
        "time": st.integers(-(10**9), 4 * 10**9).map(lambda seconds: pd.Timestamp(seconds, unit="s")),
        "city": st.tuples(PADDING, UNICODE_CITY, PADDING).map("".join),
        "shop": st.integers(0, 80).map("shop {}".format),
    }
)


@seed(0)
@settings(max_examples=30, deadline=None, database=None)
@given(rows=st.lists(ROW, min_size=1, max_size=8))
def test_arbitrary_rows_match_predict(table_model, rows):
    table, classifier, model = table_model
    table = table[: len(rows)].assign(**pd.DataFrame(rows))
    assert_allclose(run_onnx(model, convert_dates(table))[1], classifier.predict_proba(table), rtol=0, atol=1e-4)
