"""Time to a target test score: dasknewton against tuned AdamW, scikit-learn and LightGBM."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from workflows.benchmarks.adamw import FRAMEWORKS, Hyperparameters, fit_jax
from workflows.benchmarks.baselines import fit_dasknewton, fit_lightgbm, fit_sklearn
from workflows.benchmarks.search import SEARCH_STARTS, search_budget, search_grid
from workflows.benchmarks.tasks import SEEDS, TASKS, FitResult, get_epochs
from workflows.datasets import Dataset
from workflows.measurement import SPIN_DOWN_SECONDS
from workflows.results import Results, write_text

TRAINERS = ("pytorch", "jax", "sklearn", "lightgbm", "ours", "ours-no-budget")
SEARCHES = {"adamw": ("adamw",), "ours": ("ours", "ours-to-sklearn")}
CURVE_LEVEL_OFFSETS = (-6, -4, -2)  # the smaller budgets in the plot, relative to the selected level
MAX_LEVELS_ABOVE_ADAMW = 3  # bounds the search for dasknewton's budget

#: Trains with a seed.
type FitFunction = Callable[[int], FitResult]


def measure_fit(name: str, data: Dataset, fit: FitFunction, seed: int) -> dict[str, Any]:
    time.sleep(SPIN_DOWN_SECONDS)
    return fit(seed).evaluate_test_set(name, data)


def measure_seeds(name: str, data: Dataset, fit: FitFunction, seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
    """Return the runs and the median of each value. Only the first run compiles, so that time is the maximum."""
    runs = [measure_fit(name, data, fit, seed) for seed in seeds]
    summary = {key: (max if key == "compile_seconds" else median)(run[key] for run in runs) for key in runs[0]}
    return {**summary, "runs": runs}


class TimeToTargetBenchmark:
    """The measurements of one task. `settings_path` stores the search results; `searches` names those to repeat."""

    def __init__(
        self, name: str, data: Dataset, results: Results, settings_path: Path, searches: Sequence[str] = ()
    ) -> None:
        self.name, self.task, self.data = name, TASKS[name], data
        self.results, self.settings_path = results, settings_path
        self.pending_searches = {label for search in searches for label in SEARCHES[search]}
        self.pending_searches |= set(self.task.fallbacks if "ours" in searches else ())
        self._run_trial = cache(lambda label, level, seed: measure_fit(name, data, self._make_fit(level, label), seed))

    def measure_trainer(self, trainer: str) -> None:
        if trainer in FRAMEWORKS:
            self._measure_adamw(trainer)
        elif trainer == "sklearn":
            parameters: dict[str, Any] = {
                "hidden_layer_sizes": self.task.hidden_sizes,
                "max_iter": self.task.sklearn_epochs,
            }
            self._record_runs(trainer, parameters, partial(fit_sklearn, self.name, self.data, **parameters), SEEDS[:1])
        elif trainer == "lightgbm" and not self.task.is_image:
            self._record_runs(trainer, {}, partial(fit_lightgbm, self.data), SEEDS[:1])
        elif trainer == "ours":
            self._measure_dasknewton()
        elif trainer == "ours-no-budget":
            self._record_runs(trainer, {}, self._make_fit(None), SEEDS[:1] if self.name == "collisions" else SEEDS)

    def _measure_adamw(self, framework: str) -> None:
        settings, fit = self._get_adamw_settings(), partial(FRAMEWORKS[framework], self.task, self.data)
        selected = Hyperparameters(**settings["hyperparameters"])
        self._record_runs(framework, settings, partial(fit, selected))
        if framework == "jax":
            levels = [selected.budget_level + offset for offset in CURVE_LEVEL_OFFSETS]
            fits = [partial(fit, replace(selected, budget_level=level)) for level in levels]
            self._record_curve(framework, settings, fits)

    def _measure_dasknewton(self) -> None:
        adamw_level = self._get_adamw_settings()["hyperparameters"]["budget_level"]
        max_level = adamw_level + MAX_LEVELS_ABOVE_ADAMW
        settings = self._measure_min_budget("ours", self.task.target, adamw_level - 3, max_level)
        level = settings["budget_level"]
        self._record_curve("ours", settings, [self._make_fit(level + offset) for offset in CURVE_LEVEL_OFFSETS])
        for label in self.task.fallbacks:
            self._measure_min_budget(label, self.task.target, adamw_level, max_level + MAX_LEVELS_ABOVE_ADAMW)
        if sklearn := self.results.get(f"race/{self.name}/sklearn"):
            self._measure_min_budget("ours-to-sklearn", sklearn["score"], level - 2, max_level)

    def _measure_min_budget(self, label: str, target: float, start_level: int, max_level: int) -> dict[str, Any]:
        run_trial = partial(self._run_trial, label if label in self.task.fallbacks else "")
        settings = self._get_settings(
            label, lambda stored: search_budget(run_trial, target, stored.get("budget_level", start_level), max_level)
        )
        self._record_runs(label, settings, self._make_fit(settings["budget_level"], label))
        return settings

    def _make_fit(self, budget_level: int | None, label: str = "") -> FitFunction:
        parameters: dict[str, Any] = {} if budget_level is None else {"max_epochs": get_epochs(budget_level)}
        parameters |= self.task.fallbacks.get(label, {})
        parameters |= {"hidden_layer_sizes": self.task.hidden_sizes, "feature_encoding": "standard"}  # as for AdamW
        return partial(fit_dasknewton, self.name, self.data, **parameters)

    def _get_adamw_settings(self) -> dict[str, Any]:
        def run_trial(candidate: Hyperparameters, seed: int) -> dict[str, Any]:
            return fit_jax(self.task, self.data, candidate, seed).evaluate_test_set(self.name, self.data)

        return self._get_settings(
            "adamw", lambda _: search_grid(run_trial, self.task.target, *SEARCH_STARTS[self.name])
        )

    def _get_settings(self, label: str, search: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """Return the stored result of a search, or run and store `search(previous_result)`."""
        stored = json.loads(self.settings_path.read_text(encoding="utf-8")) if self.settings_path.exists() else {}
        task_settings = stored.setdefault(self.name, {})
        if label not in task_settings or label in self.pending_searches:
            print(f"race/{self.name}/{label}: searching", flush=True)
            task_settings[label] = search(task_settings.get(label, {}))
            self.pending_searches.discard(label)
            write_text(self.settings_path, json.dumps(stored, indent=1) + "\n")
        return task_settings[label]

    def _record_runs(self, label: str, settings: Any, fit: FitFunction, seeds: Sequence[int] = SEEDS) -> None:
        self.results.measure(
            f"race/{self.name}/{label}",
            settings,
            lambda: {**measure_seeds(self.name, self.data, fit, seeds), "settings": settings},
        )

    def _record_curve(self, label: str, settings: Any, fits: Sequence[FitFunction]) -> None:
        self.results.measure(
            f"race/{self.name}/{label}/smaller-budgets",
            settings,
            lambda: [measure_fit(self.name, self.data, fit, SEEDS[0]) for fit in fits],
        )
