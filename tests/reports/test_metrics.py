import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from dasknewton.reports.metrics import ClassificationEvaluation, RegressionEvaluation


def evaluate_probabilities(probabilities, targets, weights=None, batch_size=7):
    def map_batches(function):
        batches = (slice(start, start + batch_size) for start in range(0, len(targets), batch_size))
        return [
            function(probabilities[rows], targets[rows], weights if weights is None else weights[rows])
            for rows in batches
        ]

    return ClassificationEvaluation.from_batches("a.csv", map_batches, np.arange(probabilities.shape[1]))


@given(st.integers(0, 1000), st.integers(2, 4), st.sampled_from([None, 1e-6, 1, 1e6]))
def test_classification_metrics_match_scikit_learn(seed, class_count, weight_scale):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, (60, class_count))  # few distinct values, so there are many ties
    probabilities, y = counts / counts.sum(axis=1, keepdims=True), np.arange(60) % class_count
    weights = weight_scale and weight_scale * rng.random(60)
    scores, predictions = probabilities[:, 1] if class_count == 2 else probabilities, probabilities.argmax(axis=1)
    assert evaluate_probabilities(probabilities, y, weights).metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predictions, sample_weight=weights),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, predictions, sample_weight=weights),
            "log_loss": metrics.log_loss(y, probabilities, sample_weight=weights),
            "auc": metrics.roc_auc_score(y, scores, sample_weight=weights, multi_class="ovr"),
        }
    )


@given(st.integers(0, 1000), st.integers(1, 3))
def test_regression_metrics_match_scikit_learn(seed, target_count):
    rng = np.random.default_rng(seed)
    (predictions, y), weights = rng.normal(size=(2, 40, target_count)), rng.random(40)
    assert RegressionEvaluation("rows", predictions, y, weights).metrics == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(y, predictions, sample_weight=weights),
            "r2": metrics.r2_score(y, predictions, sample_weight=weights),
            "rmse": metrics.mean_squared_error(y, predictions, sample_weight=weights) ** 0.5,
        }
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_negative_weight_cancels_an_identical_row(class_count):
    probabilities, y = np.random.default_rng(0).dirichlet(np.ones(class_count), 10), np.arange(10) % class_count
    rows, weights = [*range(10), 9], np.array([*[1.0] * 9, 2, -2])
    expected = evaluate_probabilities(probabilities[:9], y[:9]).metrics
    assert evaluate_probabilities(probabilities[rows], y[rows], weights).metrics == pytest.approx(expected)


def test_macro_auc_excludes_absent_classes():
    probabilities, y = np.random.default_rng(0).dirichlet(np.ones(4), 30), 2 * (np.arange(30) % 2)
    expected = np.mean([metrics.roc_auc_score(y == index, probabilities[:, index]) for index in (0, 2)])
    assert evaluate_probabilities(probabilities, y).metrics["auc"] == pytest.approx(expected)


@pytest.mark.parametrize("class_count", [2, 3])
def test_auc_of_one_class_is_undefined(class_count):
    evaluation = evaluate_probabilities(np.eye(class_count)[:2], np.array([0, 0]), np.array([0.1, 0.1]))
    assert evaluation.to_json().items() >= {"rows": "a.csv", "n_rows": 2, "accuracy": 0.5, "auc": None}.items()
    assert evaluation.format_metrics()["AUC"] == "undefined"


def test_r2_of_a_constant_target_is_undefined():
    assert RegressionEvaluation("rows", np.zeros((7, 1)), np.full((7, 1), 0.1), None).metrics["r2"] is None


def test_zero_total_weight_is_rejected():
    with pytest.raises(ValueError, match="total sample weight must be > 0, got 0"):
        RegressionEvaluation("rows", np.zeros((2, 1)), np.ones((2, 1)), np.zeros(2)).to_json()


def test_confusion_matrix_is_weighted():
    evaluation = evaluate_probabilities(np.eye(3)[[0, 1, 1]], np.array([0, 0, 1]), np.array([3.0, 1, 1]))
    expected = [[0.75, 0.25, 0], [0, 1, 0], [np.nan] * 3]
    np.testing.assert_allclose(evaluation.compute_confusion_matrix(np.arange(3)), expected)
