"""The time-to-target tasks, the scale of training budgets, and the result type of all trainers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dasknewton import presets
from dasknewton.solver import LineSearch
from workflows.datasets import Dataset, evaluate_predictions

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Task:
    title: str
    hidden_sizes: tuple[int, ...]
    target: float
    is_image: bool = False  # AdamW then uses one scale for all columns, and LightGBM is skipped
    sklearn_epochs: int = 200  # scikit-learn's default, lowered where that would take many minutes
    # Alternative parameters by label, for a task whose target the defaults do not reach.
    fallbacks: dict[str, dict[str, Any]] = field(default_factory=dict)


TASKS = {
    "pendigits": Task("Pendigits", (300, 300), 0.976),
    "usps": Task("USPS", (300, 300), 0.95, is_image=True),
    "satimage": Task("Satimage", (1000, 500), 0.915),
    "higgs": Task("HIGGS sample", (300, 300), 0.808),
    "letter": Task("Letter", (300,) * 4, 0.975),
    "poker": Task(
        "Poker",
        (200,) * 3,
        0.992,
        fallbacks={
            "the paper's model": {**presets.PAPER, "method": "kronecker", "step": LineSearch(sample=2000)},
            "tanh": {"activation": "tanh"},
        },
    ),
    "mnist": Task("MNIST", (800, 800), 0.984, is_image=True, sklearn_epochs=10),
    "collisions": Task("Simulated collisions", (300,) * 3, 0.895, sklearn_epochs=1),
}


def get_epochs(budget_level: int) -> float:
    """Return the epochs of a budget level. Two levels double the budget."""
    return 2 ** (budget_level / 2)


@dataclass(frozen=True)
class FitResult:
    """The seconds of a fit on in-memory arrays, and a function from raw rows to probabilities or targets."""

    seconds: float
    predict: Callable[[Any], np.ndarray]
    details: dict[str, Any] = field(default_factory=dict)

    def evaluate_test_set(self, name: str, data: Dataset) -> dict[str, Any]:
        scores = evaluate_predictions(name, data.y_test, self.predict(data.X_test), np.unique(data.y))
        return {"seconds": self.seconds, **scores, **self.details}
