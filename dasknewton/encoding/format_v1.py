"""Conversion of the encoder state of format 1 models to the current state."""

from typing import Any

import numpy as np

from dasknewton.encoding.missing_values import MissingMarkers
from dasknewton.encoding.shift_detection import ShiftDetector
from dasknewton.encoding.transformers import FeatureTransformer, SparseScaler
from dasknewton.encoding.transformers.missing_indicator import MissingIndicator
from dasknewton.encoding.transformers.one_hot import OneHot
from dasknewton.encoding.transformers.standard_score import StandardScore


def read_encoder_fields(state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the `Encoder` that computes the same bits as the format 1 encoder `state`."""
    numeric, flagged, hot_columns, hot_codes = (
        np.array(state[key], np.int64) for key in ("numeric", "flagged", "hot_columns", "hot_codes")
    )
    shift, factor, limit = np.array(state["shift"], np.float64), np.array(state["factor"], np.float64), state["limit"]
    sentinels = np.array(state["sentinel"], np.float32)
    dense_count = 0 if state["sparse"] else len(sentinels)
    low, high = np.full((2, dense_count), np.nan)
    transformers: list[FeatureTransformer[Any]] = [SparseScaler(numeric, factor, limit)]
    if not state["sparse"]:
        score = StandardScore.from_limit(numeric, shift, factor, limit or np.inf)
        transformers = [score, MissingIndicator(flagged), OneHot(hot_columns, hot_codes)]
        if limit:  # Format 1 stores no training range. The interval that is not clipped replaces it.
            radius = limit / np.where(factor > 0, factor, np.nan)
            low[numeric], high[numeric] = shift - radius, shift + radius
    with np.errstate(over="ignore"):
        declared = np.array([float(value) for value in state["missing_values"]], np.float32)
    categorical_columns = np.setdiff1d(np.arange(len(sentinels)), numeric)
    return {
        "transformers": tuple(transformer for transformer in transformers if transformer.width),
        "markers": MissingMarkers(declared, categorical_columns, sentinels[: 0 if np.isnan(sentinels).all() else None]),
        "shift_detector": ShiftDetector(low, high, np.full(dense_count, np.nan)),
        "column_count": len(sentinels),
        "dense_columns": np.arange(dense_count),
        "means": np.empty(0, np.float32),
        "factors": np.empty(0, np.float32),
        "precise": state["precise"],
    }
