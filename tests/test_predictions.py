import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton import NewtonClassifier, predictions
from dasknewton.data import as_source, read_features

RNG = np.random.default_rng(0)
X = pd.DataFrame({"mass": RNG.uniform(1, 2, 300), "angle": RNG.normal(size=300)})
Y = pd.Series(np.where(X.mass + X.angle > 1.5, "yes", "no"), name="label")


def fit_classifier(y=Y):
    return NewtonClassifier((8,), max_iter=10, random_state=0, verbose=False).fit(X, y)


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier()


def test_records_predict_as_a_frame(classifier):
    expected = classifier.predict_proba(X[:3])
    assert_allclose(classifier.predict_proba(X[:3].to_dict("records")), expected)
    assert_allclose(classifier.predict_proba(X.iloc[0].to_dict()), expected[:1])


def test_outputs_are_computed_in_batches_of_bounded_size(classifier, monkeypatch):
    expected, batch_sizes = classifier.predict(X), []

    def decode_labels(model, outputs):
        batch_sizes.append(len(outputs))
        return predictions.decode_labels(model, outputs)

    monkeypatch.setattr(predictions, "_MAX_OUTPUT_BYTES", 2 * 8 * 64)
    for data in (X, as_source(X, Y, task="classification"), da.from_array(X.to_numpy())):
        assert_array_equal(np.asarray(predictions.predict(classifier.model_, data, decode_labels)), expected)
    assert max(batch_sizes) == 64


def test_lazy_text_predictions_are_written_to_parquet(classifier, tmp_path):
    classifier.predict(dd.from_pandas(X, 2)).to_frame().to_parquet(tmp_path / "output")
    assert pd.read_parquet(tmp_path / "output")["label"].tolist() == classifier.predict(X).tolist()


def test_lazy_masked_features_are_missing(classifier):
    masked = da.ma.masked_greater(da.from_array(X.to_numpy(), (100, 1)), 1.9)
    assert_allclose(classifier.predict_proba(masked).compute(), classifier.predict_proba(X.mask(X > 1.9)), atol=1e-6)


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda frame: as_source(frame, Y, task="classification")])
def test_predict_names_a_column_in_other_units(classifier, convert):
    with warnings.catch_warnings(action="error"):
        classifier.predict(convert(X))
    with pytest.warns(UserWarning, match="'mass'"):
        classifier.predict(convert(X.assign(mass=1000 * X.mass)))


def test_drift_monitor_samples_all_batches_evenly(classifier):
    monitor, x = predictions.DriftMonitor(classifier.model_), read_features(X, classifier.model_.schema)
    for factor in [1000] * 4 + [1] * 16:
        monitor.update(x * [factor, 1])
    with warnings.catch_warnings(action="error"):
        monitor.warn()
    monitor.update(np.tile(x * [1000, 1], (60, 1)))
    with pytest.warns(UserWarning, match="'mass'"):
        monitor.warn()


def test_score_keeps_rows_aligned_after_a_shuffle(classifier):
    table = X.assign(label=Y, key=RNG.permutation(300), day=np.arange(300) % 7)
    left, right = dd.from_pandas(table.drop(columns="angle"), 4), dd.from_pandas(table[["key", "angle"]], 3)
    for lazy in (left.merge(right, on="key"), dd.from_pandas(table, 5).set_index("day")):
        assert classifier.score(lazy[list(X)], lazy.label) == np.mean(classifier.predict(X) == Y)


@pytest.mark.parametrize(
    "y",
    [(Y == "yes").astype(object), Y.to_numpy(np.dtypes.StringDType()), np.where(Y == "yes", 2.5, -0.5)],
    ids=["object", "StringDType", "fractional"],
)
def test_score_accepts_every_label_dtype_of_fit(y):
    fitted = fit_classifier(y)
    assert fitted.score(X, y) == np.mean([actual == expected for actual, expected in zip(fitted.predict(X), y)]) > 0.9


def test_score_counts_an_unknown_label_as_incorrect(classifier):
    is_correct, weights = classifier.predict(X) == Y, RNG.random(300)
    assert classifier.score(X, Y + ".") == is_correct.mean()
    expected = np.average(is_correct & (Y == "yes"), weights=weights)
    assert classifier.score(X, Y.replace("no", "maybe"), weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [(Y.where(Y.index > 0), "row 0 is missing"), (Y == "yes", "False, True are not among"), (None, "requires y")],
)
def test_score_rejects_invalid_labels(classifier, y, message):
    with pytest.raises(ValueError, match=message):
        classifier.score(X, y)
