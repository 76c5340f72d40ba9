"""Learning curves, and a ROC curve, confusion matrix or residual plot. pyplot's global state is not used."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import takewhile
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from dasknewton.reports.metrics import ClassificationEvaluation, Evaluation

type History = Sequence[Mapping[str, Any]]

TRAINING_COLOR, VALIDATION_COLOR, TEST_COLOR = "#0072b2", "#d55e00", "#009e73"
MAX_CLASSES, MAX_ANNOTATED_CLASSES, MAX_POINTS, MAX_LABEL_LENGTH = 30, 12, 4000, 12
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # labels and file names may contain dollar signs
    "text.usetex": False,
}


def render_figure(
    history: History,
    score_name: str,
    evaluation: Evaluation | None = None,
    *,
    validation_name: str | None = None,
    best_iteration: int | None = None,
    dpi: int = 110,
) -> bytes:
    """Return a PNG with a panel for the loss, one for the validation score if any, and one for `evaluation` if any."""
    has_validation = any("validation_score" in record for record in history)
    panel_count = 1 + has_validation + (evaluation is not None)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.4 * panel_count, 4.2), layout="constrained")
        axes = figure.subplots(1, panel_count, squeeze=False)[0]
        _plot_loss(axes[0], history)
        if has_validation:
            _plot_history(axes[1], history, "validation_score", "", VALIDATION_COLOR)
            axes[1].set(title=_format_title(f"Validation {score_name}", validation_name or ""), ylabel=score_name)
            axes[1].set_xlim(axes[0].get_xlim())
            if best_iteration is not None:
                axes[1].axvline(best_iteration, color="grey", linestyle=":", label="best iteration")
                axes[1].legend(loc="best")
        if evaluation is not None:
            _plot_evaluation(axes[-1], evaluation)
        png = BytesIO()
        figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    return png.getvalue()


def format_class_labels(classes: np.ndarray, class_indices: np.ndarray) -> list[str]:
    """Return distinct short labels that the font can draw, or else `#index`, as in the report's table of classes."""
    labels = [str(label) for label in classes[class_indices]]
    prefix_length = sum(1 for _ in takewhile(lambda characters: len(set(characters)) == 1, zip(*labels)))
    shortened = [_shorten_label(label, prefix_length) for label in labels]
    if len(set(shortened)) == len(shortened) and all(map(_has_glyph, "".join(shortened))):
        return shortened
    return [f"#{index}" for index in class_indices]


def _shorten_label(label: str, prefix_length: int) -> str:
    if len(label) > MAX_LABEL_LENGTH and prefix_length > 1:
        label = "…" + label[min(prefix_length, len(label) - MAX_LABEL_LENGTH + 1) :]
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 5]}…{label[-4:]}"


def _has_glyph(character: str) -> bool:
    return character.isprintable() and get_font(findfont(FontProperties())).get_char_index(ord(character)) != 0


def _format_title(heading: str, data_name: str) -> str:
    escaped = "".join(character if _has_glyph(character) else ascii(character)[1:-1] for character in data_name)
    return f"{heading}\n{fill(escaped, 48, max_lines=2, placeholder=' …')}".strip()


def _subsample_points(point_count: int) -> slice:
    return slice(None, None, -(-point_count // MAX_POINTS))


def _plot_history(axes: Axes, history: History, key: str, label: str, color: str) -> np.ndarray:
    """Plot `key` against the iteration, and return its values."""
    points = np.array([(record["iteration"], record[key]) for record in history if key in record], float).reshape(-1, 2)
    if len(points):
        axes.plot(*points.T, label=label, color=color, linewidth=1.2, marker="." if len(points) < 30 else None)
    axes.set_xlabel("iteration")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.grid(True, alpha=0.25)
    return points[:, 1]


def _plot_loss(axes: Axes, history: History) -> None:
    training_losses = _plot_history(axes, history, "loss", "training batches", TRAINING_COLOR)
    validation_losses = _plot_history(axes, history, "validation_loss", "validation rows", VALIDATION_COLOR)
    losses = np.append(training_losses, validation_losses)
    axes.set(title="Loss", ylabel="loss")
    if len(losses):
        axes.legend(loc="upper right")
        if losses.min() > 0 and losses.max() > 30 * losses.min():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")


def _plot_evaluation(axes: Axes, evaluation: Evaluation) -> None:
    """Each plotting function returns the heading of its panel."""
    if not isinstance(evaluation, ClassificationEvaluation):
        heading = _plot_residuals(axes, evaluation)
    elif evaluation.roc_curve is not None:
        heading = _plot_roc_curve(axes, *evaluation.roc_curve, format_class_labels(evaluation.classes, np.arange(2))[1])
    else:
        heading = _plot_confusion_matrix(axes, evaluation)
    metric_title, value = [*evaluation.format_metrics().items()][-1]
    axes.set_title(_format_title(f"{heading}, {metric_title} {value}", evaluation.name))


def _plot_roc_curve(axes: Axes, false_rates: np.ndarray, true_rates: np.ndarray, positive_label: str) -> str:
    points = _subsample_points(len(false_rates))
    axes.plot(np.append(false_rates[points], 1), np.append(true_rates[points], 1), color=TEST_COLOR)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="false positive rate", ylabel=f"true positive rate (positive: {positive_label})")
    axes.grid(True, alpha=0.25)
    return "ROC curve"


def _plot_confusion_matrix(axes: Axes, evaluation: ClassificationEvaluation) -> str:
    class_indices = np.sort(np.argsort(-evaluation.class_fractions, kind="stable")[:MAX_CLASSES])
    matrix = evaluation.compute_confusion_matrix(class_indices)
    image = axes.imshow(100 * matrix, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    labels = format_class_labels(evaluation.classes, class_indices)
    is_annotated, is_rotated = len(labels) <= MAX_ANNOTATED_CLASSES, max(map(len, labels)) > 3
    font_size, alignment = 9 if is_annotated else 6, "right" if is_rotated else "center"
    axes.set_xticks(range(len(labels)), labels, size=font_size, rotation=30 * is_rotated, ha=alignment)
    axes.set_yticks(range(len(labels)), labels, size=font_size)
    axes.set(xlabel="predicted (% of each true class)", ylabel="true")
    if is_annotated:
        for row, column in np.argwhere(matrix >= 0.005).tolist():
            fraction = matrix[row, column]
            color = "white" if fraction > 0.55 else "black"
            axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", size=8, color=color)
    else:
        axes.figure.colorbar(image, ax=axes, pad=0.02)
    return "Confusion matrix" if len(labels) == len(evaluation.classes) else f"The {len(labels)} largest classes"


def _plot_residuals(axes: Axes, evaluation: Evaluation) -> str:
    points = _subsample_points(evaluation.targets.size)
    weights = np.abs(evaluation.normalized_weights[points])
    areas = np.minimum(6 * weights / (weights.mean() or 1), 80)
    for index, (predictions, targets) in enumerate(zip(evaluation.predictions[points].T, evaluation.targets[points].T)):
        axes.scatter(predictions, targets - predictions, s=areas, alpha=0.35, linewidths=0, color=f"C{index}")
    axes.axhline(0, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="predicted", ylabel="true minus predicted")
    return "Residuals"
