"""The best constant model, whose loss and gradient noise set the scales of step sizes and penalties."""

from dataclasses import replace
from itertools import batched

import numpy as np

from dasknewton.data import Schema
from dasknewton.encoding import Preprocessor
from dasknewton.graphs.sampling import encode_one_hot
from dasknewton.kernels.losses import BinaryLogLoss, LogLoss, Loss, SquaredError
from dasknewton.solver.settings import Settings
from dasknewton.solver.state import Baseline
from dasknewton.solver.statistics import TargetStatistics

_CLASSES_PER_BATCH = 64
_SATURATED_LOGIT = 30.0


def fit_constant_model(
    settings: Settings, preprocessor: Preprocessor, targets: TargetStatistics, schema: Schema
) -> tuple[np.ndarray, Baseline]:
    """Return the outputs that are best without any feature, and the scales that follow from them."""
    loss, link, _ = settings.resolve_loss(schema)
    is_custom, class_weights = settings.loss_name == "custom", preprocessor.class_weights
    class_weights = np.ones(len(targets.weight_sums)) if class_weights is None else class_weights
    if schema.classes is None:
        priors = np.ones(1)
        outputs, baseline = _fit_constant_targets(loss, link, is_custom, preprocessor, targets, schema.n_targets)
    else:
        class_totals = np.maximum(targets.weight_sums * class_weights, 0)
        priors = np.maximum(class_totals / (class_totals.sum() or 1.0), 1e-6)
        outputs, baseline = _fit_class_priors(loss, link, is_custom, priors)
    if not settings.counts_effective_rows:
        return outputs, Baseline(baseline.loss, baseline.is_regression)
    return outputs, replace(baseline, dispersion=_compute_dispersion(targets, class_weights, priors))


def _fit_constant_targets(
    loss: Loss, link: str, is_custom: bool, preprocessor: Preprocessor, targets: TargetStatistics, target_count: int
) -> tuple[np.ndarray, Baseline]:
    shift, scale = preprocessor.target_shift, preprocessor.target_scale
    mean, is_scaled = (targets.mean - shift) / scale, shift.any() or (scale != 1).any()
    outputs = np.log(np.maximum(mean, 1e-6)) if link == "exp" else mean * (not shift.any())
    baseline = Baseline(target_count if is_scaled else np.inf, is_regression=True)
    if not (is_custom and is_scaled and link == "identity" and targets.sample):
        return outputs, baseline
    y = preprocessor.transform_targets(np.concatenate(targets.sample))
    z = np.broadcast_to(outputs, y.shape).astype(y.dtype)
    minimum = float(loss.value(y, y).mean())
    return outputs, _calibrate_baseline(
        baseline, minimum, float(loss.value(z, y).mean()), float(SquaredError().value(z, y).mean())
    )


def _fit_class_priors(loss: Loss, link: str, is_custom: bool, priors: np.ndarray) -> tuple[np.ndarray, Baseline]:
    log_priors = np.log(priors)
    outputs = {"logistic": log_priors[1:] - log_priors[0], "softmax": log_priors - log_priors.mean()}.get(link, priors)

    def compute_mean_loss(loss: Loss, is_saturated: bool = False) -> float:
        class_losses = []
        for classes in batched(range(len(priors)), _CLASSES_PER_BATCH, strict=False):
            y = encode_one_hot(np.array(classes), len(outputs), outputs.dtype)
            class_losses.append(
                loss.value(_SATURATED_LOGIT * (2 * y - 1) if is_saturated else np.tile(outputs, (len(y), 1)), y)
            )
        return float(priors @ np.concatenate(class_losses))

    if not (is_custom and link in ("logistic", "softmax")):
        return outputs, Baseline(max(compute_mean_loss(loss), 1e-6), is_regression=False)
    entropy = max(compute_mean_loss(BinaryLogLoss() if link == "logistic" else LogLoss()), 1e-6)
    minimum = compute_mean_loss(loss, is_saturated=True)
    return outputs, _calibrate_baseline(
        Baseline(entropy, is_regression=False), minimum, compute_mean_loss(loss), entropy
    )


def _calibrate_baseline(baseline: Baseline, minimum: float, constant_loss: float, reference_loss: float) -> Baseline:
    """Relate a user's loss to the built-in one, so that its offset and its factor change no step."""
    scale = (constant_loss - minimum) / reference_loss if reference_loss > 0 else 0.0
    return replace(baseline, minimum=minimum, scale=scale) if 0 < scale < np.inf else replace(baseline, loss=np.inf)


def _compute_dispersion(targets: TargetStatistics, class_weights: np.ndarray, priors: np.ndarray) -> float:
    """Return the variance of the weighted gradient divided by the weighted curvature, at the constant model.

    It is 1 for equal weights, and the rows divided by Kish's effective count for weights unrelated to the labels.
    """
    magnitude, squares = targets.weight_magnitudes @ class_weights, targets.weight_squares * class_weights**2
    if not magnitude > 0 or np.isclose(squares.sum() * targets.row_count, magnitude**2, rtol=1e-9, atol=0):
        return 1.0
    impurity = 1 - priors @ priors
    gradient_squares = (2 * (1 - priors) - impurity) / impurity if impurity > 1e-9 else np.ones_like(priors)
    return float(squares @ gradient_squares * targets.row_count / magnitude**2)
