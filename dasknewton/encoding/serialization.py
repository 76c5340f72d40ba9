"""Strict JSON for dataclasses whose fields are scalars and NumPy arrays."""

from dataclasses import fields
from typing import Any

import numpy as np

TRANSIENT = {"transient": True}  # Metadata of a field that is never serialized.


def serialize_array(array: np.ndarray) -> dict[str, Any]:
    """Return `array` as JSON. NaN and infinities become strings."""
    values = array.ravel().tolist()
    for index in np.flatnonzero(~np.isfinite(array.ravel())):
        values[index] = repr(values[index])
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def deserialize_array(state: dict[str, Any]) -> np.ndarray:
    return np.array(state["values"], state["dtype"]).reshape(state["shape"])


def serialize_fields(instance: Any) -> dict[str, Any]:
    values = {field.name: getattr(instance, field.name) for field in fields(instance) if field.metadata != TRANSIENT}
    return {name: serialize_array(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}


def deserialize_fields(state: dict[str, Any]) -> dict[str, Any]:
    return {name: deserialize_array(value) if isinstance(value, dict) else value for name, value in state.items()}
