"""The losses ξ(z^L; y), which take the linear outputs of the last layer."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from scipy.special import expit, xlogy

_MIN_EXPONENT = -40.0  # exp of a smaller value gives float32 subnormals in the backward pass, which are slow
_MAX_EXPONENT = 60.0


@runtime_checkable
class Loss(Protocol):
    """A loss function and its derivatives. `z`, `y` and `v` all have the shape (rows, outputs).

    A loss may also have `link`, the name in `LINKS` of the map from outputs to predictions, and `hessian`, like
    `curvature`, where the matrix it trains with is not its true second derivative.
    """

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return ξ of each row."""

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return ∂ξ/∂z of each row."""

    def curvature(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return B v for each row, where B is the positive semi-definite Hessian of ξ in z."""

    def root(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return R v for each row, for any R with R Rᵀ = B."""


def compute_softmax(z: np.ndarray) -> np.ndarray:
    p = np.exp(np.maximum(z - z.max(axis=1, keepdims=True), _MIN_EXPONENT))
    p /= p.sum(axis=1, keepdims=True)
    return p


def _compute_logistic(z: np.ndarray) -> np.ndarray:
    return expit(np.maximum(z, _MIN_EXPONENT))


def _compute_exp(z: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(z, _MIN_EXPONENT, _MAX_EXPONENT))


def _normalize_positive(z: np.ndarray) -> np.ndarray:
    positive = np.maximum(z, 1e-7)
    return positive / positive.sum(axis=1, keepdims=True)


LINKS = {
    "softmax": compute_softmax,
    "logistic": lambda z: _compute_logistic(np.hstack([-z, z])),
    "shares": _normalize_positive,
    "identity": lambda z: z,
    "exp": _compute_exp,
}


class _SeparableLoss:
    """A loss that is a sum over the outputs, so that B is diagonal."""

    def compute_diagonal(self, z: np.ndarray, y: np.ndarray) -> np.ndarray | float:
        raise NotImplementedError

    def curvature(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.compute_diagonal(z, y) * v

    def root(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.compute_diagonal(z, y) ** 0.5 * v


@dataclass(frozen=True)
class SquaredError(_SeparableLoss):
    """‖z - y‖², as in the paper."""

    link: str = "identity"

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.square(z - y, dtype=np.float64).sum(axis=1)

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (z - y)

    def compute_diagonal(self, z: np.ndarray, y: np.ndarray) -> float:
        return 2.0


@dataclass(frozen=True)
class Huber(_SeparableLoss):
    """r²/2 up to |r| = delta, linear beyond. The exact B is zero beyond delta, so training uses delta / |r|."""

    delta: float = 1.0
    link = "identity"

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        distance = np.abs(z - y)
        clipped = np.minimum(distance, self.delta)
        return (clipped * (distance - clipped / 2)).sum(axis=1)

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.clip(z - y, -self.delta, self.delta)

    def compute_diagonal(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.delta / np.maximum(np.abs(z - y), self.delta)

    def hessian(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        return (np.abs(z - y) <= self.delta) * v


@dataclass(frozen=True)
class Poisson(_SeparableLoss):
    """Half the Poisson deviance of the rate exp(z)."""

    link = "exp"

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (_compute_exp(z) - y * z + xlogy(y, y) - y).sum(axis=1)

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _compute_exp(z) - y

    def compute_diagonal(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _compute_exp(z)


@dataclass(frozen=True)
class BinaryLogLoss(_SeparableLoss):
    """Log loss of two classes, on one output: the logit of the second class."""

    link = "logistic"

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (np.maximum(z, 0) - y * z + np.log1p(_compute_exp(-np.abs(z)))).sum(axis=1)

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _compute_logistic(z) - y

    def compute_diagonal(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        p = _compute_logistic(-np.abs(z))
        return p * (1 - p)


@dataclass(frozen=True)
class LogLoss:
    """Cross-entropy of the softmax: B = diag(p) - p pᵀ and R = diag(√p) - p √pᵀ."""

    link = "softmax"

    def value(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        z = z - z.max(axis=1, keepdims=True)
        return np.log(_compute_exp(z).sum(axis=1)) - (y * z).sum(axis=1)

    def gradient(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return compute_softmax(z) - y

    def curvature(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        p = compute_softmax(z)
        return p * (v - (p * v).sum(axis=1, keepdims=True))

    def root(self, z: np.ndarray, y: np.ndarray, v: np.ndarray) -> np.ndarray:
        p = compute_softmax(z)
        scaled = np.sqrt(p) * v
        return scaled - p * scaled.sum(axis=1, keepdims=True)
