"""Irregular data, from its container to a fitted model."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import sparse

from dasknewton import NewtonClassifier, NewtonRegressor
from dasknewton.data import ReadOptions, as_source, convert, write_store

RNG = np.random.default_rng(0)
ROW_COUNT, TRAIN, TEST = 3000, slice(2000), slice(2000, None)
X = RNG.normal(size=(ROW_COUNT, 4))
Y = np.where(X[:, 0] + X[:, 1] * X[:, 2] > 0, "yes", "no")
UNIFORM = RNG.random(ROW_COUNT)
FRAME = pd.DataFrame(X, columns=list("abcd"))


def build_classifier(**settings):
    return NewtonClassifier(hidden_layer_sizes=(32,), random_state=0, **settings)


def get_weights(model):
    return np.concatenate([part.ravel() for layer in model.model_.members[0].read_layers() for part in layer])


def write_csv_store(frame, directory):
    frame.assign(y=Y).to_csv(directory / "rows.csv", index=False)
    convert(directory / "rows.csv", directory / "store", ReadOptions(label="y"))
    return (directory / "store",)


CONTAINERS = {
    "float32": lambda _: (X.astype(np.float32), Y),
    "pandas": lambda _: (FRAME, pd.Series(Y, dtype="category")),
    "dask array": lambda _: (da.from_array(X, ((700, 0, 2300), (1, 3))), da.from_array(Y, 999)),
    "dask frame": lambda _: (dd.from_pandas(FRAME, 4), dd.from_pandas(pd.Series(Y), 3)),
    "zarr": lambda directory: (zarr.create_array(directory / "x", data=X, chunks=(500, 2)), Y),
    "store": lambda directory: (write_store(as_source(X, Y, task="classification"), directory / "store"),),
    "csv": lambda directory: write_csv_store(FRAME, directory),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_same_data_gives_the_same_model(container, tmp_path):
    expected = build_classifier(max_iter=10).fit(X, Y)
    model = build_classifier(max_iter=10).fit(*CONTAINERS[container](tmp_path))
    assert_array_equal(get_weights(model), get_weights(expected))
    assert_array_equal(model.predict(X), expected.predict(X))


def test_a_mixed_table_gives_the_same_model_from_a_file_and_on_a_cluster(tmp_path, client):
    frame = FRAME.assign(
        b=1e12 + FRAME.b,
        d=FRAME.d.where(UNIFORM > 0.2),
        town=np.where(UNIFORM < 0.1, None, np.where(X[:, 0] > 0, "Oslo", "Lima")),
        day=pd.date_range("2020-01-01", periods=ROW_COUNT, freq="h"),
        member=UNIFORM < 0.5,
        id=[f"u{i}" for i in range(ROW_COUNT)],
    )
    expected = get_weights(build_classifier(max_iter=5).fit(frame, Y))
    for data in (write_csv_store(frame, tmp_path), (dd.from_pandas(frame, 3), Y)):
        assert_array_equal(get_weights(build_classifier(max_iter=5).fit(*data)), expected)


IRREGULAR_FRAMES = {
    "outliers": FRAME.assign(a=np.where(UNIFORM < 0.01, 1e9 * X[:, 0], X[:, 0])),
    "sentinel": FRAME.assign(a=np.where(UNIFORM < 0.04, -999, X[:, 0]), d=np.where(UNIFORM < 0.6, -999, X[:, 3])),
    "offset": FRAME + 1e12,
    "constant": FRAME.assign(one=1.0, nothing=np.nan, word="same"),
    "identifiers": FRAME.assign(id=[f"u{i}" for i in range(ROW_COUNT)], number=np.arange(ROW_COUNT)),
    "unseen category": FRAME.assign(
        town=np.where(np.arange(ROW_COUNT) < 2000, np.where(UNIFORM < 0.5, "Oslo", "Lima"), "Rome")
    ),
    "missing": FRAME.assign(a=FRAME.a.where(UNIFORM > 0.03), d=FRAME.d.where(UNIFORM < 0.5)),
}


@pytest.mark.parametrize("kind", IRREGULAR_FRAMES)
def test_irregular_columns_keep_accuracy(kind):
    frame = IRREGULAR_FRAMES[kind]
    assert build_classifier().fit(frame[TRAIN], Y[TRAIN]).score(frame[TEST], Y[TEST]) > 0.94


def test_categories_and_missingness_are_learnt_from():
    town = RNG.choice(["Lima", "Oslo", "Rome"], ROW_COUNT)
    frame = pd.DataFrame({"town": town, "size": np.where(UNIFORM < 0.3, np.nan, X[:, 0])})
    target = 5e6 * (town == "Oslo") + 3e6 * (UNIFORM < 0.3)
    model = NewtonRegressor(hidden_layer_sizes=(32,), random_state=0).fit(frame[TRAIN], target[TRAIN])
    assert model.score(frame[TEST][["size", "town"]], target[TEST]) > 0.99


def test_sparse_data_trains():
    noise = sparse.random(ROW_COUNT, 600, 0.005, random_state=np.random.default_rng(0))
    wide = sparse.hstack([X[:, :1], noise], format="csr")
    model = NewtonClassifier(hidden_layer_sizes=(4,), max_iter=40, random_state=0).fit(wide[TRAIN], X[TRAIN, 0] > 0)
    assert model.score(wide[TEST], X[TEST, 0] > 0) > 0.9


@pytest.mark.parametrize("container", ["pandas", "source", "dask"])
def test_predict_names_a_column_in_another_unit(container):
    model, scaled = build_classifier(max_iter=2).fit(FRAME[:200], Y[:200]), FRAME.assign(c=1000 * FRAME.c)
    with pytest.warns(UserWarning, match="column 'c' are outside its training range"):
        if container == "dask":
            model.predict(dd.from_pandas(scaled, 2)).compute()
        else:
            model.predict(scaled if container == "pandas" else as_source(scaled, Y, task="classification"))
