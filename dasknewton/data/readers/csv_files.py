"""The rows of CSV and TSV files: the text is split into pieces of whole records, which Arrow parses in parallel."""

import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dasknewton.data.inference.parsing import MISSING_WORDS, PLAIN_TYPES
from dasknewton.data.readers.csv_layout import CsvLayout, Record, count_numbers
from dasknewton.data.readers.files import MAX_LINE_BYTES
from dasknewton.errors import OptionError

_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 2**22, 2**24
_MIN_PIECE_ROW_COUNT = 1024  # amortises the cost per column in a wide file
_MAX_PARSER_THREAD_COUNT = 6


class _MalformedText(Exception):
    """The arguments are an offset in the text and a description of the problem there."""


class CsvFile(CsvLayout):
    typed_indices = range(0)  # indices of the columns whose type the file declares

    @cached_property
    def _newline(self) -> bytes:
        return b"\n" if any(line.endswith("\n") for line in self.lines) else b"\r"

    @cached_property
    def _quote_patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        """Patterns for text whose quoted values are well formed and on one line, and for any one quoted value."""
        delimiter, quote, escape = (re.escape(character or "") for character in self.dialect)
        escaped = f"|{escape}." if escape else ""
        inline_value = rf"{quote}(?:[^{quote}\n\r{escape}]++|{quote}{quote}{escaped})*+{quote}(?=[{delimiter}\r\n])"
        simple_text = rf"(?:[^{quote}{escape}]++|(?<=[^{delimiter}\r\n]){quote}|{inline_value}{escaped})*+"
        any_value = rf"{quote}((?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+){quote}"
        return re.compile(simple_text.encode(), re.DOTALL), re.compile(any_value.encode(), re.DOTALL)

    @cached_property
    def _numeric_indices(self) -> list[int]:
        rows = [record.cells for record in self.sample if len(record.cells) == self.width]
        return [index for index, column in enumerate(zip(*rows)) if count_numbers(column) == len(column)]

    def _contains_rows(self, text: bytes, start: int, stop: int) -> bool:
        """Return whether the lines that a quoted value spans are each a row, as they are between two stray quotes."""
        delimiter = self.delimiter
        if text.count(delimiter.encode(), start, stop) < max(self.width - 1, 1):
            return False
        lines = text[text.rfind(self._newline, 0, start) + 1 : text.find(self._newline, stop) % (len(text) + 1)]
        rows = [line.split(delimiter) for line in lines.decode(errors="replace").splitlines() if line.strip()]
        if len(rows) < (2 if self._numeric_indices or delimiter == "\t" else 4):
            return False
        cells = (row[index] for row in rows for index in self._numeric_indices)
        return all(len(row) == self.width for row in rows) and all(count_numbers([cell or "0"]) for cell in cells)

    def _has_simple_quotes(self, text: bytes, end: int) -> bool:
        """Return whether each quote opens or closes a value on one line. This is five times as fast as the patterns."""
        if self.dialect.quote.encode() not in text:
            return True
        if self.dialect.escape:
            return False
        characters = np.frombuffer(text, np.uint8, end)
        is_quote, is_newline = characters == ord(self.dialect.quote), characters == ord(self._newline)
        is_value = ~(is_quote | is_newline | (characters == ord(self.delimiter)) | (characters == ord("\r")))
        is_value[1:-1] &= is_quote[:-2] | is_quote[2:]  # now only the characters next to a quote
        is_value[:1] &= is_quote[1:2]
        is_inside = np.packbits(is_quote)  # becomes the running parity of the quotes, one bit for each character
        for shift in (1, 2, 4):
            is_inside ^= is_inside >> shift
        is_inside[1:] ^= 255 * np.bitwise_xor.accumulate(is_inside[:-1] & 1)
        return not ((np.packbits(is_newline) & is_inside) | (np.packbits(is_value) & ~is_inside)).any()

    def _find_records_end(self, text: bytes) -> tuple[int, int | None]:
        """Return the offset after the last complete record of `text`, and the offset of an unclosed quote, if any."""
        newline, position, end = self._newline, 0, 0
        if self._has_simple_quotes(text, limit := text.rfind(newline) + 1):
            return limit, None
        simple_text, any_value = self._quote_patterns
        while match := simple_text.match(text, position, limit):
            end = text.rfind(newline, position, match.end()) + 1 or end
            if (start := match.end()) == limit:
                break
            if not (value := any_value.match(text, start, limit)):
                return end, start
            position = value.end()
            is_terminated = text[position : position + 1] in b"\r\n " + self.delimiter.encode()
            if newline in value[1] and (not is_terminated or self._contains_rows(text, start, position)):
                raise _MalformedText(start, "a quote is opened and not closed in its row")
            if not is_terminated and value[1].endswith(b"\\"):
                raise _MalformedText(start, "a quote is escaped with a backslash, unlike in the first lines: double it")
        return end, None

    def _check_repeated_header(self, text: bytes, end: int) -> None:
        header = self.header_text.encode()
        if self.width > 1 and header and header in text and count_numbers(self.names) < self.width:
            pattern = rb"(?<![^\r\n])(\xef\xbb\xbf)?" + re.escape(header) + rb"[\r\n]"
            if match := re.search(pattern, text[:end]):
                raise _MalformedText(match.start(), "the header is repeated. Remove it, or pass the parts separately")

    def _read_pieces(self) -> Iterator[memoryview]:
        """Yield the text after the header in pieces of whole records."""
        line_bytes = max(map(len, self.lines))
        piece_bytes = min(max(_MIN_PIECE_BYTES, _MIN_PIECE_ROW_COUNT * line_bytes), _MAX_PIECE_BYTES)
        skipped_bytes = len("".join(self.lines[: self.first_row_line]).encode())
        blocks, text, line_number = self.file.read_blocks(self.options.encoding, piece_bytes), b"", self.first_row_line
        try:
            while (block := next(blocks, None)) is not None or text:
                text += self._newline if block is None else block[skipped_bytes:]
                skipped_bytes = max(skipped_bytes - len(block or b""), 0)
                end, open_quote = self._find_records_end(text)
                if open_quote is not None and (block is None or len(text) - end > MAX_LINE_BYTES):
                    raise _MalformedText(open_quote, f"a quote is not closed within {MAX_LINE_BYTES >> 20} MB")
                if len(text) - end > MAX_LINE_BYTES:
                    raise self.file.build_line_length_error()
                self._check_repeated_header(text, end)
                if end:
                    yield memoryview(text)[:end]
                    line_number += np.count_nonzero(np.frombuffer(text, np.uint8, end) == ord(self._newline))
                text = b"" if block is None else text[end:]
        except _MalformedText as error:
            offset, problem = error.args
            line_number += text.count(self._newline, 0, offset) + 1
            raise ValueError(f"{self.file.name}, line {line_number}: {problem}") from None
        finally:
            blocks.close()

    def _parse_text(self, text: Any, types: dict[int, Any], decimal: str | None, on_invalid: Any) -> dict[int, Any]:
        table = pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(
                column_names=[str(index) for index in range(self.width)], block_size=len(text) + 1, use_threads=False
            ),
            pa.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.dialect.quote,
                escape_char=self.dialect.escape or False,
                ignore_empty_lines=not (self.keeps_empty_rows and self.width == 1),
                invalid_row_handler=on_invalid,
            ),
            pa.csv.ConvertOptions(
                column_types={str(index): arrow_type for index, arrow_type in types.items()},
                include_columns=[str(index) for index in types],
                null_values=["", *MISSING_WORDS],
                decimal_point=decimal or ".",
            ),
        )
        columns = dict(zip(types, table.combine_chunks().to_batches()[0].columns if len(table) else ()))
        return columns or {index: pa.array([], arrow_type) for index, arrow_type in types.items()}

    def _find_blank_rows(self, columns: dict[int, Any]) -> np.ndarray:
        is_blank = np.full(len(next(iter(columns.values()))), not self.keeps_empty_rows)
        for column in columns.values():
            if not is_blank.any():
                break
            is_empty = pc.equal(pc.utf8_trim_whitespace(column), "") if column.type == pa.string() else column.is_null()
            is_blank &= is_empty.to_numpy(zero_copy_only=False)
        return is_blank

    def _parse_piece(self, piece: memoryview, types: dict[int, Any], decimal: str | None) -> dict[int, Any]:
        """Return the columns with `types` if Arrow can convert all their values, and as text otherwise."""

        def skip_blank_row(row: Any) -> str:
            return "error" if row.text.replace(self.delimiter, "").strip() else "skip"

        try:
            if not self._find_blank_rows(columns := self._parse_text(piece, types, decimal, None)).any():
                return columns
        except pa.ArrowInvalid:
            str(piece, "utf-8")  # `skip_blank_row` cannot report a decoding error
        columns = self._parse_text(piece, dict.fromkeys(range(self.width), pa.string()), None, skip_blank_row)
        is_blank = self._find_blank_rows(columns)
        return {index: columns[index].filter(~is_blank) if is_blank.any() else columns[index] for index in types}

    def _add_partition_columns(self, columns: dict[int, Any]) -> dict[int, Any]:
        row_count = len(next(iter(columns.values())))
        return columns | self.file.build_partition_columns(self.names[self.width :], self.width, row_count)

    def read_head(self) -> dict[int, pa.Array]:
        """Return the first rows as text, by column index."""
        text = "".join(self.lines[self.first_row_line :]).encode() + b"\n"
        types = dict.fromkeys(range(self.width), pa.string())
        return self._add_partition_columns(self._parse_text(text, types, None, lambda _: "skip"))

    def read_batches(
        self, indices: Collection[int], kinds: dict[int, str], decimal: str | None
    ) -> Iterator[dict[int, Any]]:
        """Yield the columns at `indices`: as text or, in a batch where Arrow can convert them, as their `kinds`."""
        stored_indices = sorted(index for index in indices if index < self.width) or [0]
        types = {index: PLAIN_TYPES.get(kinds.get(index, ""), pa.string()) for index in stored_indices}
        thread_count = min(pa.cpu_count(), _MAX_PARSER_THREAD_COUNT)
        pending: deque[Future[dict[int, Any]]] = deque()
        try:
            with ThreadPoolExecutor(thread_count) as executor:
                for piece in self._read_pieces():
                    pending.append(executor.submit(self._parse_piece, piece, types, decimal))
                    if len(pending) > thread_count:
                        yield self._add_partition_columns(pending.popleft().result())
                while pending:
                    yield self._add_partition_columns(pending.popleft().result())
        except UnicodeError as error:
            raise self.file.build_encoding_error(self.options.encoding, error) from None
        except pa.ArrowInvalid as error:
            raise self._build_parse_error(error) from None

    def _read_records(self) -> Iterator[Record]:
        def read_lines() -> Iterator[str]:
            yield from self.lines[: self.first_row_line]
            for piece in self._read_pieces():
                yield from io.StringIO(str(piece, "utf-8", "replace"), newline="")

        return self.parse_records(read_lines())

    def _build_parse_error(self, error: Exception) -> ValueError:
        for start, stop, cells in self._read_records():
            if len(cells) != self.width:
                location = f"{self.file.name}, line {start + 1}"
                if stop > start + 1:
                    return ValueError(f"{location}: a quote is opened and not closed in its row")
                return OptionError(
                    f"{location}: {len(cells)} values, but the {'header' if self.header_text else 'first row'} has "
                    f"{self.width} ({self.delimiter.join(cells)[:80]!r}). Correct the line, or set "
                    "<option:delimiter> or <option:skip>"
                )
        return ValueError(f"{self.file.name}: {error}")

    def locate_row(self, row_index: int) -> str:
        """Return the file name and line number of a row. This reads the file again."""
        record = next(islice(self._read_records(), row_index, None), None)
        return f"{self.file.name}, line {record.start + 1}" if record else f"{self.file.name}, row {row_index + 1}"
