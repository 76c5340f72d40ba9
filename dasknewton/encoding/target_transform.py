"""A shifted logarithm that makes a right-skewed regression target more symmetric."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

_MIN_SKEWNESS = 1.0
_SHIFT_CANDIDATES = (8, 4, 2, 1, 0.5)  # In standard deviations of the target.


@dataclass(frozen=True)
class LogTargetTransform:
    """t = (log(y - origin) - mean) / deviation, with y clipped to the training range [`low`, `high`]."""

    low: float
    high: float
    origin: float
    mean: float
    deviation: float
    correction: float = 1.0  # The factor that removes the bias of exponentiating a mean logarithm.

    @classmethod
    def fit(cls, sample: np.ndarray, low: float, high: float) -> LogTargetTransform | None:
        """Fit on (n, k) sampled targets and their exact range. Return None unless k is 1 and the skewness exceeds 1."""
        if sample.shape[1] != 1 or len(sample) < 3 or _compute_skewness(sample) <= _MIN_SKEWNESS:
            return None
        origins = [float(low - shift * sample.std()) for shift in _SHIFT_CANDIDATES]
        origin = min(origins, key=lambda origin: abs(_compute_skewness(np.log(sample - origin))))
        logarithms = np.log(sample - origin)
        return cls(float(low), float(high), origin, float(logarithms.mean()), float(logarithms.std()))

    def transform(self, y: np.ndarray) -> np.ndarray:
        return np.asarray((np.log(y.clip(self.low, self.high) - self.origin) - self.mean) / self.deviation)

    def inverse_transform(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._compute_exponential(outputs) * self.correction + self.origin)

    def with_correction(self, outputs: np.ndarray, y: np.ndarray, w: np.ndarray | None = None) -> LogTargetTransform:
        """Return the transform under which validation `outputs` have the same weighted mean as their targets `y`."""
        weights = np.ones(y.size) if w is None else np.abs(w)
        ratio = (weights @ (y.ravel() - self.origin)) / (weights @ self._compute_exponential(outputs).ravel())
        return replace(self, correction=float(ratio))

    def build_onnx_nodes(self, graph: GraphBuilder, outputs: str) -> str:
        """Add the nodes that compute `inverse_transform` in float64, and return the result."""
        scaled = graph.add_node("Mul", graph.add_cast(outputs, np.float64), np.float64(self.deviation))
        logarithms = graph.add_node(
            "Clip", graph.add_node("Add", scaled, np.float64(self.mean)), *self._get_log_range()
        )
        corrected = graph.add_node("Mul", graph.add_node("Exp", logarithms), np.float64(self.correction))
        return graph.add_node("Add", corrected, np.float64(self.origin))

    def _get_log_range(self) -> np.ndarray:
        return np.log([self.low - self.origin, self.high - self.origin])

    def _compute_exponential(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp((outputs.astype(np.float64) * self.deviation + self.mean).clip(*self._get_log_range()))


def _compute_skewness(values: np.ndarray) -> float:
    return float(np.mean(((values - values.mean()) / values.std()) ** 3)) if np.ptp(values) else 0.0
