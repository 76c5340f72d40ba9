"""Weighted test metrics, in memory that is linear in the rows and independent of the number of classes.

Weights may be negative, as event weights are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dasknewton.kernels.scores import compute_accuracy, compute_auc, compute_r2, compute_roc_curve

MIN_PROBABILITY = 1e-15
METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "mae": "MAE",
    "r2": "R2",
    "rmse": "RMSE",
}

#: A function of one batch's model outputs (n, K), targets and sample weights (n,) or None.
type BatchFunction = Callable[[np.ndarray, np.ndarray, np.ndarray | None], Any]
#: Applies a `BatchFunction` to every batch of a data set, and returns the results in order.
type BatchMapper = Callable[[BatchFunction], list[Any]]


@dataclass(frozen=True)
class Evaluation:
    """The predictions and targets of the rows that `name` describes."""

    name: str
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None

    @cached_property
    def normalized_weights(self) -> np.ndarray:
        """The sample weights (n,), scaled to sum to 1."""
        weights = np.ones(len(self.targets)) if self.weights is None else self.weights
        if not (total := weights.sum()) > 0:
            raise ValueError(f"cannot score {self.name}: the total sample weight must be > 0, got {total:g}")
        return weights / total

    @property
    def caption(self) -> str:
        return f"{self.name} ({len(self.targets):,} rows{'' if self.weights is None else ', weighted'})"

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """Metrics by key, the primary one last. A metric that is undefined on these rows is None."""
        return {key: value if np.isfinite(value) else None for key, value in self._compute_metrics().items()}

    def _compute_metrics(self) -> dict[str, float]:
        raise NotImplementedError

    def format_metrics(self) -> dict[str, str]:
        """Return the metrics for display, such as {"AUC": "0.8123"}."""
        formats = {key: "#.5g" if key in ("mae", "rmse") else ".4f" for key in self.metrics}
        return {
            METRIC_TITLES[key]: "undefined" if value is None else format(value, formats[key]).rstrip(".")
            for key, value in self.metrics.items()
        }

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.name, "n_rows": len(self.targets), "weighted": self.weights is not None, **self.metrics}


class RegressionEvaluation(Evaluation):
    """`predictions` and `targets` have the shape (n, k)."""

    @classmethod
    def from_batches(cls, name: str, map_batches: BatchMapper) -> Self:
        return cls(name, *_concatenate_fields(map_batches(lambda *arrays: arrays)))

    def _compute_metrics(self) -> dict[str, float]:
        weights, errors = self.normalized_weights, self.predictions.astype(np.float64) - self.targets
        squared_errors = weights @ errors**2
        return {
            "mae": float(np.mean(weights @ np.abs(errors))),
            "r2": compute_r2(self.targets, self.predictions, weights),
            "rmse": float(np.sqrt(squared_errors.mean())) if squared_errors.mean() >= 0 else np.nan,
        }


@dataclass(frozen=True)
class ClassificationEvaluation(Evaluation):
    """`predictions` and `targets` are indices (n,) into `classes`.

    Two probabilities are stored for each row: that of its target class and that of `classes[-1]`.
    """

    target_probabilities: np.ndarray
    positive_probabilities: np.ndarray
    classes: np.ndarray
    macro_auc: float  # NaN for two classes

    @classmethod
    def from_batches(cls, name: str, map_batches: BatchMapper, classes: np.ndarray) -> Self:
        predictions, targets, weights, scores, positive_scores = _concatenate_fields(map_batches(_reduce_probabilities))
        auc = _compute_macro_auc(map_batches, scores, targets, weights, len(classes)) if len(classes) > 2 else np.nan
        return cls(name, predictions, targets, weights, scores, positive_scores, classes, auc)

    @cached_property
    def class_fractions(self) -> np.ndarray:
        """Each class's fraction (K,) of the total weight."""
        return np.bincount(self.targets, self.normalized_weights, len(self.classes))

    @cached_property
    def roc_curve(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The false and true positive rates of two classes, or None if they are undefined."""
        if len(self.classes) != 2:
            return None
        return compute_roc_curve(self.targets == 1, self.positive_probabilities, self.normalized_weights)

    def compute_confusion_matrix(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the fraction of each true class (rows) that is predicted as each class (columns)."""
        matrix = np.full((len(class_indices), len(class_indices)), np.nan)
        for matrix_row, class_index in zip(matrix, class_indices):
            is_member = self.targets == class_index
            totals = np.bincount(self.predictions[is_member], self.normalized_weights[is_member], len(self.classes))
            if totals.sum() > 0:
                matrix_row[:] = totals[class_indices] / totals.sum()
        return matrix

    def _compute_metrics(self) -> dict[str, float]:
        weights, is_present = self.normalized_weights, self.class_fractions > 0
        correct_fractions = np.bincount(self.targets, weights * (self.predictions == self.targets), len(self.classes))
        metrics = {
            "log_loss": float(-weights @ np.log(np.maximum(self.target_probabilities, MIN_PROBABILITY))),
            "balanced_accuracy": float(np.mean(correct_fractions[is_present] / self.class_fractions[is_present])),
        }
        accuracy = compute_accuracy(self.targets, self.predictions, weights)
        if len(self.classes) != 2:
            return metrics | {"auc": self.macro_auc, "accuracy": accuracy}
        auc = compute_auc(self.targets == 1, self.positive_probabilities, weights)
        return metrics | {"accuracy": accuracy, "auc": auc}


def _concatenate_fields(batches: list[tuple[Any, ...]]) -> list[Any]:
    return [None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*batches)]


def _reduce_probabilities(probabilities: np.ndarray, targets: np.ndarray, weights: Any) -> tuple[Any, ...]:
    target_probabilities = probabilities[np.arange(len(targets)), targets]
    return probabilities.argmax(axis=1), targets, weights, target_probabilities, probabilities[:, -1].copy()


def _compute_macro_auc(
    map_batches: BatchMapper, target_probabilities: np.ndarray, targets: np.ndarray, weights: Any, class_count: int
) -> float:
    """Return the exact mean one-versus-rest AUC of the classes that are present, from a second pass over the rows."""
    weights = np.ones(len(targets)) if weights is None else weights
    positive_totals = np.bincount(targets, weights, class_count)
    negative_totals = positive_totals.sum() - positive_totals
    is_defined = (positive_totals > 0) & (negative_totals > 0)
    if not is_defined.any():
        return np.nan
    order = np.lexsort((target_probabilities, targets))
    class_rows = np.split(order, np.searchsorted(targets[order], np.arange(1, class_count)))
    positives = [
        (target_probabilities[rows], np.append(np.cumsum(weights[rows][::-1])[::-1], 0)) for rows in class_rows
    ]
    concordant = np.sum(map_batches(partial(_sum_concordant_pairs, positives)), axis=0)
    return float(np.mean(concordant[is_defined] / (positive_totals * negative_totals)[is_defined]))


def _sum_concordant_pairs(
    positives: list[tuple[np.ndarray, np.ndarray]], probabilities: np.ndarray, targets: np.ndarray, weights: Any
) -> np.ndarray:
    """Return, for each class, the weight of the pairs in which a positive row outranks a negative row of this batch.

    `positives[c]` holds the sorted scores (m,) of all rows of class c, and their weight (m + 1,) from each index on.
    A tie counts as half a pair.
    """
    weights, totals = np.ones(len(targets)) if weights is None else weights, np.zeros(len(positives))
    for class_index, ((scores, tail_weights), column) in enumerate(zip(positives, probabilities.T)):
        first_equal, first_greater = scores.searchsorted(column, "left"), scores.searchsorted(column, "right")
        outranking_weights = (tail_weights[first_equal] + tail_weights[first_greater]) / 2
        totals[class_index] = np.sum(weights * outranking_weights, where=targets != class_index)
    return totals
