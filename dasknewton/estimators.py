"""The scikit-learn estimators."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import optree
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags, check_random_state

from dasknewton import data, formats, predictions
from dasknewton.data import Source
from dasknewton.encoding import EncodingSpec
from dasknewton.fitting import fit_model
from dasknewton.locations import Location, redact_credentials
from dasknewton.model import Member, Model, load_model, save_model
from dasknewton.scoring import compute_score
from dasknewton.solver.checkpoint import Checkpoint
from dasknewton.solver.loop import INTERRUPTED, Event
from dasknewton.solver.settings import Settings, parse_parameter, serialize_parameter
from dasknewton.solver.validation import get_score_name

_SAVED_ATTRIBUTES = (
    "n_iter_",
    "stop_reason_",
    "validation_rows_",
    "best_iteration_",
    "seed_",
    "history_",
    "C_",
    "oof_score_",
)

_PARAMETER_DOCS = """

    Parameters
    ----------
    hidden_layer_sizes : widths of the hidden layers; by default chosen for each member, or (192, 192) for one network.
    n_estimators : the number of networks. "auto" chooses it from the data, or is 1 if `hidden_layer_sizes`, `split`,
        `init`, `method` or `step` is given.
    feature_encoding : "auto", "standard" (clipped standard scores and one-hot inputs), or an `EncodingSpec`.
    method : the direction: "kronecker" (the default), "diagonal", "subsampled", or a settings object.
    step : the step rule: "trust_region" (the default), "line_search", or a settings object.
    init : "auto", "sparse", "dense", a flat vector θ, or a pair (coefs, intercepts).
    split : groups for each layer, input and output included; by default one for every 2,048 neurons.
    activation : "auto", "relu", "silu", "tanh", "sigmoid" or "logistic".
    loss : a name, or an object that follows `dasknewton.solver.Loss`.
    C : the objective is θᵀθ / 2C plus the mean loss. By default it is chosen from the data.
    scale : whether to standardise features and regression targets.
    max_iter, max_epochs : the budget, over which steps shorten; by default it follows from the rows.
    max_time : seconds after which to stop. It changes no step.
    validation_fraction : the fraction of rows to hold out if no `X_val` is given; by default 2% of large sets only.
    missing_values : values, besides NaN, that stand for a missing feature.
    dtype : "float32" or "float64".
    checkpoint : a directory or URL. The same fit, run again, resumes from it; `save` removes it.
    callbacks : functions of a `dasknewton.solver.loop.Event`; one that returns True stops the fit.
    warm_start : whether `fit` continues from the fitted weights.
    verbose : whether to show progress; "auto" shows it after three seconds.
    random_state : the seed. It gives the same model on threads and on any number of workers.
    """


class _NewtonEstimator(CallbackSupportMixin, BaseEstimator):
    _task: ClassVar[str]

    model_: Model
    history_: list[dict[str, Any]]

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on the active Dask client, or else on threads.

        `X` is an array, a sparse matrix or a frame, in memory or in Dask; a Zarr array; or a store or its path, which
        holds its own labels. With validation rows, the model with the lowest loss on them is kept. On Ctrl-C or
        SIGTERM the estimator is left fitted with the best model so far, and `KeyboardInterrupt` is raised.
        """
        settings, callbacks = self._resolve_settings(), self.callbacks or ()
        callbacks = [callbacks] if callable(callbacks) else callbacks
        if not (np.iterable(callbacks) and all(map(callable, callbacks))):
            raise ValueError(f"callbacks must be a list of functions, got {self.callbacks!r}")
        warm_start = getattr(self, "model_", None) if self.warm_start else None
        source = self._read_source(X, y, sample_weight, warm_start)
        validation = None
        if X_val is not None or y_val is not None:
            if X_val is None:
                raise ValueError("y_val was given without X_val")
            validation = _require_labels(
                data.as_source(X_val, y_val, sample_weight_val, task=self._task, schema=source.schema), "y_val"
            )
        context = self._init_callback_context(max_subtasks=None)
        context.call_on_fit_task_begin(estimator=self, X=X, y=y)
        outcome, self.validation_rows_, checkpoint_location = fit_model(
            settings,
            source,
            validation,
            seed=self._resolve_seed(),
            warm_start=warm_start,
            checkpoint_directory=self.checkpoint,
            callbacks=[*callbacks, partial(self._notify_round, context, X, y)],
            verbose=self.verbose,
        )
        result, progress, self.stop_reason_ = outcome
        self.model_, self.history_, self.n_iter_, self.seed_ = (
            result.model,
            progress.history,
            progress.iteration,
            progress.seed,
        )
        self.best_iteration_, self.oof_score_ = result.best_iteration or progress.iteration, result.out_of_fold_score
        self.C_ = progress.history[self.best_iteration_ - 1]["C"]
        self._checkpoint_location = None if self.stop_reason_ == INTERRUPTED else checkpoint_location
        context.call_on_fit_task_end(estimator=self, X=X, y=y, reconstruction_attributes={})
        if self.stop_reason_ == INTERRUPTED:
            raise KeyboardInterrupt
        if self.stop_reason_.startswith("diverged"):
            warnings.warn(self.stop_reason_, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """Labels or targets; lazy for Dask input."""
        return predictions.predict_labels(self._model, X)

    def save(self, path: Location, *, inputs: Iterable[Location | None] = ()) -> None:
        """Write the model as a Zarr group. It replaces only another model, and never one of `inputs`.

        Parameters that hold code or arrays, such as callbacks, are not saved.
        """
        parameters = {}
        for name, value in self.get_params(deep=False).items():
            with suppress(TypeError):
                parameters[name] = serialize_parameter(
                    redact_credentials(value) if name == "checkpoint" and value else value
                )
        model, fitted = (
            self._model,
            {name: optree.tree_map(_encode_non_finite, getattr(self, name)) for name in _SAVED_ATTRIBUTES},
        )
        save_model(model, path, {"parameters": parameters, **fitted}, inputs)
        if model.has_weight_store:
            self.model_ = load_model(path)  # Workers can then read it wherever `path` is accessible.
        if location := getattr(self, "_checkpoint_location", None):
            Checkpoint(*location.rsplit("/", 1)).remove()
            self._checkpoint_location = None

    @property
    def coefs_(self) -> list[Any]:
        """Each W^m as a dask array whose chunks are the partitions. The first applies to the encoded features."""
        return [matrix[1:] for matrix in self._get_only_member().build_dask_arrays()]

    @property
    def intercepts_(self) -> list[Any]:
        return [matrix[0] for matrix in self._get_only_member().build_dask_arrays()]

    @property
    def estimators_(self) -> list[Self]:
        """Each member as a fitted estimator of one network."""
        return [self._build_member_estimator(member) for member in self._model.members]

    @property
    def estimator_weights_(self) -> np.ndarray:
        """The weight of each member in the average of their predictions."""
        return np.array(self._model.member_weights)

    @property
    def n_features_in_(self) -> int:
        return self._model.schema.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self._model.schema.feature_names) is None:
            raise AttributeError("the training data had no column names")
        return np.array(names, object)

    @property
    def activation_(self) -> str:
        return ", ".join(dict.fromkeys(member.activation for member in self._model.members))

    @property
    def score_name_(self) -> str:
        """What `validation_score` in the history is."""
        return get_score_name(self._model.schema)

    @property
    def _model(self) -> Model:
        if "model_" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet: call fit first.")
        return self.model_

    def _get_only_member(self) -> Member:
        if (member_count := len(self._model.members)) > 1:
            raise AttributeError(f"this model has {member_count} networks: read the weights of each of its estimators_")
        return self._model.members[0]

    def _build_member_estimator(self, member: Member) -> Self:
        parameters = {
            "hidden_layer_sizes": member.grid.widths[1:-1],
            "activation": member.activation,
            "n_estimators": 1,
        }
        estimator = type(self)(**self.get_params(deep=False) | parameters)
        estimator.__dict__ |= {name: getattr(self, name) for name in _SAVED_ATTRIBUTES} | {"oof_score_": None}
        estimator.model_ = replace(self._model, members=(member,), member_weights=(1.0,))
        return estimator

    def _notify_round(self, context: Any, X: Any, y: Any, event: Event) -> bool:
        """Report a round to scikit-learn's callbacks as a subtask, and return whether one requested a stop."""
        subcontext = context.subcontext(task_name="round").call_on_fit_task_begin(estimator=self, X=X, y=y)
        return subcontext.call_on_fit_task_end(
            estimator=self, X=X, y=y, reconstruction_attributes=lambda: {"model_": event.model()}
        )

    def _resolve_settings(self) -> Settings:
        return Settings.from_parameters(self._task, self.get_params(deep=False))

    def _read_source(self, X: Any, y: Any, sample_weight: Any, model: Model | None) -> Source:
        schema = model.schema if model else None
        source = data.as_source(X, y, sample_weight, task=self._task, schema=schema, missing_values=self.missing_values)
        return _require_labels(source, "y")

    def _resolve_seed(self) -> int | None:
        if self.random_state is None or isinstance(self.random_state, Integral):
            return None if self.random_state is None else int(self.random_state)
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(1 << 31))
        return int(check_random_state(self.random_state).randint(1 << 31))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if (model := state.get("model_")) is not None:  # A pickle must not depend on a directory.
            state["model_"] = model.load_weights()
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._task == "regression"
        return tags

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        for name in inspect.signature(type(self).__init__).parameters.keys() & arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])


class NewtonClassifier(ClassifierMixin, _NewtonEstimator):
    __doc__ = (
        "A fully connected classifier trained by subsampled Gauss-Newton steps."
        + _PARAMETER_DOCS
        + 'class_weight : None, "balanced", or a dict from labels to weights.\n'
    )
    _task = "classification"

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | None = None,
        *,
        n_estimators: int | str = "auto",
        feature_encoding: str | EncodingSpec = "auto",
        method: Any = None,
        step: Any = None,
        init: Any = "auto",
        split: Sequence[Any] | None = None,
        activation: str = "auto",
        loss: Any = "log_loss",
        C: float | None = None,
        scale: bool = True,
        max_iter: int | None = None,
        max_epochs: float | None = None,
        max_time: float | None = None,
        validation_fraction: float | None = None,
        class_weight: Any = None,
        missing_values: Any = None,
        dtype: Any = "float32",
        checkpoint: Location | None = None,
        callbacks: Sequence[Callable[[Event], Any]] | None = None,
        warm_start: bool = False,
        verbose: bool | str = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self._model.schema.classes)

    def predict_proba(self, X: Any) -> Any:
        """One column for each of `classes_`; lazy for Dask input."""
        return predictions.predict_probabilities(self._model, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy."""
        return compute_score(self._model, X, y, sample_weight)


class NewtonRegressor(RegressorMixin, _NewtonEstimator):
    __doc__ = "A fully connected regressor trained by subsampled Gauss-Newton steps." + _PARAMETER_DOCS
    _task = "regression"

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | None = None,
        *,
        n_estimators: int | str = "auto",
        feature_encoding: str | EncodingSpec = "auto",
        method: Any = None,
        step: Any = None,
        init: Any = "auto",
        split: Sequence[Any] | None = None,
        activation: str = "auto",
        loss: Any = "squared_error",
        C: float | None = None,
        scale: bool = True,
        max_iter: int | None = None,
        max_epochs: float | None = None,
        max_time: float | None = None,
        validation_fraction: float | None = None,
        missing_values: Any = None,
        dtype: Any = "float32",
        checkpoint: Location | None = None,
        callbacks: Sequence[Callable[[Event], Any]] | None = None,
        warm_start: bool = False,
        verbose: bool | str = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², averaged over the targets."""
        return compute_score(self._model, X, y, sample_weight)


def load(path: Location) -> NewtonClassifier | NewtonRegressor:
    """Open a model that `save` wrote."""
    model, saved = load_model(path), formats.read_attributes(path, "model")["estimator"]
    estimator_class = NewtonRegressor if model.schema.classes is None else NewtonClassifier
    if checkpoint := saved["parameters"].get("checkpoint"):  # 0.2.0 saved its credentials
        saved["parameters"]["checkpoint"] = redact_credentials(checkpoint)
    estimator = estimator_class(**{name: parse_parameter(value) for name, value in saved["parameters"].items()})
    estimator.__dict__.update(
        {name: optree.tree_map(_decode_non_finite, saved.get(name)) for name in _SAVED_ATTRIBUTES}, model_=model
    )
    return estimator


def _require_labels(source: Source, name: str) -> Source:
    if not source.labelled:
        raise ValueError(f"this requires {name} to be passed, but the target {name} is None")
    return source


def _encode_non_finite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decode_non_finite(value: Any) -> Any:
    return float(value) if value in ("nan", "inf", "-inf") else value
