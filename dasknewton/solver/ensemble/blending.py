"""The weights of an ensemble's members, and its out-of-fold score, from their predictions on the validation folds."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from dasknewton.kernels import scores
from dasknewton.kernels.losses import LINKS
from dasknewton.model import Member
from dasknewton.solver.ensemble.problem import EnsembleProblem

_PRIOR_STRENGTH = 6.0  # the pseudo-count of the Dirichlet prior on the types' weights
_MIN_PREDICTION = 1e-30


class Blend(NamedTuple):
    members: list[Member]  # by type
    member_weights: list[float]
    type_weights: np.ndarray
    score: float  # of predicting each validation fold with the members that were not trained on it


def blend_members(problem: EnsembleProblem, members_by_type: dict[int, list[Member]]) -> Blend:
    """Weight the types on the folds that all of them validate on. The members of a type share its weight equally."""
    fold_sets = [{member.fold_index for member in members} for members in members_by_type.values()]
    fold_indices = sorted(set.intersection(*fold_sets))
    y, w = problem.get_fold_labels(fold_indices)
    results = [_predict_folds(problem, *item, fold_indices, y, w) for item in members_by_type.items()]
    members, predictions = [members for members, _ in results], np.stack([values for _, values in results])
    weights = fit_type_weights(_build_negative_log_likelihood(problem, predictions, y, w), len(members))
    type_weights = np.zeros(len(problem.types))
    type_weights[list(members_by_type)] = weights
    return Blend(
        [member for type_members in members for member in type_members],
        [weight / len(type_members) for weight, type_members in zip(weights.tolist(), members) for _ in type_members],
        type_weights,
        _compute_score(problem.score_name, np.tensordot(weights, predictions, 1), y, w) if len(w) else np.nan,
    )


def fit_type_weights(compute_negative_log_likelihood: Callable[[np.ndarray], float], type_count: int) -> np.ndarray:
    """Return the most probable weights, which sum to 1, under a Dirichlet prior."""
    if type_count == 1 or not np.isfinite(compute_negative_log_likelihood(np.full(type_count, 1 / type_count))):
        return np.full(type_count, 1 / type_count)

    def compute_objective(logits: np.ndarray) -> float:
        return compute_negative_log_likelihood(softmax(logits)) - _PRIOR_STRENGTH * log_softmax(logits).mean()

    return softmax(minimize(compute_objective, np.zeros(type_count), method="L-BFGS-B", options={"eps": 1e-5}).x)


def allocate_groups(type_weights: np.ndarray, counts: np.ndarray, group_count: int) -> list[int]:
    """Return the type of each of `group_count` new groups, so that `counts` grow towards the weights (Sainte-Laguë)."""
    counts, type_indices = counts.copy(), []
    for _ in range(group_count):
        type_indices.append(int(np.argmax(type_weights / (2 * counts + 1))))
        counts[type_indices[-1]] += 1
    return type_indices


def _predict_folds(
    problem: EnsembleProblem,
    type_index: int,
    members: list[Member],
    fold_indices: list[int],
    y: np.ndarray,
    w: np.ndarray,
) -> tuple[list[Member], np.ndarray]:
    """Return the members of a type with their target transform corrected, and its out-of-fold predictions."""
    outputs = [
        [
            np.nan_to_num(member.compute_outputs(problem.encode_fold(type_index, fold_index).x).T.astype(np.float64))
            for member in members
            if member.fold_index == fold_index
        ]
        for fold_index in fold_indices
    ]
    preprocessor, link = members[0].preprocessor, LINKS[problem.model.link]
    if preprocessor.target_transform and len(w):
        transform = preprocessor.target_transform.with_correction(np.concatenate([fold[0] for fold in outputs]), y, w)
        preprocessor = replace(preprocessor, target_transform=transform)
    predictions = [np.mean([link(preprocessor.invert_outputs(values)) for values in fold], axis=0) for fold in outputs]
    return [replace(member, preprocessor=preprocessor) for member in members], np.concatenate(predictions)


def _build_negative_log_likelihood(
    problem: EnsembleProblem, predictions: np.ndarray, y: np.ndarray, w: np.ndarray
) -> Callable[[np.ndarray], float]:
    """Return a function of the types' weights. `predictions` has the shape (types, rows, classes or targets)."""
    baseline = problem.baseline
    effective_row_count = len(w) / baseline.dispersion
    if not baseline.is_regression:
        likelihoods = predictions[:, np.arange(len(y)), y]
        return lambda weights: -effective_row_count * np.abs(w) @ np.log(weights @ likelihoods + _MIN_PREDICTION)

    def compute_with_unknown_variance(weights: np.ndarray) -> float:
        blended = np.tensordot(weights, predictions, 1)
        outputs = np.log(blended + _MIN_PREDICTION) if problem.model.link == "exp" else blended
        return effective_row_count / 2 * np.log(baseline.normalize_loss(np.abs(w) @ problem.loss.value(outputs, y)))

    return compute_with_unknown_variance


def _compute_score(score_name: str, predictions: np.ndarray, y: np.ndarray, w: np.ndarray) -> float:
    if score_name == "AUC":
        return scores.compute_auc(y == 1, predictions[:, 1], w)
    if score_name == "accuracy":
        return scores.compute_accuracy(y, predictions.argmax(axis=1), w)
    return scores.compute_r2(y, predictions, w)
