"""A small gradient-boosted model of oblivious trees. Its splits give column importances and conjunctive rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from dasknewton.data import Schema
from dasknewton.encoding.category_targets import build_targets
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.folds import Folds
from dasknewton.encoding.ranks import QUANTILE_COUNT, RankMap
from dasknewton.encoding.spec import MIN_LEVEL_ROWS, EncodingSpec
from dasknewton.encoding.summary import Summary

TREE_DEPTH = 6
_TREE_COUNT = 40
_LEARNING_RATE = 0.35
_L2_PENALTY = 3.0
_MAX_SEARCH_ROWS = 6000
_MAX_SEARCH_VALUES = 2**18
_MAX_COLUMNS = 1024  # Wider data gets equal importances and no rules.
_MAX_RULE_LEVELS = 12  # A rule on a category with more levels would encode the labels of its training rows.
_CODE_COUNT = QUANTILE_COUNT + 1  # One code is for missing values.
_PRIOR_COUNT = 5
_IMPORTANCE_FLOOR = 0.05


class Condition(NamedTuple):
    column: int
    threshold: float  # The fraction of the sample below the split.
    is_above: bool


class Rule(NamedTuple):
    gain: float
    conditions: tuple[Condition, ...]


@dataclass(frozen=True, eq=False)
class Booster:
    """Columns are those of the dense matrix. One booster serves every spec, and is not part of a model."""

    gains: np.ndarray  # (columns,) The total gain of each column's splits.
    rules: tuple[Rule, ...]  # By decreasing gain.
    rank_maps: dict[int, RankMap]  # For each column that rules may use.

    @classmethod
    def fit(cls, schema: Schema, summary: Summary, folds: Folds, validation_folds: Iterable[int]) -> Booster:
        """Fit on the sample rows outside `validation_folds`, which must include every fold that a member validates on.

        Rules that were fitted on validation labels would invalidate the validation loss.
        """
        context, sample = FitContext(schema, summary, EncodingSpec()), summary.sample
        if sample.y is None:
            raise ValueError("summary.sample.y must hold the labels for a booster, got None")
        fold_indices = folds.assign_sample(summary)
        rows = np.flatnonzero(~np.isin(fold_indices, list(validation_folds)))
        column_count = len(context.dense_columns)
        if len(rows) < 2 or not 0 < column_count <= _MAX_COLUMNS:
            return cls(np.zeros(column_count), (), {})
        weights = np.ones(len(rows)) if sample.w is None else np.abs(sample.w[rows]) / np.abs(sample.w[rows]).mean()
        targets = build_targets(schema, sample.y[rows])
        is_logistic = schema.classes is not None and len(schema.classes) <= max(targets.shape[1], 2)
        if not is_logistic:
            targets = targets - np.average(targets, axis=0, weights=weights)
            targets /= np.where(targets.any(axis=0), np.sqrt(np.average(targets**2, axis=0, weights=weights)), 1)
        with np.errstate(over="ignore"):
            codes, rank_maps = _quantize_columns(context, rows, fold_indices[rows], targets, weights)
        gains, rules = _fit_trees(codes, targets, weights, is_logistic, np.random.default_rng(folds.seed % 2**64))
        rules = [rule for rule in rules if all(condition.column in rank_maps for condition in rule.conditions)]
        return cls(gains, tuple(sorted(rules, reverse=True)), rank_maps)

    def compute_column_factors(self, power: float) -> np.ndarray:
        """Return each column's importance to the `power`, normalized to a mean square of 1."""
        if not self.gains.any():
            return np.ones(len(self.gains))
        factors = (self.gains / self.gains.mean() + _IMPORTANCE_FLOOR) ** power
        return np.asarray(factors / np.sqrt(np.mean(np.square(factors))))


def _quantize_columns(
    context: FitContext, rows: np.ndarray, fold_indices: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, dict[int, RankMap]]:
    """Return the (rows, columns) codes below `_CODE_COUNT`, and the rank maps. Categories rank by target mean."""
    x = context.sample[rows].astype(context.sorted_columns.dtype)
    codes, rank_maps = np.empty(x.shape, np.intp), {}
    category_counts = dict(zip(context.schema.categorical, context.summary.category_counts))
    residuals = weights * (targets[:, 0] - np.average(targets[:, 0], weights=weights))
    for column, values in enumerate(x.T):
        if column not in category_counts:
            rank_map = rank_maps[column] = RankMap.from_sorted_values(context.sorted_columns[column])
        elif len(levels := np.flatnonzero(category_counts[column] >= MIN_LEVEL_ROWS)) <= _MAX_RULE_LEVELS:
            rank_map = rank_maps[column] = _rank_categories(values, levels, residuals, weights)
        else:
            values = _compute_out_of_fold_means(values, fold_indices, residuals, weights)
            rank_map = RankMap.from_sorted_values(np.sort(values))
        edges = np.unique([*rank_map.ranks, rank_map.missing_rank])
        codes[:, column] = edges.searchsorted(rank_map.compute_ranks(values)).clip(0, len(edges) - 1)
    return codes, rank_maps


def _rank_categories(values: np.ndarray, levels: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> RankMap:
    """Rank `levels`, the missing value, and all other values as one, by their shrunk target means."""
    knots = np.unique([-1, *(levels - 1), *levels, *(levels + 1)]).astype(np.float64)
    group_map = RankMap(knots, np.where(np.isin(knots, levels), levels.searchsorted(knots) + 2, 0), 1)
    groups, group_count = group_map.compute_ranks(values).astype(np.intp), len(levels) + 2
    counts = np.bincount(groups, minlength=group_count)
    means = np.bincount(groups, residuals, group_count) / (np.bincount(groups, weights, group_count) + _PRIOR_COUNT)
    order = np.argsort(np.where(counts >= MIN_LEVEL_ROWS, means, 0), kind="stable")
    ranks = np.empty(group_count)
    ranks[order] = (counts[order].cumsum() - counts[order] / 2) / len(values)
    return RankMap(knots, ranks[group_map.ranks], ranks[1])


def _compute_out_of_fold_means(
    values: np.ndarray, fold_indices: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    levels = np.unique(np.maximum(values, -1), return_inverse=True)[1]
    cells = np.unique(levels * 256 + fold_indices, return_inverse=True)[1]
    sums, totals = (
        np.bincount(levels, part)[levels] - np.bincount(cells, part)[cells] for part in (residuals, weights)
    )
    return np.where(values >= 0, sums / (totals + _PRIOR_COUNT), 0)


def _fit_trees(
    codes: np.ndarray, targets: np.ndarray, weights: np.ndarray, is_logistic: bool, rng: np.random.Generator
) -> tuple[np.ndarray, list[Rule]]:
    """Return the gain of each column, and a rule for each node at depth 2 or more.

    Tree t is grown on target t mod k, and has Newton leaves for all k targets.
    """
    (row_count, column_count), target_count = codes.shape, targets.shape[1]
    histogram_indices = codes + _CODE_COUNT * np.arange(column_count)
    code_counts = np.bincount(histogram_indices.ravel(), minlength=column_count * _CODE_COUNT)
    thresholds = code_counts.reshape(column_count, _CODE_COUNT).cumsum(axis=1) / row_count
    search_count = min(_MAX_SEARCH_ROWS, _MAX_SEARCH_VALUES // column_count, row_count * 4 // 5)
    offsets = _CODE_COUNT * np.arange(-(-column_count // 2))  # Each split searches a random half of the columns.
    margins, gains, rules = np.zeros(targets.shape), np.zeros(column_count), []
    if is_logistic:
        priors = np.average(targets, axis=0, weights=weights).clip(1e-4, 1 - 1e-4)
        margins += np.log(priors / (1 - priors) if target_count == 1 else priors)
    for tree_index in range(_TREE_COUNT):
        predictions, hessians = margins, np.ones_like(margins)
        if is_logistic:
            predictions = expit(margins) if target_count == 1 else softmax(margins, axis=1)
            hessians = predictions * (1 - predictions)
        residuals, hessians = ((weights[:, None] * part).T for part in (targets - predictions, hessians))
        residual, hessian = residuals[tree_index % target_count], hessians[tree_index % target_count]
        rows = rng.choice(row_count, search_count, replace=False, shuffle=False)
        search_codes, search_terms = codes[rows], [part[rows].repeat(len(offsets)) for part in (residual, hessian)]
        leaves, splits = np.zeros(row_count, np.intp), []
        for depth in range(TREE_DEPTH):
            columns = rng.permutation(column_count)[: len(offsets)]
            split_gains = _compute_split_gains(
                search_codes[:, columns] + offsets, search_terms[0], search_terms[1], leaves[rows], 2**depth
            )
            index, code = divmod(int(split_gains.argmax()), _CODE_COUNT)
            if split_gains[index, code] <= 1e-9 or not 0 < thresholds[(column := int(columns[index])), code] < 1:
                break
            gains[column] += split_gains[index, code]
            leaves = 2 * leaves + (codes[:, column] > code)
            splits.append((column, float(thresholds[column, code])))
            if depth:
                rules += _extract_rules(splits, leaves, residual, hessian)
        leaf_values = [
            np.bincount(leaves, g) / (np.bincount(leaves, h) + _L2_PENALTY) for g, h in zip(residuals, hessians)
        ]
        margins = margins + _LEARNING_RATE * np.transpose(leaf_values)[leaves]
    return gains, rules


def _score_leaves(residual_sums: np.ndarray, hessian_sums: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(residual_sums) / (hessian_sums + _L2_PENALTY))


def _compute_split_gains(
    histogram_indices: np.ndarray, residuals: np.ndarray, hessians: np.ndarray, leaves: np.ndarray, leaf_count: int
) -> np.ndarray:
    """Return the (columns, codes) gain of splitting every leaf above each code."""
    leaf_size = histogram_indices.shape[1] * _CODE_COUNT
    indices = (histogram_indices + leaf_size * leaves[:, None]).ravel()
    g, h = (
        np.bincount(indices, part, leaf_count * leaf_size).reshape(leaf_count, -1, _CODE_COUNT).cumsum(axis=2)
        for part in (residuals, hessians)
    )
    scores = (_score_leaves(g, h) + _score_leaves(g[..., -1:] - g, h[..., -1:] - h)).sum(axis=0)
    return np.asarray(scores - scores[:, -1:])


def _extract_rules(
    splits: list[tuple[int, float]], leaves: np.ndarray, residuals: np.ndarray, hessians: np.ndarray
) -> list[Rule]:
    """Return, for each node that the last split improves, the conditions that lead to its smaller child."""
    g, h, counts = (np.bincount(leaves, part, 2 ** len(splits)).reshape(-1, 2) for part in (residuals, hessians, None))
    node_gains = _score_leaves(g, h).sum(axis=1) - _score_leaves(g.sum(axis=1), h.sum(axis=1))
    rules = []
    for node in np.flatnonzero((node_gains > 0) & (counts.min(axis=1) >= MIN_LEVEL_ROWS)).tolist():
        branches = f"{2 * node + int(counts[node].argmin()):0{len(splits)}b}"
        conditions = tuple(Condition(*split, branch == "1") for split, branch in zip(splits, branches))
        rules.append(Rule(float(node_gains[node]), conditions))
    return rules
