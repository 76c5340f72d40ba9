"""The estimators' `score`: accuracy or R² on any container."""

from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from dasknewton import data, predictions
from dasknewton.model import Model


def compute_score(model: Model, X: Any, y: Any, sample_weight: Any) -> float:
    """Return the weighted accuracy of a classifier, or the R² of a regressor averaged over its targets.

    A label that is not among the classes counts as an incorrect prediction.
    """
    schema = model.schema
    source = data.as_source(X, y, sample_weight, task=schema.task, schema=schema, allows_unknown_labels=True)
    if not source.labelled:
        raise ValueError("score requires y to be passed, but the target y is None")
    if schema.classes is None:
        outputs, targets, weights = predictions.predict_source(model, source)
        return float(r2_score(targets, outputs, sample_weight=weights))
    codes, targets, weights = predictions.predict_source(model, source, predictions.decode_class_codes)
    return float(np.average(codes == targets, weights=weights))
