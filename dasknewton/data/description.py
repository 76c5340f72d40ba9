"""A description of a data set's inferred types and roles, for the user to check."""

from collections import defaultdict
from typing import Any

from dasknewton.data.schema import Schema
from dasknewton.data.source import Source

_MAX_LISTED_ITEMS = 12
_GROUPS = ("label", "classes", "weight", "numeric", "boolean", "date", "categorical", "identifier", "empty", "ignored")


def _describe_columns(schema: Schema) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for column in schema.columns:
        category_count = len(column.category_codes)
        kind = "identifier" if column.kind == "categorical" and not category_count else column.kind
        entries[column.name] = {"role": "feature", "kind": "empty" if column.is_empty else kind}
        entries[column.name] |= {"categories": category_count} | ({"unit": column.unit} if column.unit else {})
    for name in schema.labels:
        entries[name] = {"role": "label", "kind": "numeric" if schema.classes is None else "categorical"}
    if schema.weight is not None:
        entries[schema.weight] = {"role": "weight", "kind": "numeric"}
    names = schema.header or list(entries)
    for name, reason in schema.excluded_columns.items():
        entries.setdefault(name, {})["reason"] = reason
    return [{"name": name, "role": "ignored", "kind": None, "categories": 0, **entries[name]} for name in names]


def describe(source: Source) -> dict[str, Any]:
    """Return the row count, task, classes and columns as JSON values. An unused column has a `reason`."""
    schema, counts = source.schema, source.class_counts
    pairs = () if counts is None or schema.classes is None else zip(schema.classes.tolist(), counts.tolist())
    return {
        "name": source.name,
        "rows": source.n_rows,
        "task": schema.task,
        "classes": [{"label": label, "rows": row_count} for label, row_count in pairs],
        "n_features": schema.n_features,
        "sparse": schema.sparse,
        "columns": _describe_columns(schema),
    }


def describe_text(source: Source) -> str:
    """Return the result of `describe` as a few lines. Unused columns are all listed, and other lists are truncated."""
    description = describe(source)
    features = f"{description['n_features']:,} {'sparse ' if description['sparse'] else ''}features"
    lines = [f"{description['name']}: {description['rows']:,} rows, {features}, {description['task']}"]
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for item in description["classes"]:
        groups["classes", ""].append(f"{item['label']} ({item['rows']:,})")
    for column in description["columns"]:
        name, note = column["name"] or "(no name)", column["categories"] or column.get("unit")
        group = column["kind"] if column["role"] == "feature" else column["role"]
        groups[group, column.get("reason", "")].append(f"{name} ({note})" if note else name)
    for (group, reason), items in sorted(groups.items(), key=lambda item: _GROUPS.index(item[0][0])):
        prefix = "" if source.schema.named or group == "classes" or not source.schema.header else "column "
        if reason:
            text = f"{', '.join(items)} ({reason})"
        else:
            omitted_count = len(items) - _MAX_LISTED_ITEMS
            text = ", ".join(items[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
        lines.append(f"  {group + ':':<13}{prefix}{text}")
    return "\n".join(lines)
