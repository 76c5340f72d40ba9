"""Statistics and raw rows of one CSV or Parquet table. Its batches are the partitions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasknewton.data.inference import parsing
from dasknewton.data.inference.categories import (
    canonicalize_categories,
    canonicalize_text,
    count_rows,
    encode_text,
    fold_text,
)
from dasknewton.data.inference.labels import find_classes, has_total_row, sum_labels
from dasknewton.data.inference.parsing import InvalidValueError, ValueFormat, parse_values
from dasknewton.data.inference.roles import Roles, Table, match_roles, resolve_columns
from dasknewton.data.inference.type_inference import ColumnStatistics, TypeInferenceError, infer_value_formats
from dasknewton.data.options import ReadOptions, as_tuple
from dasknewton.data.readers.csv_files import CsvFile
from dasknewton.data.readers.files import File
from dasknewton.data.readers.parquet_files import ParquetFile
from dasknewton.data.schema import Column, Schema, format_values, parse_float, parse_numeric_markers
from dasknewton.data.source import Rows
from dasknewton.errors import OptionError

type Statistics = dict[int, ColumnStatistics]

_UNTYPED_METADATA = {"untyped": "true"}
# The remedies for values that may only contradict types inferred from the first rows, and for all others.
_TYPE_REMEDIES = {
    "numeric": "Correct it, list it in <option:missing>, or list the column in <option:categorical> or <option:ignore>",
    "boolean": "Correct it, or list it in <option:missing>",
    "date": "Correct it, list it in <option:missing>, or set <option:date_format>",
    "decimal": "Set <option:decimal> to ',' if it is a decimal comma, or to '.' if it separates thousands",
}
_REMEDIES = {
    "infinity": "Correct it, or list inf and -inf in <option:missing>",
    "required": "Fill it in or drop the row",
    "marker": "Fill it in or drop the row; if it is a class, list the label column in <option:categorical>",
    "spelling": "Use one spelling; if they are two classes, list the label column in <option:categorical>",
    "class": "Drop the row, or train on data that has this class",
}


class TableBatch(NamedTuple):
    rows: Rows  # during inference, text labels are a `pandas.Categorical` and categorical features are 0
    categories: dict[int, pa.DictionaryArray]  # during inference, the canonical text of each categorical feature
    arrays: dict[int, pa.Array]  # by index in the table


def open_table(file: File, options: ReadOptions, schema: Schema | None) -> Table:
    if file.detect_format(options) == "parquet":
        return ParquetFile(file)
    requested = [*as_tuple(options.label), *as_tuple(options.weight), *options.features, *options.ignore]
    names = [name for name in requested if isinstance(name, str)]
    if schema is None or schema.named:
        return CsvFile(file, options, [*names, *((schema and schema.feature_names) or ())])
    return CsvFile(file, options, names, {value for column in schema.columns for value in column.category_codes})


class TableReader:
    """Reads the features, labels and weight of a table. Statistics, columns and formats are in that order."""

    def __init__(self, table: Table, roles: Roles, schema: Schema, options: ReadOptions) -> None:
        self.table, self.roles, self.schema = table, roles, schema
        self.options = replace(options, missing=tuple(dict.fromkeys(schema.missing_values + options.missing)))
        self.indices = roles.features + roles.labels + roles.weights
        self.delimiter = table.delimiter if isinstance(table, CsvFile) else None
        self.label_spellings: dict[str, str] = {}
        if isinstance(table, CsvFile) and len({*roles.features, *table.unused_indices}) == len(table.names):
            table.keep_empty_rows()

    @cached_property
    def head(self) -> dict[int, pa.Array]:
        """The first rows; empty only if the table has none."""
        batches = chain([self.table.read_head()], self.table.read_batches(self.indices, {}, None))
        return next((batch for batch in batches if len(batch.get(self.indices[0], ()))), {})

    def update_statistics(self, statistics: Statistics, batch: dict[int, pa.Array]) -> None:
        label_positions = range(len(self.roles.features), len(self.indices))
        for position, column_statistics in statistics.items():
            array, name = batch[self.indices[position]], self.table.names[self.indices[position]]
            array = parsing.decode_array(array, name) if position in label_positions else array
            date_format = self.options.date_format
            if date_format is None and position < len(self.schema.columns):
                date_format = self.schema.columns[position].date_format
            column_statistics.update(array, name, self.options.missing, date_format)

    def update_parsed_statistics(
        self,
        statistics: Statistics,
        batch: TableBatch,
        columns: list[Column],
        formats: list[ValueFormat],
        sample: Statistics,
    ) -> None:
        """Like `update_statistics`, but reuse the parsed values where `sample` shows a format that parsing enforces."""
        remaining = dict(statistics)
        for position, (column, value_format) in enumerate(zip(columns[: len(self.roles.features)], formats)):
            counts = sample[position].counts
            if column.kind == "date" or (column.kind == "numeric" and counts[","] and not value_format.unit):
                row_count = int(np.count_nonzero(~np.isnan(batch.rows.x[:, position])))
                remaining.pop(position).add_values(column.kind, row_count, [value_format.date_format])
            elif column.kind == "categorical" and counts["text"] and not counts["dictionary"]:
                text = batch.categories[position]
                remaining.pop(position).update_distinct(text.dictionary, count_rows(text), (), self.options.date_format)
        self.update_statistics(remaining, batch.arrays)

    def compute_statistics(self, is_complete: bool, positions: Iterable[int] | None = None) -> Statistics:
        """Return the statistics of all rows if `is_complete`, and otherwise of the first rows."""
        positions = range(len(self.indices)) if positions is None else positions
        statistics = {position: ColumnStatistics() for position in positions}
        for batch in self.table.read_batches(self.indices, {}, None) if is_complete else [self.head]:
            self.update_statistics(statistics, batch)
        return statistics

    def infer_formats(self, columns: Sequence[Column], statistics: Statistics) -> list[ValueFormat]:
        arguments = self.options, self.table.file.name, self.delimiter, self.schema.options.decimal
        return infer_value_formats(columns, statistics, *arguments)

    def _can_convert_early(self, index: int, kind: str, value_format: ValueFormat) -> bool:
        """Return whether the first rows show that the CSV parser can convert a column without hiding any evidence."""
        if index in self.table.typed_indices or not value_format.allows_cast(kind):
            return False
        text = parsing.mask_values(self.head[index], ("", *parsing.MISSING_WORDS)).drop_null()
        if kind == "numeric" and not pc.ascii_is_decimal(text).false_count:
            lengths = pc.unique(pc.binary_length(text)).to_pylist()
            if (len(lengths) < 2 and lengths != [1]) or (self.delimiter == ";" and not value_format.decimal):
                return False  # Later rows may be zero-padded, or have thousands separators.
        if kind == "numeric" and value_format.decimal == ",":
            text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
        return parsing.cast_text(text, parsing.PLAIN_TYPES[kind]) is not None

    def read_batches(
        self, columns: Sequence[Column], formats: list[ValueFormat], is_training: bool, kept: Sequence[int] = ()
    ) -> Iterator[TableBatch]:
        """Yield raw rows at full precision. Unless `is_training`, categories and classes are those of the schema."""
        decimal = "," if any(value_format.decimal == "," for value_format in formats) else None
        kinds = {
            index: column.kind
            for index, column, value_format in zip(self.indices, columns, formats)
            if (column.kind != "numeric" or (value_format.decimal == ",") == (decimal == ","))
            and not column.is_empty
            and self._can_convert_early(index, column.kind, value_format)
        } | dict.fromkeys(kept, "verbatim")
        columns = [replace(column, name=self.table.names[index]) for index, column in zip(self.indices, columns)]
        row_count, label_sums = 0, []
        for arrays in self.table.read_batches({*self.indices, *kept}, kinds, decimal):
            if not (batch_row_count := len(arrays[self.indices[0]])):
                continue
            try:
                batch = self._parse_batch(arrays, columns, formats, is_training)
            except InvalidValueError as error:
                error_type = TypeInferenceError if error.cause in _TYPE_REMEDIES else OptionError
                location = f"{self.table.locate_row(row_count + error.row)}, column {error.column!r}"
                raise error_type(f"{location}: {error.problem}. {(_TYPE_REMEDIES | _REMEDIES)[error.cause]}") from None
            row_count += batch_row_count
            label_sums += [sum_labels(batch.rows.y)] if self.roles.labels else []
            yield batch
        if label_sums and has_total_row(label_sums):
            raise ValueError(f"{self.table.locate_row(row_count - 1)} is a total row: its label is the others' sum")

    def _parse_batch(
        self, arrays: dict[int, pa.Array], columns: list[Column], formats: list[ValueFormat], is_training: bool
    ) -> TableBatch:
        items = list(zip([arrays[index] for index in self.indices], columns, formats))
        feature_count, categories = len(self.roles.features), {}
        x = self._parse_floats(items[:feature_count])
        if x is None:
            values = []
            for position, (array, column, value_format) in enumerate(items[:feature_count]):
                if column.kind != "categorical":
                    values.append(parse_values(array, column, value_format))
                    continue
                text = canonicalize_categories(array, column.name, value_format.missing)
                values.append(np.zeros(len(text), np.float32) if is_training else encode_text(text, column))
                categories[position] = text
            x = np.stack(values).T
        labels = [self._parse_label(*item, is_training) for item in items[feature_count:][: len(self.roles.labels)]]
        y = np.column_stack(labels) if len(labels) > 1 else labels[0] if labels else None
        w = None
        if self.roles.weights:  # Zero is a weight, even if it marks a missing feature.
            array, column, value_format = items[-1]
            missing = tuple(marker for marker in value_format.missing if parse_float(marker) != 0)
            w = _parse_required(array, column, replace(value_format, missing=missing), "weight")
        return TableBatch(Rows(x, y, w), categories, arrays)

    def _parse_floats(self, items: list[tuple[Any, ...]]) -> np.ndarray | None:
        """Return valid columns of one floating-point type, converted in one call; otherwise None."""
        if all(pa.types.is_floating(array.type) and column.kind == "numeric" for array, column, _ in items):
            with suppress(InvalidValueError, pa.ArrowInvalid):
                values = parse_values(pa.concat_arrays([item[0] for item in items]), Column(""), items[0][2])
                return values.reshape(len(items), -1).T
        return None

    def _parse_label(self, array: pa.Array, column: Column, value_format: ValueFormat, is_training: bool) -> Any:
        labels: Any
        if column.kind == "categorical":
            is_literal = not is_training or column.name in self.schema.options.categorical
            labels = self._parse_text_label(array, column.name, is_literal)
        elif is_training or self.schema.classes is not None:  # A class may equal a numeric marker, such as 0 or -1.
            missing = tuple(marker for marker in value_format.missing if not parse_numeric_markers([marker]))
            labels = _parse_required(array, column, replace(value_format, missing=missing), "label")
        else:
            labels = _parse_required(array, column, value_format, "label")
        if is_training:
            return labels
        if self.schema.classes is None:
            return labels[:, None]
        indices, values = pd.factorize(labels)
        if ((codes := find_classes(np.asarray(values), self.schema.classes)[indices]) < 0).any():
            row, classes = int(codes.argmin()), format_values(self.schema.classes.tolist(), 20)
            problem = f"the label {array[row].as_py()!r} is none of the classes {classes}"
            raise InvalidValueError(column.name, row, problem, "class")
        return codes

    def _parse_text_label(self, array: pa.Array, name: str, is_literal: bool) -> pd.Categorical:
        missing = self.options.missing
        text = canonicalize_text(array, name, missing if is_literal else parsing.MISSING_WORDS + missing)
        if text.null_count:
            row = pc.index(text.is_null(), True).as_py()
            if (word := str(array[row].as_py()).strip()) in parsing.MISSING_WORDS and word not in missing:
                raise InvalidValueError(name, row, f"the label {word!r} may mean that it is missing", "marker")
            raise InvalidValueError(name, row, "the label is missing", "required")
        labels = pd.Categorical.from_codes(text.indices.to_numpy(), pd.Index(text.dictionary.to_pylist(), object))
        for label, key in () if is_literal else zip(labels.categories, fold_text(text.dictionary).to_pylist()):
            if (earlier := self.label_spellings.setdefault(key, label)) != label:
                problem = f"the labels {label!r} and {earlier!r} differ only in spelling"
                raise InvalidValueError(name, int(np.argmax(labels == label)), problem, "spelling")
        return labels


def _parse_required(array: pa.Array, column: Column, value_format: ValueFormat, role: str) -> np.ndarray:
    values = parse_values(array, column, value_format)
    if (is_missing := np.isnan(values)).any():
        raise InvalidValueError(column.name, int(is_missing.argmax()), f"the {role} is missing", "required")
    return values.astype(np.float64, copy=False)


def read_tables(
    files: list[File], schema: Schema, options: ReadOptions, requires_label: bool, keep: Sequence[Any] = ()
) -> Iterator[tuple[Rows, pa.Table, File]]:
    """Yield each batch of `files` with the types of a training set, with the columns `keep` and its file."""
    label_dtype = "f" if schema.classes is None else schema.classes.dtype.kind
    label = Column("", "numeric" if label_dtype in "iuf" else "boolean" if label_dtype == "b" else "categorical")
    features, is_empty = [schema.get_column(index) for index in range(schema.n_features)], True
    for file in files:
        if not (table := open_table(file, options, schema)).names:
            continue
        is_empty, kept = False, resolve_columns(keep, table, "keep")
        reader = TableReader(table, match_roles(table, schema, options, requires_label, kept), schema, options)
        if not reader.head:
            continue
        columns = features + [label] * len(reader.roles.labels) + [Column("")] * len(reader.roles.weights)
        positions = [position for position, column in enumerate(columns) if column.kind != "categorical"]
        formats, statistics = None, reader.compute_statistics(False, positions)
        if all(item.counts["present"] or columns[position].kind != "date" for position, item in statistics.items()):
            with suppress(TypeInferenceError):
                formats = reader.infer_formats(columns, statistics)
        formats = formats or reader.infer_formats(columns, reader.compute_statistics(True, positions))
        metadata = {index: None if index in table.typed_indices else _UNTYPED_METADATA for index in kept}
        for rows, _, arrays in reader.read_batches(columns, formats, False, kept):
            fields = [pa.field(table.names[index], arrays[index].type, metadata=metadata[index]) for index in kept]
            yield rows, pa.table([arrays[index] for index in kept], pa.schema(fields)), file
    if is_empty:
        raise ValueError(f"{files[0].name} is empty")
