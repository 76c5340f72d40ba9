"""LIBSVM files, parsed piece by piece with scikit-learn's reader."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from dasknewton.data.inference.alignment import shift_columns
from dasknewton.data.inference.labels import encode_labels
from dasknewton.data.inference.matrices import MAX_FEATURES
from dasknewton.data.options import ReadOptions
from dasknewton.data.readers.files import MAX_LINE_BYTES, File
from dasknewton.data.schema import Schema
from dasknewton.data.source import Rows
from dasknewton.errors import OptionError

_PIECE_BYTES = 2**22
_MAX_DENSE_WIDTH, _MIN_DENSE_FRACTION = 256, 0.1


def _check_options(options: ReadOptions, file: File) -> None:
    for name in ("weight", "features", "ignore", "categorical"):
        if getattr(options, name) not in (None, ()):
            raise OptionError(f"<option:{name}> applies only to tables, and {file.name} is a LIBSVM file")


def _read_pieces(file: File, options: ReadOptions) -> Iterator[tuple[int, bytes]]:
    """Yield pieces of whole lines, each with the number of lines before it."""
    remainder, line_offset = b"", 0
    for block in file.read_blocks(options.encoding, _PIECE_BYTES):
        piece, newline, remainder = (remainder + block).rpartition(b"\n")
        if len(remainder) > MAX_LINE_BYTES:
            raise file.build_line_length_error()
        if newline:
            yield line_offset, piece
            line_offset += piece.count(b"\n") + 1
    yield line_offset, remainder


def _parse_lines(text: bytes, schema: Schema | None, options: ReadOptions, requires_label: bool) -> Rows:
    """Return sparse rows. A `ValueError` describes the problem without its line number."""
    from sklearn.datasets import load_svmlight_file

    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        x, y = load_svmlight_file(io.BytesIO(text), zero_based=True)
    except OverflowError:
        raise ValueError(f"an index is above the limit of {MAX_FEATURES:,}") from None
    except ValueError as error:
        raise ValueError(f"expected 'label index:value ...' with ascending indices ({error})") from None
    if schema is None and x.shape[1] > MAX_FEATURES:
        raise ValueError(f"index {x.shape[1] - 1:,} is above the limit of {MAX_FEATURES:,}")
    if (infinite := np.isinf(x.data)).any():
        raise ValueError(f"the value at index {x.indices[infinite.argmax()]} is infinity")
    if requires_label and not np.isfinite(y).all():
        raise ValueError("the label is missing or infinite")
    if (x.indices == 0).any():
        if schema is None and options.zero_based is False:
            raise ValueError("index 0 occurs, but the indices were declared to start at 1")
        if schema is not None and options.zero_based is None and not schema.options.zero_based:
            raise OptionError(
                "index 0 occurs, but the model counts from 1. Set <option:zero_based> if this file counts from 0, or "
                "declare it one-based to drop that feature"
            )
    if schema is None:
        return Rows(x, y)
    return Rows(align_width(x, schema, options), encode_labels(y, schema) if requires_label else None)


def read_libsvm(file: File, options: ReadOptions, schema: Schema | None, requires_label: bool = True) -> Iterator[Rows]:
    """Yield sparse rows with the columns and classes of `schema`; without it, with indices and labels as written."""
    _check_options(options, file)
    for line_offset, piece in _read_pieces(file, options):
        try:
            rows = _parse_lines(piece, schema, options, requires_label)
        except ValueError:
            lines = piece.splitlines()
            while True:  # bisect to find the first invalid line
                half = max(len(lines) // 2, 1)
                try:
                    _parse_lines(b"\n".join(lines[:half]), schema, options, requires_label)
                    line_offset, lines = line_offset + half, lines[half:]
                except ValueError as error:
                    if half == 1:
                        raise OptionError(f"{file.name}, line {line_offset + 1}: {error.args[0]}") from None
                    lines = lines[:half]
        if rows.x.shape[0]:
            yield rows


def align_width(x: Any, schema: Schema, options: ReadOptions) -> Any:
    """Return sparse rows with the indices as written at the width of `schema`, dropping indices beyond it."""
    zero_based = schema.options.zero_based if options.zero_based is None else options.zero_based
    return shift_columns(x, 0 if zero_based else -1, schema.n_features)


class IndexStatistics:
    """The range of indices and the number of values in a training set."""

    def __init__(self) -> None:
        self.max_index, self.has_zero, self.row_count, self.value_count = -1, False, 0, 0

    def add_rows(self, x: Any) -> None:
        self.max_index = max(self.max_index, int(x.indices.max(initial=-1)))
        self.has_zero |= bool((x.indices == 0).any())
        self.row_count, self.value_count = self.row_count + x.shape[0], self.value_count + x.nnz

    def build_schema(self, options: ReadOptions, name: str) -> Schema:
        """Return the schema. Data with few columns or many non-zeros is stored dense, which trains faster."""
        zero_based = self.has_zero if options.zero_based is None else options.zero_based
        required_width = self.max_index + zero_based
        width = options.n_features or required_width
        if width < max(required_width, 1):
            raise OptionError(
                f"{name} has {required_width} features, more than <option:n_features> {width}"
                if required_width > 0
                else f"{name} has no features"
            )
        if width > MAX_FEATURES:
            raise OptionError(f"<option:n_features> must be <= {MAX_FEATURES:,}, got {width:,}")
        return Schema(
            width,
            sparse=width > _MAX_DENSE_WIDTH and self.value_count < _MIN_DENSE_FRACTION * self.row_count * width,
            missing_values=options.missing,
            options=ReadOptions(**{**options.to_json(), "format": "libsvm", "zero_based": zero_based}),
        )
