"""The report of a fit as one self-contained HTML page, and its history as CSV."""

import csv
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from io import StringIO
from typing import Any

from dasknewton.reports.metrics import Evaluation

MAX_TABLE_ROWS = 300
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #222 }
img { max-width: 100% }
table { border-collapse: collapse }
th, td { text-align: left; padding: .15em 2em .15em 0; border-bottom: 1px solid #ddd }
.warning { background: #fff3cd; padding: .6em 1em }
"""


def format_history_csv(history: Sequence[Mapping[str, Any]]) -> str:
    """Return one line per iteration. A value that an iteration did not compute is an empty field."""
    text = StringIO()
    writer = csv.DictWriter(text, [*{key: None for record in history for key in record}], lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue()


def _render_element(tag: str, text: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(str(text))}</{tag}>"


def _render_table(rows: Iterable[Iterable[object]], header: Sequence[str] = ()) -> str:
    lines = ["".join(_render_element("td", cell) for cell in row) for row in rows]
    if len(lines) > MAX_TABLE_ROWS:
        lines[MAX_TABLE_ROWS:] = [_render_element("td", f"and {len(lines) - MAX_TABLE_ROWS:,} more")]
    header_line = "".join(_render_element("th", name) for name in header)
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in (header_line, *lines) if line) + "</table>"


def render_report(
    data: Mapping[str, Any], fit: Mapping[str, Any], evaluation: Evaluation, png: bytes, warnings: Sequence[str] = ()
) -> str:
    """Return the HTML. `data` is the result of `dasknewton.data.describe`; the items of `fit` are listed verbatim."""
    title = f"Model of {data['name']}"
    parts = [
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{_render_element("title", title)}',
        f"<style>{STYLE}</style></head><body>",
        _render_element("h1", title),
        *(_render_element("p", warning, ' class="warning"') for warning in warnings),
        _render_element("h2", "Scores"),
        _render_element("p", f"On {evaluation.caption}."),
        _render_table(reversed(evaluation.format_metrics().items())),
        f'<p><img alt="Learning curves and test results" src="data:image/png;base64,{b64encode(png).decode()}"></p>',
        _render_element("h2", "Fit"),
        _render_table((key.replace("_", " "), value) for key, value in fit.items() if value is not None),
        _render_element("h2", "Data"),
        _render_element("p", f"{data['rows']:,} rows and {data['n_features']:,} features, for {data['task']}."),
    ]
    if data.get("classes"):
        class_rows = ((index, entry["label"], f"{entry['rows']:,}") for index, entry in enumerate(data["classes"]))
        parts.append(_render_table(class_rows, ("#", "class", "rows")))
    if data.get("columns"):
        header = ("name", "role", "kind", "categories", "reason")
        column_rows = ([column.get(key) or "" for key in header] for column in data["columns"])
        parts += [_render_element("h2", "Columns"), _render_table(column_rows, header)]
    return "\n".join([*parts, "</body></html>\n"])
