"""Fitted ensembles: their members, copies and exports."""

import pickle

import numpy as np
import pandas as pd
import pytest
from encoding_helpers import run_onnx
from numpy.testing import assert_allclose, assert_array_equal
from problems import create_ensemble, make_table

from dasknewton import NewtonClassifier, NewtonRegressor, linearize, load
from dasknewton.encoding.transformers import TargetEncoding
from dasknewton.model.export import to_onnx

TABLE, TARGET = make_table()
TABLE.loc[:2, "shop"] = ["private one", "private two", "private two"]
LABELS = {
    "binary": np.median(TARGET) < TARGET,
    "multiclass": np.array(["low", "medium", "high"])[np.digitize(TARGET, np.quantile(TARGET, [0.3, 0.7]))],
    "regression": TARGET,
}


@pytest.fixture(scope="module", params=LABELS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(task):
    return create_ensemble(NewtonRegressor if task == "regression" else NewtonClassifier).fit(TABLE, LABELS[task])


def predict_values(estimator, table=TABLE):
    return getattr(estimator, "predict_proba", estimator.predict)(table)


def test_prediction_is_weighted_mean_of_members(fitted):
    weights, predictions = fitted.estimator_weights_, np.array(list(map(predict_values, fitted.estimators_)))
    assert len(weights) > 1 and weights.sum() == pytest.approx(1) and fitted.oof_score_ > 0.5
    expected = np.tensordot(weights, predictions, 1)
    assert_allclose(predict_values(fitted), expected, rtol=1e-4, atol=1e-4)
    assert_allclose(predict_values(fitted, TABLE[:1]), expected[:1], rtol=1e-4, atol=1e-4)


def test_copies_predict_equally_and_hold_no_rare_value_or_fold_statistics(fitted, tmp_path):
    fitted.save(tmp_path / "model.zarr")
    loaded, pickled = load(tmp_path / "model.zarr"), pickle.dumps(fitted)
    for copy in loaded, pickle.loads(pickled):
        assert_array_equal(predict_values(copy), predict_values(fitted))
        assert (copy.oof_score_, copy.history_) == (fitted.oof_score_, fitted.history_)
    for content in pickled, (tmp_path / "model.zarr" / "zarr.json").read_bytes():
        assert b"shop 7" in content and b"private" not in content
    encoders = [member.preprocessor.encoder for member in pickle.loads(pickled).model_.members]
    tables = [item.fold_tables for encoder in encoders for item in encoder.transformers if type(item) is TargetEncoding]
    assert tables and all(table is None for table in tables)


def test_export_matches_predict(fitted):
    table = make_table(100, seed=1)[0]
    inputs = table.assign(time=(table["time"] - pd.Timestamp(0)).dt.total_seconds())
    *_, values = run_onnx(to_onnx(fitted.model_), inputs)
    assert_allclose(values.squeeze(), predict_values(fitted, table), rtol=1e-4, atol=1e-4)


def test_weights_and_derivatives_belong_to_members(fitted, task):
    with pytest.raises(AttributeError, match="estimators_"):
        _ = fitted.coefs_
    with pytest.raises(ValueError, match="estimators_"):
        linearize(fitted, TABLE, LABELS[task])
    member = fitted.estimators_[-1]
    point = linearize(member, TABLE, LABELS[task])
    assert point.gradient.size == sum(array.size for array in (*member.coefs_, *member.intercepts_))
    assert point.value < linearize(member, TABLE, LABELS[task][::-1]).value
