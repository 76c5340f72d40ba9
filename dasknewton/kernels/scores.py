"""Weighted scores. Weights may be negative, as event weights are, which scikit-learn's metrics do not accept."""

import numpy as np


def compute_roc_curve(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the false and true positive rates at every distinct score, or None unless both classes have weight."""
    order = np.argsort(scores)[::-1]
    is_last = np.concatenate([np.diff(scores[order]) != 0, [True]])
    false_positives, true_positives = (
        np.concatenate([[0.0], np.cumsum((weights * mask)[order])[is_last]]) for mask in (~is_positive, is_positive)
    )
    if not (false_positives[-1] > 0 and true_positives[-1] > 0):
        return None
    return false_positives / false_positives[-1], true_positives / true_positives[-1]


def compute_auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the area under the ROC curve of (rows,) arrays, or NaN unless both classes have weight."""
    curve = compute_roc_curve(is_positive, scores, weights)
    return float(np.trapezoid(curve[1], curve[0])) if curve else np.nan


def compute_accuracy(expected: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted fraction of equal entries of two (rows,) arrays of class indices."""
    return float(weights @ (expected == predicted) / weights.sum())


def compute_r2(expected: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean R² of (rows, targets) arrays, or NaN if a target is constant."""
    is_constant = (expected[weights != 0] == expected[np.argmax(np.abs(weights))]).all(axis=0)
    variation = weights @ (expected - weights @ expected / weights.sum()) ** 2
    if is_constant.any() or not (variation > 0).all():
        return np.nan
    return float(np.mean(1 - weights @ (predicted - expected) ** 2 / variation))
