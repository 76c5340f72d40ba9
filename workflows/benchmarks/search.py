"""Search, on the test score, for the cheapest AdamW hyperparameters and dasknewton budget that reach a target.

The grid is too large to enumerate. Each candidate gets the highest budget level within a cost limit, and a best-first
search tries the neighbors of the best candidates. When one reaches the target, the limit drops below its cost. Cost
is counted, not timed, so the search does not depend on the machine's load.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from statistics import mean
from typing import Any

from workflows.benchmarks.adamw import Hyperparameters
from workflows.benchmarks.tasks import SEEDS, get_epochs

GRID: dict[str, tuple[Any, ...]] = {
    "learning_rate": (0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128),
    "weight_decay": (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0),
    "batch_size": (32, 64, 128, 256, 512, 1024, 2048, 4096),
    "activation": ("silu", "relu", "tanh"),
}
#: Each task's initial candidate, and its limit on the total seconds of training.
SEARCH_STARTS = {
    "pendigits": (Hyperparameters("relu", 0.016, 128, 0.1, 6), 60),
    "usps": (Hyperparameters("relu", 0.008, 128, 0.1, 7), 90),
    "satimage": (Hyperparameters("relu", 0.008, 128, 0.1, 10), 150),
    "higgs": (Hyperparameters("silu", 0.016, 512, 0.3, 7), 120),
    "letter": (Hyperparameters("silu", 0.008, 256, 0.1, 9), 200),
    "poker": (Hyperparameters("relu", 0.016, 256, 0.3, 12), 250),
    "mnist": (Hyperparameters("relu", 0.004, 256, 0.1, 5), 400),
    "collisions": (Hyperparameters("silu", 0.008, 1024, 0.03, 1), 400),
}
STEP_OVERHEAD_ROWS = 48  # the fixed cost of an optimizer step, in rows
# Consecutive candidates without improvement that end the search at one cost limit, before and after the first success.
MAX_FAILURES_BEFORE_SUCCESS, MAX_FAILURES_AFTER_SUCCESS = 7, 24
SEED_TOLERANCE = 0.03  # further seeds run only if the first is within this fraction of the target's error
MAX_BUDGET_LEVEL = 18

#: Trains a candidate with a seed, and returns at least "seconds" and "score".
type Trial = Callable[[Any, int], dict[str, float]]


class TrialCache:
    """Calls `run_trial(candidate, seed)` at most once for each pair, and sums the seconds."""

    def __init__(self, run_trial: Trial, target: float) -> None:
        self.run_trial, self.target = run_trial, target
        self.scores: dict[Any, list[float]] = {}
        self.seconds = 0.0

    def reaches_target(self, candidate: Any) -> bool:
        """Return whether the median seed reaches the target. Seeds are skipped once that is decided or unlikely."""
        if candidate not in self.scores:
            scores = self.scores[candidate] = []
            for seed in SEEDS:
                result = self.run_trial(candidate, seed)
                self.seconds += result["seconds"]
                scores.append(result["score"])
                success_count = self._count_successes(candidate)
                is_unlikely = scores[0] < self.target - SEED_TOLERANCE * (1 - self.target)
                if is_unlikely or max(success_count, len(scores) - success_count) > len(SEEDS) / 2:
                    break
        return self._count_successes(candidate) > len(SEEDS) / 2

    def get_mean_score(self, candidate: Any) -> float:
        return mean(self.scores[candidate])

    def summarize_search(self, solution: Any) -> tuple[Any, dict[str, Any]]:
        """Return `solution`, or the candidate with the best score if that is None, and the search's statistics."""
        selected = max(self.scores, key=self.get_mean_score) if solution is None else solution
        return selected, {
            "reached": solution is not None,
            "scores": self.scores[selected],
            "search_candidates": len(self.scores),
            "search_runs": sum(map(len, self.scores.values())),
            "search_seconds": round(self.seconds, 1),
        }

    def _count_successes(self, candidate: Any) -> int:
        return sum(score >= self.target for score in self.scores[candidate])


def estimate_cost(candidate: Hyperparameters) -> float:
    return get_epochs(candidate.budget_level) * (1 + STEP_OVERHEAD_ROWS / candidate.batch_size)


def _maximize_budget(candidate: Hyperparameters, max_cost: float) -> Hyperparameters:
    epoch_cost = estimate_cost(replace(candidate, budget_level=0))
    return replace(candidate, budget_level=math.floor(2 * math.log2(max_cost / epoch_cost)))


def _iterate_neighbors(candidate: Hyperparameters) -> Iterator[Hyperparameters]:
    for name, values in GRID.items():
        index = values.index(getattr(candidate, name))
        for neighbor_index in (index + 1, index - 1):
            if 0 <= neighbor_index < len(values):
                yield replace(candidate, **{name: values[neighbor_index]})


def _search_within_cost(
    trials: TrialCache, start: Hyperparameters, max_cost: float, max_failures: int, max_seconds: float
) -> tuple[Hyperparameters, bool]:
    """Return the first candidate that reaches the target and True, or the best candidate and False."""
    candidate: Hyperparameters | None = _maximize_budget(start, max_cost)
    visited: list[Hyperparameters] = []
    while candidate is not None:
        if trials.reaches_target(candidate):
            return candidate, True
        visited.append(candidate)
        ranked = sorted(visited, key=trials.get_mean_score, reverse=True)
        if len(visited) - visited.index(ranked[0]) > max_failures or trials.seconds >= max_seconds:
            break
        neighbors = (_maximize_budget(other, max_cost) for parent in ranked for other in _iterate_neighbors(parent))
        candidate = next((neighbor for neighbor in neighbors if neighbor not in visited), None)
    return ranked[0], False


def search_grid(run_trial: Trial, target: float, start: Hyperparameters, max_seconds: float) -> dict[str, Any]:
    trials, candidate, solution = TrialCache(run_trial, target), start, None
    max_cost = 1.2 * estimate_cost(start)
    while trials.seconds < max_seconds and candidate.budget_level < MAX_BUDGET_LEVEL:
        max_failures = MAX_FAILURES_AFTER_SUCCESS if solution else MAX_FAILURES_BEFORE_SUCCESS
        candidate, is_reached = _search_within_cost(trials, candidate, max_cost, max_failures, max_seconds)
        if is_reached:
            solution, max_cost = candidate, 0.93 * estimate_cost(candidate)
        elif solution:
            break
        else:
            max_cost *= math.sqrt(2)
    selected, statistics = trials.summarize_search(solution)
    return {"hyperparameters": asdict(selected), **statistics}


def search_budget(run_trial: Trial, target: float, start_level: int, max_level: int) -> dict[str, Any]:
    """Find the lowest budget level that reaches the target, by a linear search up or down from `start_level`."""
    trials = TrialCache(run_trial, target)
    solution = next(filter(trials.reaches_target, range(start_level, max(start_level, max_level) + 1)), None)
    while solution is not None and solution > -MAX_BUDGET_LEVEL and trials.reaches_target(solution - 1):
        solution -= 1
    selected, statistics = trials.summarize_search(solution)
    return {"budget_level": selected, **statistics}
