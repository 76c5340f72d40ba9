"""Small seeded problems and estimators for the tests."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from oracle import Oracle

from dasknewton import NewtonClassifier, NewtonRegressor, presets

BASE_PARAMETERS = {"feature_encoding": "standard", "random_state": 0}
CLASSIFICATION_KINDS = ["log_loss", "binary", "one_hot"]
PROBLEM_KINDS = [*CLASSIFICATION_KINDS, "squared_error", "huber", "poisson"]


def create_classifier(hidden_layer_sizes, **parameters):
    return NewtonClassifier(hidden_layer_sizes, **BASE_PARAMETERS | parameters)


def create_regressor(hidden_layer_sizes, **parameters):
    return NewtonRegressor(hidden_layer_sizes, **BASE_PARAMETERS | parameters)


def create_ensemble(estimator_class=NewtonClassifier, **parameters):
    """Return an estimator with the default members and a small budget."""
    return estimator_class(**{"max_iter": 16, "random_state": 0, "verbose": False} | parameters)


def fit_paper_preset(**parameters):
    return create_classifier((12, 12), **{**presets.PAPER, "max_iter": 12, **parameters}).fit(*make_rings(400))


def parametrize_splits(split):
    """Run a test unsplit, with `split` fused, and with `split` blockwise."""
    return pytest.mark.parametrize("split", [None, split, ("blockwise", split)], indirect=True, ids=str)


def make_rings(row_count=1500, seed=0, noise=0.0):
    """Return three classes by distance from the origin, with two uninformative features."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 4)).astype(np.float32)
    return X, np.digitize(np.hypot(X[:, 0], X[:, 1]) + noise * rng.standard_normal(row_count), [0.9, 1.5])


def make_waves(row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.05 * rng.standard_normal(row_count)


def make_table(row_count=400, seed=0):
    """Return a frame of numbers, text of few and of many levels, and dates, and a skewed target that uses them all."""
    rng = np.random.default_rng(seed)
    size, colour, shop, day = rng.standard_normal(row_count), *rng.integers([3, 40, 700], size=(row_count, 3)).T
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.05, np.nan, size),
            "colour": np.array(["red", "green", "blue"])[colour],
            "shop": [f"shop {index}" for index in shop],
            "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
        }
    )
    return table, np.exp(0.8 * size + 0.5 * colour + shop % 2 + day / 700 + 0.1 * rng.standard_normal(row_count))


def get_theta(estimator):
    """Return the weights of all members as one vector, each in the order of (II.1)."""
    layers = [layer for member in estimator.model_.members for layer in member.read_layers()]
    return np.concatenate([part for W, b in layers for part in (W.ravel(order="F"), b)])


def get_history_column(estimator, key):
    return [record[key] for record in estimator.history_]


class OracleProblem(NamedTuple):
    estimator: Any  # unfitted, float64, initialised at `theta`
    oracle: Oracle
    theta: np.ndarray
    fit_arguments: dict[str, Any]


def create_oracle_problem(
    kind="log_loss", activation="tanh", hidden_layer_sizes=(4, 3), row_count=30, seed=0, is_weighted=False, **parameters
):
    """With `is_weighted`, the sample weights vary and one is negative."""
    rng = np.random.default_rng(seed)
    X, output_count, weights = rng.standard_normal((row_count, 3)), 1 if kind == "binary" else 3, np.ones(row_count)
    if is_weighted:
        weights = rng.uniform(0.5, 2, row_count) * np.where(np.arange(row_count) == 7, -0.2, 1)
    loss = {"binary": "log_loss", "one_hot": "squared_error"}.get(kind, kind)
    if kind in CLASSIFICATION_KINDS:
        y = np.arange(row_count) % max(output_count, 2)
        create_estimator, Y = create_classifier, np.eye(max(output_count, 2))[y][:, -output_count:]
    else:
        create_estimator = create_regressor
        y = Y = rng.uniform(0.1, 3, (row_count, output_count))
    oracle = Oracle((3, *hidden_layer_sizes, output_count), activation, loss, X, Y, 7.0, weights)
    theta = 0.6 * rng.standard_normal(oracle.weight_count)
    defaults = {"activation": activation, "loss": loss, "C": 7.0, "scale": False, "dtype": "float64"}
    estimator = create_estimator(hidden_layer_sizes, init=theta, **defaults | parameters)
    return OracleProblem(estimator, oracle, theta, {"X": X, "y": y, "sample_weight": weights})
