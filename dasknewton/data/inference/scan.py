"""A pass over a set of files that infers their types, categories, classes and width, and spills their rows."""

import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa

from dasknewton.data.inference import labels
from dasknewton.data.inference.categories import CategoryCounts, encode_text, infer_categories
from dasknewton.data.inference.labels import LabelStatistics
from dasknewton.data.inference.roles import Table, assign_roles, match_roles, resolve_columns
from dasknewton.data.inference.tables import Statistics, TableReader, open_table, read_tables
from dasknewton.data.inference.type_inference import (
    ColumnStatistics,
    TypeInferenceError,
    check_total_row,
    infer_column_type,
    merge_by_column,
)
from dasknewton.data.options import ReadOptions
from dasknewton.data.readers import libsvm
from dasknewton.data.readers.files import File
from dasknewton.data.schema import Column, Schema, find_columns, format_values
from dasknewton.data.source import Rows, compute_block_length, convert_layout, regroup_rows
from dasknewton.data.storage.spill import SpillBuffer
from dasknewton.data.storage.store import Contents
from dasknewton.errors import OptionError

type ProgressCallback = Callable[[int, float], None]  # receives the row count and the fraction of bytes read

_MAX_TEXT_MEMORY_BYTES = 2**24


class ProgressMeter:
    """Counts rows and reports progress."""

    def __init__(self, files: list[File], progress: ProgressCallback | None) -> None:
        self.progress, self.row_count = progress, 0
        offsets = np.cumsum([0, *(file.size for file in files)]).tolist()
        self.offsets, self.total_bytes = {id(file): offset for file, offset in zip(files, offsets)}, max(offsets[-1], 1)

    def add_rows(self, rows: Rows, file: File) -> None:
        self.row_count += rows.x.shape[0]
        if self.progress:
            self.progress(
                self.row_count, (self.offsets[id(file)] + file.get_fraction_read() * file.size) / self.total_bytes
            )

    def report_completion(self) -> None:
        if self.progress:
            self.progress(self.row_count, 1.0)


def _build_blocks(batches: Iterable[Rows], schema: Schema) -> Iterator[Rows]:
    has_dates = any(column.kind == "date" for column in schema.columns)
    for x, y, w in regroup_rows(batches, compute_block_length(schema.n_features, schema.sparse)):
        yield Rows(convert_layout(x.astype(np.float64, copy=False) if has_dates else x, schema.sparse), y, w)


def _add_labels(statistics: LabelStatistics | None, y: Any) -> LabelStatistics:
    batch = LabelStatistics.from_labels(y.ravel())
    return batch if statistics is None else LabelStatistics.merge([statistics, batch])


def _infer_task(schema: Schema, statistics: LabelStatistics, kind: str, name: str) -> Schema:
    """Return `schema` with the task and classes that the labels of the files `name` imply."""
    values, target_count = statistics.values, max(len(schema.labels), 1)
    task = "regression" if target_count > 1 else schema.options.task
    label = f"the label {schema.labels[0]!r}" if schema.labels else f"the label of {name}"
    if kind == "numeric":
        if task == "regression" or (task is None and statistics.is_fractional and len(values) != 2):
            return replace(schema, task="regression", n_targets=target_count, flat_target=target_count == 1)
        if task is None and len(values) > 2:
            raise OptionError(
                f"{label} holds integers ({format_values(map(int, values), 8)}), which may be classes or amounts: set "
                "<option:task> to classification or regression"
            )
        if np.abs(values).max() >= 2**53:
            raise OptionError(f"{label} has too many digits to be exact as a number: list it in <option:categorical>")
    dtype = {"boolean": bool, "categorical": object}.get(kind, np.float64 if statistics.is_fractional else np.int64)
    return replace(schema, task="classification", classes=labels.infer_classes(statistics).astype(dtype))


def _scan_libsvm(
    files: list[File], name: str, options: ReadOptions, directory: str | None, meter: ProgressMeter
) -> Contents:
    extent, statistics, spill = libsvm.IndexStatistics(), None, SpillBuffer(directory)
    for file in files:
        for rows in libsvm.read_libsvm(file, options, None):
            extent.add_rows(rows.x)
            statistics = _add_labels(statistics, rows.y)
            spill.add_rows(rows)
            meter.add_rows(rows, file)
    if statistics is None:
        raise ValueError(f"{name} has no rows")
    schema = _infer_task(extent.build_schema(options, name), statistics, "numeric", name)
    batches = (
        Rows(libsvm.align_width(x, schema, options), labels.encode_labels(y, schema)) for x, y, _ in spill.drain_rows()
    )
    return Contents(schema, name, _build_blocks(batches, schema), {})


class _TrainingTables:
    """The tables of a training set, with the names and roles that the first table and the options determine."""

    def __init__(self, files: list[File], options: ReadOptions) -> None:
        tables = (table for file in files if (table := open_table(file, options, None)).names)
        if (first := next(tables, None)) is None:
            raise ValueError(f"{files[0].name} is empty")
        ignored = [str(item) for item in options.ignore if len(files) > 1 and not str(item).lstrip("-").isdigit()]
        # Ignored columns that only later parts have.
        self.absent = [name for name, index in zip(ignored, find_columns(ignored, first.names)) if index is None]
        self.files, self.options, self.first, names = files, options, first, first.names
        self.roles = assign_roles(first, replace(options, ignore=tuple(set(options.ignore) - set(self.absent))))
        if len(self.roles.labels) > 1 and options.task == "classification":
            raise OptionError("a classification has one <option:label>; several make a regression")
        categorical = tuple(names[index] for index in resolve_columns(options.categorical, first, "categorical"))
        self.categorical_names = set(categorical)
        self.schema = Schema(
            n_features=len(self.roles.features),
            columns=tuple(Column(names[index]) for index in self.roles.features),
            named=first.named,
            labels=tuple(names[index] for index in self.roles.labels),
            weight=names[self.roles.weights[0]] if self.roles.weights else None,
            header=(*names, *self.absent),
            missing_values=options.missing,
            options=replace(options, categorical=categorical),
        )

    def _check_header(self, table: Table) -> None:
        names = [name for index, name in enumerate(table.names) if index not in table.unused_indices]
        if table is self.first or not (table.named and self.schema.named) or self.options.features:
            return
        known = set(find_columns(dict.fromkeys(self.schema.header), list(dict.fromkeys(names))))
        if extra := [name for index, name in enumerate(dict.fromkeys(names)) if index not in known]:
            raise OptionError(
                f"{table.file.name} has the columns {format_values(extra)}, which {self.first.file.name} lacks: add "
                "them to every part, or list them in <option:ignore>"
            )

    def __iter__(self) -> Iterator[TableReader]:
        """Yield a reader for each table that has rows."""
        absent, spellings = self.absent, dict[str, str]()
        for file in self.files:
            table = self.first if file is self.first.file else open_table(file, self.options, self.schema)
            if not table.names:
                continue
            self._check_header(table)
            absent = [name for name, index in zip(absent, find_columns(absent, table.names)) if index is None]
            roles = self.roles if table is self.first else match_roles(table, self.schema, self.options, True)
            if len(roles.weights) != len(self.roles.weights):
                raise ValueError(f"{file.name} lacks the weight column {self.schema.weight!r}")
            reader = TableReader(table, roles, self.schema, self.options)
            reader.label_spellings = spellings
            if reader.head:
                yield reader
        resolve_columns(absent, self.first, "ignore")

    def infer_columns(self, statistics: Statistics) -> list[Column]:
        """Return the types of the features, labels and weight."""
        schema, categorical = self.schema, self.categorical_names
        columns = [
            Column(name, "categorical")
            if name in categorical
            else infer_column_type(name, statistics[index], self.options.date_format)
            for index, name in enumerate(schema.column_names)
        ]
        counts, kind = statistics[schema.n_features].counts, "categorical"
        is_typed_text = self.roles.labels[0] in self.first.typed_indices and counts["text"]
        if len(schema.labels) > 1 or self.options.task == "regression":
            kind = "numeric"
        elif schema.labels[0] not in categorical and not (counts["padded"] and not counts["."]):
            if counts["boolean"] == counts["present"] > 0:
                kind = "boolean"
            elif 2 * counts["numeric"] > counts["present"] and not is_typed_text:
                kind = "numeric"
        return columns + [Column(name, kind) for name in schema.labels] + [Column("")] * len(self.roles.weights)


class _TrainingPass:
    """One pass that spills the rows of all tables, and reduces their statistics.

    Without `statistics`, which has those of each table, types and formats come from the first rows. The pass then
    raises `TypeInferenceError` unless the statistics of all rows confirm them.
    """

    def __init__(
        self, tables: _TrainingTables, statistics: list[Statistics] | None, directory: str | None, meter: ProgressMeter
    ) -> None:
        self.tables, self.meter, self.spill, meter.row_count = tables, meter, SpillBuffer(directory), 0
        self.text_file = SpooledTemporaryFile(_MAX_TEXT_MEMORY_BYTES, dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.text_file.close)
        self.category_counts: dict[int, CategoryCounts] = {}
        self.label_statistics: LabelStatistics | None = None
        self.label_markers: set[float] = set()
        self.decimals: set[str | None] = set()
        self.columns = tables.infer_columns(merge_by_column(*statistics)) if statistics else []
        total: Statistics = {}
        for index, reader in enumerate(tables):
            total = merge_by_column(total, self._read_table(reader, statistics[index] if statistics else None))
        columns = tables.infer_columns(total) if total else []
        if [replace(column, is_empty=False) for column in columns] != self.columns:
            raise TypeInferenceError("the files changed while they were read")
        self.columns = columns

    def _read_table(self, reader: TableReader, known: Statistics | None) -> Statistics:
        sample, name = known or reader.compute_statistics(False), reader.table.file.name
        self.columns = [replace(column, is_empty=False) for column in self.columns or self.tables.infer_columns(sample)]
        formats, schema = reader.infer_formats(self.columns, sample), self.tables.schema
        statistics = known or {position: ColumnStatistics() for position in sample}
        for batch in reader.read_batches(self.columns, formats, is_training=True):
            rows, categories, _ = batch
            if not known:
                reader.update_parsed_statistics(statistics, batch, self.columns, formats, sample)
            counts = {index: CategoryCounts.from_text(text) for index, text in categories.items()}
            self.category_counts = merge_by_column(self.category_counts, counts)
            self.label_statistics = _add_labels(self.label_statistics, rows.y)
            if isinstance(y := rows.y, np.ndarray):
                self.label_markers.update(marker for marker in schema.missing_numbers if marker in y)
            pickle.dump(categories, self.text_file, protocol=5)
            self.spill.add_rows(rows)
            self.meter.add_rows(rows, reader.table.file)
        confirmed = reader.infer_formats(self.columns, merge_by_column(sample, statistics))
        if [item.decimal == "," for item in confirmed] != [item.decimal == "," for item in formats]:
            raise TypeInferenceError(f"{name} changed while it was read")
        self.decimals.update(item.decimal for item in confirmed)
        for index, column in enumerate(self.columns):
            if column.kind == "categorical" and column.name not in self.tables.categorical_names:
                check_total_row(column.name, statistics[index], name)
        return statistics

    def _read_categories(self) -> Iterator[dict[int, pa.DictionaryArray]]:
        end = self.text_file.seek(0, 2)
        self.text_file.seek(0)
        while self.text_file.tell() < end:
            yield pickle.load(self.text_file)

    def _recount_categories(self, candidates: dict[int, pa.Array]) -> dict[int, CategoryCounts]:
        total: dict[int, CategoryCounts] = {}
        for batch in self._read_categories():
            counts = {index: CategoryCounts.from_text(batch[index], values) for index, values in candidates.items()}
            total = merge_by_column(total, counts)
        return total

    def build_contents(self, name: str) -> Contents:
        if self.label_statistics is None:
            raise ValueError(f"{name} has no rows")
        feature_count = self.tables.schema.n_features
        schema = _infer_task(self.tables.schema, self.label_statistics, self.columns[feature_count].kind, name)
        # One of two classes, such as 0 or -1, may also mark missing features.
        if (markers := self.label_markers) and (schema.classes is None or len(schema.classes) > 2):
            raise ValueError(f"the label is {min(markers):g} in some rows, which is declared missing: drop those rows")
        columns, rare = infer_categories(self.columns[:feature_count], self.category_counts, self._recount_categories)
        decimal = min(filter(None, self.decimals), default=None)
        schema = replace(schema, columns=columns, options=replace(schema.options, decimal=decimal))

        def encode_batches() -> Iterator[Rows]:
            for (x, y, w), categories in zip(self.spill.drain_rows(), self._read_categories(), strict=True):
                for index, text in categories.items():
                    x[:, index] = encode_text(text, columns[index], rare[index])
                yield Rows(x, labels.encode_labels(y, schema), w)

        rare_values = {index: tuple(values.to_pylist()) for index, values in rare.items()}
        return Contents(schema, name, _build_blocks(encode_batches(), schema), rare_values)


def _scan_tables(
    files: list[File], name: str, options: ReadOptions, directory: str | None, meter: ProgressMeter
) -> Contents:
    tables = _TrainingTables(files, options)
    with suppress(TypeInferenceError):
        return _TrainingPass(tables, None, directory, meter).build_contents(name)
    statistics = [reader.compute_statistics(True) for reader in tables]
    return _TrainingPass(tables, statistics, directory, meter).build_contents(name)


def _is_libsvm(files: list[File], options: ReadOptions, schema: Schema | None) -> bool:
    first = next((file for file in files if file.size), files[0])
    file_format = first.detect_format(options)
    if file_format == "csv" and schema and schema.options.format == "libsvm" and not options.format:
        return not first.read_head(options.encoding).strip(b"+-.0123456789 \r\n")  # only labels, without features
    return file_format == "libsvm"


def read_with_schema(
    files: list[File],
    schema: Schema,
    options: ReadOptions,
    meter: ProgressMeter,
    requires_label: bool,
    keep: Sequence[Any] = (),
) -> Iterator[tuple[Rows, pa.Table]]:
    """Yield batches of files in any format with the types and classes of `schema`, and their columns `keep`."""
    if not _is_libsvm(files, options, schema):
        batches = read_tables(files, schema, options, requires_label, keep)
    elif keep:
        raise OptionError(f"<option:keep> applies only to tables, and {files[0].name} is a LIBSVM file")
    else:
        length = 16 * compute_block_length(schema.n_features, schema.sparse)  # bounds a batch that is made dense
        batches = (
            (rows, pa.table({}), file)
            for file in files
            for rows in regroup_rows(libsvm.read_libsvm(file, options, schema, requires_label), length)
        )
    has_weights = set()
    for rows, kept, file in batches:
        has_weights.add(rows.w is not None)
        if len(has_weights) > 1:
            raise ValueError(f"{file.name}: some parts have the weight column and others lack it")
        yield rows, kept
        meter.add_rows(rows, file)
    meter.report_completion()


def scan_files(
    files: list[File],
    name: str,
    options: ReadOptions,
    schema: Schema | None,
    spill_directory: str | None,
    progress: ProgressCallback | None,
) -> Contents:
    """Read and validate every row. The blocks of the result come from `spill_directory`, or from memory if None."""
    meter = ProgressMeter(files, progress)
    if schema is None:
        scan_format = _scan_libsvm if _is_libsvm(files, options, None) else _scan_tables
        contents = scan_format(files, name, options, spill_directory, meter)
        meter.report_completion()
        return contents
    spill = SpillBuffer(spill_directory)
    for rows, _ in read_with_schema(files, schema, options, meter, requires_label=True):
        spill.add_rows(rows)
    if not spill.row_count:
        raise ValueError(f"{name} has no rows")
    return Contents(schema, name, _build_blocks(spill.drain_rows(), schema), {})
