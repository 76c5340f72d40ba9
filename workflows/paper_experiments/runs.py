"""One variant on one data set: the test score and objective by iteration and time, excluding the time of scoring."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from dasknewton import NewtonClassifier
from workflows.datasets import Dataset, compute_score
from workflows.paper_experiments import sgd
from workflows.paper_experiments.settings import NETWORKS, get_parameters

CURVE_ROWS = 50_000  # test rows of each intermediate score; the final score uses all
SGD_EPOCHS_PER_ITERATION = 5
SGD_TRIAL_EPOCHS = 40  # for each rate

Predict = Callable[[np.ndarray], np.ndarray]


class LearningCurve:
    def __init__(self, name: str, data: Dataset) -> None:
        self.name, self.data, self.classes = name, data, np.unique(data.y)
        self.points: list[dict[str, Any]] = []
        self.start_time = perf_counter()

    @contextmanager
    def add_point(self, iteration: int) -> Iterator[dict[str, Any]]:
        """Yield a new point to fill in. The time spent in the block is excluded."""
        pause_time = perf_counter()
        self.points.append({"iteration": iteration, "seconds": pause_time - self.start_time})
        yield self.points[-1]
        self.start_time += perf_counter() - pause_time

    def compute_test_score(self, predict: Predict, row_count: int | None = CURVE_ROWS) -> float:
        X, y = self.data.X_test[:row_count], self.data.y_test[:row_count]
        outputs = np.concatenate([predict(X[start : start + CURVE_ROWS]) for start in range(0, len(y), CURVE_ROWS)])
        return compute_score(self.name, y, outputs, self.classes)

    def summarize_run(self, predict: Predict, **details: Any) -> dict[str, Any]:
        return {**self.points[-1], "score": self.compute_test_score(predict, None), **details, "curve": self.points}


def run_variant(name: str, data: Dataset, variant: str, iteration_count: int, seed: int) -> dict[str, Any]:
    if variant == "sgd":
        return _run_sgd(name, data, SGD_EPOCHS_PER_ITERATION * iteration_count, seed)
    curve = LearningCurve(name, data)

    def record_round(event: Any) -> None:
        with curve.add_point(event.iteration) as point:
            point.update(
                score=curve.compute_test_score(event.model().predict_raw), objective=event.records[-1].get("objective")
            )

    estimator = NewtonClassifier(**get_parameters(name, variant, iteration_count, seed), callbacks=[record_round])
    history = estimator.fit(data.X, data.y).history_
    cg_steps = sum(entry.get("cg_steps", 0) for entry in history)
    return curve.summarize_run(estimator.predict_proba, cg_steps=cg_steps, history=history)


def _run_sgd(name: str, data: Dataset, epoch_count: int, seed: int) -> dict[str, Any]:
    targets = (data.y[:, None] == np.unique(data.y)).astype(np.float32)
    network = NETWORKS[name]
    initial_layers = sgd.initialize_weights(
        (data.X.shape[1], *network.hidden_sizes, targets.shape[1]), network.init, seed
    )
    learning_rate = sgd.select_learning_rate(initial_layers, data.X, targets, min(epoch_count, SGD_TRIAL_EPOCHS), seed)
    curve = LearningCurve(name, data)

    def predict(X: np.ndarray) -> np.ndarray:
        outputs = sgd.run_forward_pass(layers, X)[-1]
        return outputs - outputs.mean(axis=1, keepdims=True)  # so that one column ranks the rows of two classes

    for epoch, layers in enumerate(
        sgd.train_epochs(initial_layers, data.X, targets, learning_rate, epoch_count, seed), 1
    ):
        if epoch % SGD_EPOCHS_PER_ITERATION == 0:
            with curve.add_point(epoch) as point:
                point.update(
                    score=curve.compute_test_score(predict), objective=sgd.compute_objective(layers, data.X, targets)
                )
    return curve.summarize_run(predict, learning_rate=learning_rate)
