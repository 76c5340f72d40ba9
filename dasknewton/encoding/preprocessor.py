"""The transformation of raw rows into the inputs, targets and weights that a network trains on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dasknewton.data import Rows
from dasknewton.encoding.encoder import Encoder
from dasknewton.encoding.target_transform import LogTargetTransform


@dataclass(frozen=True, eq=False)
class Preprocessor:
    encoder: Encoder
    dtype: np.dtype
    target_shift: np.ndarray
    target_scale: np.ndarray
    class_weights: np.ndarray | None
    target_transform: LogTargetTransform | None = None  # of the scaled targets

    def scale_targets(self, y: np.ndarray) -> np.ndarray:
        """Return class indices unchanged, and regression targets scaled."""
        return y if y.dtype.kind == "i" else (y - self.target_shift) / self.target_scale

    def transform_targets(self, y: np.ndarray) -> np.ndarray:
        """Return the targets that a network is trained on."""
        y = self.target_transform.transform(self.scale_targets(y)) if self.target_transform else self.scale_targets(y)
        return y if y.dtype.kind == "i" else y.astype(self.dtype)

    def invert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return a network's outputs on the scale of `scale_targets`, on which members are averaged."""
        return self.target_transform.inverse_transform(outputs) if self.target_transform else outputs

    def compute_weights(self, rows: Rows) -> np.ndarray | None:
        """Return the sample weights times the class weights."""
        if self.class_weights is None or rows.y is None:
            return rows.w
        return self.class_weights[rows.y] * (1.0 if rows.w is None else rows.w)

    def to_json(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.to_json(),
            "dtype": self.dtype.name,
            "target_shift": self.target_shift.tolist(),
            "target_scale": self.target_scale.tolist(),
            "class_weights": None if self.class_weights is None else self.class_weights.tolist(),
            "target_transform": self.target_transform and asdict(self.target_transform),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Preprocessor:
        class_weights = saved["class_weights"]
        return cls(
            Encoder.from_json(saved["encoder"]),
            np.dtype(saved["dtype"]),
            np.array(saved["target_shift"]),
            np.array(saved["target_scale"]),
            None if class_weights is None else np.array(class_weights),
            LogTargetTransform(**saved["target_transform"]) if saved.get("target_transform") else None,
        )
