"""Which columns of a table are the features, the labels and the weight."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dasknewton.data.options import ColumnName, ReadOptions, as_tuple
from dasknewton.data.readers.csv_files import CsvFile
from dasknewton.data.readers.parquet_files import ParquetFile
from dasknewton.data.schema import Schema, find_columns, format_values, require_columns
from dasknewton.errors import OptionError

type Table = CsvFile | ParquetFile


class Roles(NamedTuple):
    """Column indices in one table."""

    features: list[int]
    labels: list[int]
    weights: list[int]  # at most one


def _describe_columns(table: Table) -> str:
    if len(table.names) == 1:
        return f"its only column is {table.names[0][:80]!r}; if it has more, set <option:delimiter>"
    if table.named:
        return f"its columns are {format_values(table.names, 100)}"
    return f"it has no header, so its columns are the positions 0 to {len(table.names) - 1}"


def resolve_columns(requested: ColumnName | Sequence[ColumnName] | None, table: Table, option: str) -> list[int]:
    """Return the indices of the columns that `option` lists. A name takes precedence over a position."""
    width, indices = len(table.names), []
    by_name = iter(find_columns([item for item in as_tuple(requested) if isinstance(item, str)], table.names))
    for item in as_tuple(requested):
        index = next(by_name) if isinstance(item, str) else None
        if index is None and re.fullmatch(r"-?\d+", str(item)) and -width <= int(item) < width:
            index = int(item) % (width - (int(item) < 0 and not table.names[-1]))  # -1 skips a trailing delimiter
        if index is None:
            location = f"<option:{option}> {item}: {table.file.name}"
            raise OptionError(f"{location} has no such column; {_describe_columns(table)}")
        indices.append(index)
    return list(dict.fromkeys(indices))


def assign_roles(table: Table, options: ReadOptions, requires_label: bool = True) -> Roles:
    """Return the roles that `options` give to the columns of `table`."""
    labels, weights, requested, ignored = (
        resolve_columns(getattr(options, option), table, option) for option in ("label", "weight", "features", "ignore")
    )
    if requires_label and not labels:
        raise OptionError(
            f"set <option:label> to the column of {table.file.name} to predict; {_describe_columns(table)}"
        )
    if conflicts := {*requested, *weights} & {*labels} | {*requested} & {*weights}:
        raise ValueError(f"column {table.names[min(conflicts)]!r} can be only one of label, weight and feature")
    excluded = {*labels, *weights, *ignored, *(() if requested else table.unused_indices)}
    features = [index for index in requested or range(len(table.names)) if index not in excluded]
    if not features:
        raise OptionError(f"no column of {table.file.name} is left as a feature; {_describe_columns(table)}")
    require_columns([table.names[index] for index in features + labels], table.names, table.file.name)  # no duplicates
    return Roles(features, labels, weights)


def _match_names(
    names: Sequence[str], table: Table, schema: Schema, options: ReadOptions, requires_label: bool
) -> Roles:
    """Return the roles in `table`, whose columns are taken to have the `names`."""
    features = require_columns(schema.column_names, names, table.file.name)
    if not requires_label:
        return Roles(features, [], [])
    if options.label not in (None, schema.options.label) or not schema.labels:
        labels = assign_roles(table, ReadOptions(label=options.label)).labels
    else:
        labels = require_columns(schema.labels, names, table.file.name)
    if len(labels) > 1 and None not in (order := find_columns(schema.labels, [names[index] for index in labels])):
        labels = [labels[index] for index in order if index is not None] or labels
    if options.weight not in (None, schema.options.weight):
        return Roles(features, labels, resolve_columns(options.weight, table, "weight"))
    return Roles(
        features, labels, [index for index in find_columns(as_tuple(schema.weight), names) if index is not None]
    )


def match_roles(
    table: Table, schema: Schema, options: ReadOptions, requires_label: bool, kept: Sequence[int] = ()
) -> Roles:
    """Return the indices in `table` of a training set's columns: by name if both have names, otherwise by position."""
    has_frame_names = (
        schema.columns and not schema.header and None not in find_columns(schema.column_names, table.names)
    )
    if table.named and (schema.named or has_frame_names):
        return _match_names(table.names, table, schema, options, requires_label)
    width, selection = len(table.names), (options.features, options.ignore)
    has_same_layout = options.label in (None, schema.options.label) and selection in (
        ((), ()),
        (schema.options.features, schema.options.ignore),
    )
    if has_same_layout and width == len(schema.header):
        return _match_names(schema.header, table, schema, options, requires_label)
    label_names = set(schema.labels)
    unlabelled = [name for name in schema.header if name not in label_names]
    if has_same_layout and width == len(unlabelled) and not requires_label:
        return _match_names(unlabelled, table, schema, options, False)
    if not requires_label and width == schema.n_features:
        return Roles(list(range(width)), [], [])
    if options.label is None and table.named and schema.labels and None not in find_columns(schema.labels, table.names):
        options = replace(options, label=schema.labels)
    roles, kept_indices = assign_roles(table, options, requires_label), set(kept)
    for features in (roles.features, [index for index in roles.features if index not in kept_indices]):
        if len(features) == schema.n_features:
            return roles._replace(features=features) if requires_label else Roles(features, [], [])
    raise OptionError(
        f"{table.file.name} has {len(roles.features)} feature columns, and the model expects {schema.n_features}. "
        "Without names on both sides they match by position: list the others in <option:ignore>"
    )
