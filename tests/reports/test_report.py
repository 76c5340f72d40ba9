from io import BytesIO

import numpy as np
import pytest
from matplotlib.image import imread

from dasknewton.reports.figures import format_class_labels, render_figure
from dasknewton.reports.metrics import ClassificationEvaluation, RegressionEvaluation
from dasknewton.reports.report import format_history_csv, render_report

HISTORY = [{"iteration": 1, "loss": 0.7}, {"iteration": 2, "loss": 0.01, "validation_loss": 0.6, "validation_score": 1}]
MARKUP = "<script>$\\bad{$ 猫\x1b"


def make_evaluation(class_count):
    rng = np.random.default_rng(0)
    if not class_count:
        return RegressionEvaluation(MARKUP, *rng.normal(size=(2, 90, 2)), None)
    classes = np.array([f"${index}\\bad{{$" for index in range(class_count)])
    batch = rng.dirichlet(np.ones(class_count), 90), np.arange(90) % class_count, None
    return ClassificationEvaluation.from_batches(MARKUP, lambda function: [function(*batch)], classes)


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("class_count", [0, 2, 3, 40])
def test_evaluation_is_drawn_in_a_third_panel(class_count):
    image = imread(BytesIO(render_figure(HISTORY, "AUC", make_evaluation(class_count), dpi=50)))
    assert image.shape[:2] == (210, 660)
    assert np.ptp(image[40:170, 480:, :3], axis=2).max() > 0.15  # the panel has colored pixels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Zürich", "Москва"], ["Zürich", "Москва"]),
        (["Customer tier gold", "Customer tier iron"], ["…r tier gold", "…r tier iron"]),
        (["Iris-versicolor", "other"], ["Iris-ve…olor", "other"]),
        (["prefix__1__suffix", "prefix__2__suffix", "other"], ["#0", "#1", "#2"]),
        (["猫", "犬"], ["#0", "#1"]),
        (["a\x1b", "b"], ["#0", "#1"]),
    ],
)
def test_class_labels_are_short_distinct_and_drawable(labels, expected):
    assert format_class_labels(np.array(labels), np.arange(len(labels))) == expected


def test_report_escapes_user_text():
    data = {
        "name": MARKUP,
        "rows": 90,
        "n_features": 1,
        "task": "classification",
        "classes": [{"label": MARKUP, "rows": 90}],
        "columns": [{"name": MARKUP, "role": "ignored", "kind": None, "reason": "constant"}],
    }
    evaluation = make_evaluation(2)
    html = render_report(data, {"model": MARKUP}, evaluation, b"", [MARKUP])
    assert "<script>" not in html and html.count("&lt;script&gt;") == 7
    assert f"<td>AUC</td><td>{evaluation.metrics['auc']:.4f}</td>" in html and "<td>constant</td>" in html


def test_history_has_a_column_for_every_key():
    expected = "iteration,loss,validation_loss,validation_score\n1,0.7,,\n2,0.01,0.6,1\n"
    assert format_history_csv(HISTORY) == expected
