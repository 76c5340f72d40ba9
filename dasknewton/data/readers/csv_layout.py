"""The dialect and header of a CSV or TSV file, detected from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

from dasknewton.data.inference.parsing import MISSING_WORDS
from dasknewton.data.options import ReadOptions
from dasknewton.data.readers.files import MAX_LINE_BYTES, File
from dasknewton.data.schema import find_columns
from dasknewton.errors import OptionError

_SAMPLE_RECORD_COUNT, _MIN_SAMPLE_RECORD_COUNT, _SAMPLE_BYTES = 200, 32, 2**15
_MAX_TITLE_LINE_COUNT = 30
_NUMBER = re.compile(
    r"[-+−(]?[$€£¥]? ?[-+]?(\.?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?|inf(inity)?) ?[%$€£¥)]?", re.IGNORECASE
)
_DATE_OR_BOOLEAN = re.compile(r"\d+[-/:]\d+[-/:]\d+([T ]\d.*)?|true|false", re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str = ","
    quote: str = '"'
    escape: str | None = None

    def create_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote, escapechar=self.escape, strict=strict)


class Record(NamedTuple):
    start: int  # index of its first line
    stop: int  # index of the line after it
    cells: list[str]


def count_numbers(cells: Iterable[str]) -> int:
    return sum(_NUMBER.fullmatch(cell.strip()) is not None for cell in cells)


def _score_dialect(dialect: Dialect, lines: Sequence[str]) -> tuple[int, float, int]:
    """Return the number of lines in well-formed records of the modal width, their fraction of numbers, and the width.

    The fraction of numbers decides for 1,5;2,5, where the commas outnumber the delimiters.
    """
    reader, records = dialect.create_reader(lines, strict=True), []
    while (start := reader.line_num) < len(lines):
        try:
            records.append((next(reader), reader.line_num - start))
        except csv.Error:
            continue
    widths = Counter(len(cells) for cells, _ in records)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    if width < 2:
        return 0, 0.0, 0
    records = [record for record in records if len(record[0]) == width]
    last_cells = [cell for cells, _ in records[-8:] for cell in cells[:50]]
    return sum(line_count for _, line_count in records), count_numbers(last_cells) / len(last_cells), width


def _detect_dialect(lines: Sequence[str], delimiter: str | None) -> Dialect:
    """Return the dialect with the highest score. Ties go to the comma, the double quote and no escape character."""
    text = "".join(lines)
    delimiters = delimiter or [",", *(candidate for candidate in "\t;|" if candidate in text)]
    single_quoted_count = sum(re.search(r"(^|[,;|\t ])'.*'([,;|\t ]|\r?$)", line) is not None for line in lines)
    prefers_single_quote = 2 * single_quoted_count > len(lines) and '"' not in text
    quotes = "'\"" if prefers_single_quote else "\"'" if single_quoted_count else '"'
    escapes = (None, "\\") if re.search(r"\\[\"',;|\t]", text) else (None,)
    dialects = [Dialect(*values) for values in product(delimiters, quotes, escapes)]
    return max(dialects, key=lambda dialect: _score_dialect(dialect, lines)) if len(dialects) > 1 else dialects[0]


def _count_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_title(cells: list[str], width: int) -> bool:
    if cells[0].startswith("#"):
        return True
    is_single_cell = _count_filled(cells) == 1 < width - (len(cells) == width)
    return (is_single_cell or len(cells) < width - 1) and not count_numbers(cells[:1])


def _find_expected_header(records: list[Record], width: int, expected_names: Collection[str]) -> int | None:
    """Return the index of the first record above the numbers that has the table's width and an expected name."""
    words = [name for name in expected_names if not re.fullmatch(r"-?\d+", name)]
    for index, (_, _, cells) in enumerate(records if words else ()):
        is_title = index + 1 < len(records) and (2 * _count_filled(cells) <= width or len(cells) < width)
        names = list(dict.fromkeys([cells[0].removeprefix("# "), *cells[1:]]))
        if not is_title and any(position is not None for position in find_columns(words, names)):
            return index
        if count_numbers(cells) > _count_filled(cells) / 2:
            break
    return None


class CsvLayout:
    """`expected_names` would occur in a header and `expected_values` in rows; they distinguish one from the other."""

    def __init__(
        self,
        file: File,
        options: ReadOptions,
        expected_names: Collection[str] = (),
        expected_values: Collection[str] = (),
    ) -> None:
        self.file, self.options = file, options
        self.names: tuple[str, ...] = ()
        self.named, self.unused_indices = False, set[int]()
        self.width = 0  # cells in a record: `names` may also hold partition keys
        self.first_row_line = options.skip or 0
        self.header_text = ""
        self.keeps_empty_rows = False
        self.lines = io.StringIO(file.read_head(options.encoding).decode(), newline="").readlines()
        if declaration := re.fullmatch(r'"?sep=([ -~\t])"?\s*', "".join(self.lines[:1])):  # for Excel
            self.first_row_line = max(self.first_row_line, 1)
            self.options = options = replace(options, delimiter=options.delimiter or declaration[1])
        lines = [line for line in self.lines[self.first_row_line :] if line.strip()]
        if not lines:
            return
        lines = [line for line in lines if not line.startswith("#")] or lines
        sample_count = min(max(_SAMPLE_BYTES // len(lines[-1]), _MIN_SAMPLE_RECORD_COUNT), _SAMPLE_RECORD_COUNT)
        lines = lines[:sample_count]
        if options.delimiter == " " and sum("  " in line or line[0] == " " for line in lines) > 0.9 * len(lines):
            raise ValueError(
                f"{file.name} is aligned with spaces (fixed width), which is not supported: save it as CSV"
            )
        self.dialect = _detect_dialect(lines, options.delimiter)
        self.sample = list(islice(self.parse_records(self.lines), sample_count))
        if self.sample:
            self._detect_header(self.sample, expected_names, expected_values)

    @property
    def delimiter(self) -> str:
        return self.dialect.delimiter

    def parse_records(self, lines: Iterable[str]) -> Iterator[Record]:
        """Yield the records from `first_row_line` on, except blank ones. `lines` starts at the file's first line."""
        start = offset = self.first_row_line
        reader = self.dialect.create_reader(islice(lines, offset, None))
        for cells in reader:
            cells = [cell.strip() for cell in cells] or [""]
            if any(cells) or (self.keeps_empty_rows and len(cells) == self.width):
                yield Record(start, offset + reader.line_num, cells)
            start = offset + reader.line_num

    def keep_empty_rows(self) -> None:
        """Read a row of empty values, such as `,,` or an empty line in a one-column file, as all missing."""
        self.keeps_empty_rows = True
        empty_rows = (self.delimiter * (self.width - 1), '""')
        while not self.header_text and self.first_row_line > (self.options.skip or 0):
            if self.lines[self.first_row_line - 1].strip("\r\n") not in empty_rows:
                break
            self.first_row_line -= 1

    def _detect_header(self, records: list[Record], names: Collection[str], values: Collection[str]) -> None:
        options, widths = self.options, [len(record.cells) for record in records]
        width = max(set(widths), key=lambda width: (widths.count(width), width))
        candidates = records[: _MAX_TITLE_LINE_COUNT if options.skip is None else 1]
        first = _find_expected_header(candidates, width, names)
        has_header = first is not None
        if first is None:
            first = next((index for index, record in enumerate(candidates) if not _is_title(record.cells, width)), 0)
            has_header = options.header is None and self._is_header(records[first:], values)
        has_header = has_header if options.header is None else options.header
        if not has_header:  # with no header below it, a line that could be a row is not skipped
            first = next((i for i in range(first) if widths[i] == width or count_numbers(records[i].cells)), first)
            if records[first].cells[0].startswith("# ") and options.header is None:  # as numpy.savetxt writes
                has_header = widths[first] == width and not count_numbers(records[first].cells)
        start, stop, cells = records[first]
        self.first_row_line, self.width = stop if has_header else start, len(cells)
        self.sample = records[first + has_header :]
        self.named = has_header or len(options.column_names) == self.width
        if has_header:
            self.header_text = "".join(self.lines[start:stop]).rstrip("\r\n")
            self.names = (cells[0].removeprefix("# "), *cells[1:])
        else:
            self.names = options.column_names if self.named else tuple(map(str, range(self.width)))
        if self.named:
            self.names += self.file.get_partition_keys(self.names)
        self.unused_indices = {index for index, name in enumerate(self.names) if re.fullmatch(r"(Unnamed: \d+)?", name)}

    def _is_header(self, records: list[Record], expected_values: Collection[str]) -> bool:
        start, _, cells = records[0]
        if len(cells) > 4 and cells == [str(index) for index in range(len(cells))]:  # pandas's names for a matrix
            return True
        missing_values = {"", *MISSING_WORDS, *self.options.missing}
        words = [cell for cell in cells if cell not in missing_values]
        number_count = count_numbers(words)
        if number_count == len(words) or 2 * sum(word in expected_values for word in words) > len(words):
            return False
        rows = [record.cells for record in records[1:] if len(record.cells) == len(cells)]
        if not rows:
            return not number_count
        columns = [(cell, column) for cell, column in zip(cells, zip(*rows)) if cell not in missing_values]
        if any(not count_numbers([cell]) and 2 * count_numbers(column) > len(column) for cell, column in columns):
            if not number_count:
                return 2 * sum(cell in column for cell, column in columns) <= len(words)
            raise OptionError(
                f"{self.file.name}, line {start + 1}: cannot tell whether this is a header or a row with text in a "
                f"numeric column ({self.delimiter.join(cells)[:120]!r}). State which with <option:header>"
            )
        if number_count or any(map(_DATE_OR_BOOLEAN.fullmatch, words)):
            return False
        return 2 * sum(cell in column for cell, column in columns) <= len(words)  # names do not recur as values
