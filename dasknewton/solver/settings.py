"""An estimator's parameters, validated and resolved, and their form as JSON."""

import math
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np

from dasknewton.data import Schema
from dasknewton.encoding import STANDARD_SPEC, EncodingSpec
from dasknewton.kernels import losses
from dasknewton.kernels.activations import ACTIVATIONS
from dasknewton.kernels.kronecker import KroneckerFactors
from dasknewton.kernels.losses import Loss
from dasknewton.solver.diagonal import Diagonal
from dasknewton.solver.initialization import INITIALIZATIONS
from dasknewton.solver.kronecker import Kronecker
from dasknewton.solver.line_search import CG_SAMPLE, LineSearch
from dasknewton.solver.state import DirectionSolver, StepRule
from dasknewton.solver.subsampled import Subsampled
from dasknewton.solver.trust_region import TrustRegion

MAX_MEMBER_COUNT = 256
METHODS: dict[str, Any] = {"kronecker": Kronecker, "diagonal": Diagonal, "subsampled": Subsampled}
STEPS: dict[str, Any] = {"trust_region": TrustRegion, "line_search": LineSearch}
LOSSES: dict[str, dict[str, Any]] = {
    "classification": {"log_loss": losses.LogLoss, "squared_error": losses.SquaredError},
    "regression": {"squared_error": losses.SquaredError, "huber": losses.Huber, "poisson": losses.Poisson},
}
_SERIALIZABLE_TYPES = {
    cls.__name__: cls for cls in (*METHODS.values(), *STEPS.values(), KroneckerFactors, EncodingSpec, losses.Huber)
}


class ResolvedLoss(NamedTuple):
    loss: Loss
    link: str
    output_count: int


@dataclass(frozen=True)
class Settings:
    task: str
    n_estimators: int | None  # None is chosen from the data
    hidden_layer_sizes: tuple[int, ...] | None
    encoding: EncodingSpec | None
    method: DirectionSolver
    step: StepRule[Any]
    init: Any
    split: Any
    activation: str
    loss: str | Loss
    C: float | None
    scale: bool
    max_iter: int | None
    max_epochs: float | None
    max_time: float | None
    validation_fraction: float | None
    class_weight: Any
    dtype: np.dtype
    counts_effective_rows: bool = True  # False only while a format 1 checkpoint is resumed

    @classmethod
    def from_parameters(cls, task: str, parameters: dict[str, Any]) -> Self:
        """Raise a `ValueError` that names the first invalid parameter."""
        init, loss = parameters["init"], parameters["loss"]
        if isinstance(init, str):
            _check_choice("init", init, INITIALIZATIONS)
        if not isinstance(loss, Loss):
            _check_choice("loss", loss, LOSSES[task], ", or an object with value, gradient, curvature and root")
        else:
            _check_choice("loss.link", getattr(loss, "link", "identity"), losses.LINKS)
        activation = _check_choice("activation", parameters["activation"], ("auto", *ACTIVATIONS, "logistic"))
        if parameters["dtype"] not in ("float32", "float64", np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {parameters['dtype']!r}")
        fraction, class_weight = parameters["validation_fraction"], parameters.get("class_weight")
        if fraction is not None and not (isinstance(fraction, Real) and 0 <= float(fraction) < 1):
            raise ValueError(f"validation_fraction must be in [0, 1) or None, got {fraction!r}")
        if not (class_weight is None or isinstance(class_weight, dict)):
            _check_choice("class_weight", class_weight, ("balanced",), ", None, or a dict from labels to weights")
        method = _resolve_object(
            "method", "kronecker" if parameters["method"] is None else parameters["method"], METHODS
        )
        step = _resolve_object("step", "trust_region" if parameters["step"] is None else parameters["step"], STEPS)
        if isinstance(step, LineSearch) and step.sample is None and method.is_iterative:
            step = replace(step, sample=CG_SAMPLE)
        return cls(
            task=task,
            n_estimators=_resolve_member_count(parameters),
            hidden_layer_sizes=_parse_layer_sizes(parameters["hidden_layer_sizes"]),
            encoding=_resolve_encoding(parameters),
            method=method,
            step=step,
            init=init,
            split=parameters["split"],
            activation="sigmoid" if activation == "logistic" else activation,
            loss=loss,
            C=_parse_positive("C", parameters["C"], Real),
            scale=bool(parameters["scale"]),
            max_iter=_parse_positive("max_iter", parameters["max_iter"], Integral),
            max_epochs=_parse_positive("max_epochs", parameters["max_epochs"], Real),
            max_time=_parse_positive("max_time", parameters["max_time"], Real),
            validation_fraction=parameters["validation_fraction"],
            class_weight=class_weight,
            dtype=np.dtype(parameters["dtype"]),
        )

    @property
    def single_layer_sizes(self) -> tuple[int, ...]:
        """The hidden layers of a single network."""
        return (192, 192) if self.hidden_layer_sizes is None else self.hidden_layer_sizes

    @property
    def single_encoding(self) -> EncodingSpec:
        """The encoding of a single network. It has no bins, so that an ordinary numeric column is one input."""
        return self.encoding or EncodingSpec(bin_count=0, one_hot_with_targets=False)

    @property
    def loss_name(self) -> str:
        return self.loss if isinstance(self.loss, str) else "custom"

    def resolve_loss(self, schema: Schema) -> ResolvedLoss:
        """Two classes under log loss need only one output."""
        loss = LOSSES[self.task][self.loss]() if isinstance(self.loss, str) else self.loss
        if schema.classes is None:
            return ResolvedLoss(loss, getattr(loss, "link", "identity"), schema.n_targets)
        if self.loss_name == "log_loss" and len(schema.classes) == 2:
            loss = losses.BinaryLogLoss()
        link = {"identity": "shares"}.get(link := getattr(loss, "link", "softmax"), link)
        return ResolvedLoss(loss, link, 1 if link == "logistic" else len(schema.classes))


def _resolve_member_count(parameters: dict[str, Any]) -> int | None:
    count, has_initial_weights = parameters["n_estimators"], not isinstance(parameters["init"], str)
    if isinstance(count, str) and count == "auto":
        is_explicit = any(parameters[name] is not None for name in ("hidden_layer_sizes", "split", "method", "step"))
        return 1 if is_explicit or has_initial_weights or parameters["init"] != "auto" else None
    if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_MEMBER_COUNT:
        raise ValueError(f"n_estimators must be 'auto' or an integer from 1 to {MAX_MEMBER_COUNT}, got {count!r}")
    if count != 1 and has_initial_weights:
        raise ValueError(f"n_estimators must be 1 if init holds weights, got {count!r}")
    return int(count)


def _resolve_encoding(parameters: dict[str, Any]) -> EncodingSpec | None:
    """Initial weights refer to the standard inputs, unless an encoding is given."""
    if isinstance(encoding := parameters["feature_encoding"], EncodingSpec):
        return encoding
    _check_choice("feature_encoding", encoding, ("auto", "standard"), ", or an EncodingSpec")
    return STANDARD_SPEC if encoding == "standard" or not isinstance(parameters["init"], str) else None


def _parse_layer_sizes(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    sizes = tuple(value) if np.iterable(value) else (value,)
    if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(f"hidden_layer_sizes must be positive integers, got {value!r}")
    return tuple(map(int, sizes))


def _check_choice(name: str, value: Any, choices: Any, alternatives: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}{alternatives}, got {value!r}")
    return value


def _resolve_object(name: str, value: Any, classes: dict[str, Any]) -> Any:
    if isinstance(value, tuple(classes.values())):
        return value
    return classes[_check_choice(name, value, classes, ", or a settings object from dasknewton.solver")]()


def _parse_positive(name: str, value: Any, number_type: Any) -> Any:
    if value is None:
        return None
    if not (isinstance(value, number_type) and value > 0 and (name == "C" or math.isfinite(value))):
        raise ValueError(
            f"{name} must be a positive {'integer' if number_type is Integral else 'number'} or None, got {value!r}"
        )
    return int(value) if number_type is Integral else float(value)


def serialize_parameter(value: Any) -> Any:
    """Return a parameter as JSON. Raise `TypeError` for one that holds code or arrays."""
    if value is None or isinstance(value, str | bool | int | float):
        return {"float": "inf"} if value == math.inf else value
    if isinstance(value, np.generic):
        return serialize_parameter(value.item())
    if isinstance(value, np.dtype) or value is np.float32 or value is np.float64:
        return np.dtype(value).name
    if isinstance(value, list):
        return list(map(serialize_parameter, value))
    if isinstance(value, tuple):
        return {"tuple": serialize_parameter(list(value))}
    if isinstance(value, dict):
        return {"dict": [serialize_parameter(list(pair)) for pair in value.items()]}
    if is_dataclass(value) and type(value) in _SERIALIZABLE_TYPES.values():
        return {
            type(value).__name__: {
                field.name: serialize_parameter(getattr(value, field.name)) for field in fields(value)
            }
        }
    raise TypeError(type(value).__name__)


def parse_parameter(saved: Any) -> Any:
    if isinstance(saved, list):
        return list(map(parse_parameter, saved))
    if not isinstance(saved, dict):
        return saved
    ((type_name, content),) = saved.items()
    if type_name in _SERIALIZABLE_TYPES:
        return _SERIALIZABLE_TYPES[type_name](**{name: parse_parameter(value) for name, value in content.items()})
    builtin_types: dict[str, Any] = {"tuple": tuple, "dict": dict, "float": float}
    return builtin_types[type_name](parse_parameter(content))
