"""Fully connected neural networks trained by subsampled Gauss-Newton steps on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dasknewton import presets
    from dasknewton.estimators import NewtonClassifier, NewtonRegressor, load
    from dasknewton.linearization import linearize
    from dasknewton.planning import plan

__version__ = "0.3.0"
__all__ = ["NewtonClassifier", "NewtonRegressor", "linearize", "load", "plan", "presets"]

# Names load on first use, so that `dasknewton --help` does not wait for Dask and scikit-learn.
_MODULE_NAMES = {
    "NewtonClassifier": "estimators",
    "NewtonRegressor": "estimators",
    "load": "estimators",
    "linearize": "linearization",
    "plan": "planning",
}


def __getattr__(name: str) -> Any:
    if name == "presets":
        return import_module("dasknewton.presets")
    if name in _MODULE_NAMES:
        return getattr(import_module(f"dasknewton.{_MODULE_NAMES[name]}"), name)
    raise AttributeError(f"module 'dasknewton' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
