"""The trainers that are not tuned: scikit-learn's MLP, LightGBM and dasknewton."""

import warnings
from time import perf_counter
from typing import Any

from scipy import sparse
from sklearn.base import is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dasknewton
from workflows.benchmarks.tasks import FitResult
from workflows.datasets import Dataset, is_regression


def _time_fit(estimator: Any, data: Dataset) -> tuple[float, Any]:
    start_time = perf_counter()
    estimator.fit(data.X, data.y)
    return perf_counter() - start_time, estimator.predict if is_regressor(estimator) else estimator.predict_proba


def fit_sklearn(name: str, data: Dataset, seed: int, **parameters: Any) -> FitResult:
    network = (MLPRegressor if is_regression(name) else MLPClassifier)(random_state=seed, **parameters)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        timed_fit = _time_fit(make_pipeline(StandardScaler(with_mean=not sparse.issparse(data.X)), network), data)
    return FitResult(*timed_fit, {"epochs": network.n_iter_})


def fit_lightgbm(data: Dataset, seed: int) -> FitResult:
    from lightgbm import LGBMClassifier

    return FitResult(*_time_fit(LGBMClassifier(random_state=seed, verbose=-1), data))


def fit_dasknewton(name: str, data: Dataset, seed: int, **parameters: Any) -> FitResult:
    estimator_class = dasknewton.NewtonRegressor if is_regression(name) else dasknewton.NewtonClassifier
    estimator = estimator_class(random_state=seed, verbose=False, **parameters)
    timed_fit = _time_fit(estimator, data)
    return FitResult(
        *timed_fit, {"iterations": estimator.n_iter_, "epochs": estimator.history_[-1]["rows"] / len(data.y)}
    )
