import json
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_classifier, create_regressor, make_rings, make_waves

from dasknewton import load, presets
from dasknewton.model.weights import ZarrWeightStore

X, y = make_rings(300)


@pytest.fixture(scope="module")
def fitted():
    parameters = {
        **presets.PAPER,
        "split": (2, (3, 7), 1),
        "class_weight": {"a": 2.0},
        "max_iter": 3,
        "callbacks": [id],
    }
    return create_classifier((10,), **parameters).fit(X, np.array(["a", "b", "c"])[y])


def test_saving_loaded_model_to_same_path_preserves_it(fitted, tmp_path):
    fitted.save(path := tmp_path / "model.zarr")
    load(path).save(path)
    loaded = load(path)
    assert_array_equal(loaded.predict_proba(X), fitted.predict_proba(X))
    assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert loaded.get_params() == {**fitted.get_params(), "callbacks": None}
    assert (loaded.history_, loaded.stop_reason_, loaded.C_) == (fitted.history_, fitted.stop_reason_, fitted.C_)
    assert [w.chunks for w in loaded.coefs_] == [((2, 2), (3, 7)), ((3, 7), (3,))]
    assert json.loads((path / "zarr.json").read_text())["attributes"]["version"] == 2


def test_regressor_preserves_target_scale(tmp_path):
    features, target = make_waves(200)
    model = create_regressor((8,), max_iter=5, C=np.inf).fit(features, 1e9 + 1e3 * target)
    model.save(tmp_path / "model.zarr")
    assert_array_equal(load(tmp_path / "model.zarr").predict(features), model.predict(features))
    assert np.inf == load(tmp_path / "model.zarr").C_


def test_unrelated_directory_is_not_replaced(fitted, tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(FileExistsError, match="not a dasknewton model"):
        fitted.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "unrelated"


def test_missing_chunk_raises_error(fitted, tmp_path):
    fitted.save(tmp_path / "model.zarr")
    (tmp_path / "model.zarr/weights-0-1-0/c/0/0").unlink()
    with pytest.raises(OSError, match="weights-0-1-0"):
        load(tmp_path / "model.zarr")


def test_model_in_weight_store_equals_model_in_memory(tmp_path):
    def fit_classifier():
        return create_classifier((10, 10), split=(2, 2, 2, 1), max_iter=5).fit(X, y)

    expected = fit_classifier()
    with dask.config.set({"dasknewton.model-bytes": 1}):
        stored = fit_classifier()
        assert isinstance(stored.model_.members[0].weights, ZarrWeightStore)
        pickled = pickle.dumps(stored)
        stored.save(tmp_path / "model.zarr")
        load(tmp_path / "model.zarr").save(tmp_path / "model.zarr")
        for model in stored, load(tmp_path / "model.zarr"), pickle.loads(pickled):
            assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)
            assert_array_equal(model.predict(da.from_array(X, chunks=100)), expected.predict(X))
            assert_array_equal(model.coefs_[1], expected.coefs_[1])
