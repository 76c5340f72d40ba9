"""The canonical text of categories, their order-independent counts, and their codes."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasknewton.data.inference import parsing, temporal
from dasknewton.data.schema import OTHER, Column, parse_numeric_markers

MAX_CATEGORIES = 2**17
MAX_COUNTER_BYTES = 2**23
_ENTRY_BYTES = 48  # the cost of a counter, in addition to its text
_NA = "NA"  # a missing value, except in a column that marks missing values in another way: it is also a country code


def canonicalize_text(array: pa.Array, name: str, markers: tuple[str, ...]) -> pa.DictionaryArray:
    """Return any column as distinct, trimmed NFC text that does not depend on its dtype; null for `markers`."""
    if not (is_encoded := pa.types.is_dictionary(array.type)):
        array = parsing.decode_array(array, name).dictionary_encode()
    values = parsing.decode_array(array.dictionary, name)
    if parsing.is_timestamp(values):
        text = pc.utf8_rtrim(values.cast(pa.timestamp("us"), safe=False).cast(pa.string()), "0")
        text = pc.replace_substring_regex(text, r"( 00:00:00)?\.$", "")
    elif pa.types.is_duration(values.type):
        text = pa.array([None if pd.isna(value) else str(value) for value in values.to_pandas()], pa.string())
    else:
        text = pc.utf8_trim_whitespace(values.cast(pa.string()))
        if pc.string_is_ascii(text).false_count:
            text = pa.array([value and unicodedata.normalize("NFC", value) for value in text.to_pylist()], pa.string())
    text = parsing.mask_values(text, ("", *markers))
    return array if not is_encoded and text.equals(array.dictionary) else text.dictionary_encode().take(array.indices)


def canonicalize_categories(array: pa.Array, name: str, missing: tuple[str, ...]) -> pa.DictionaryArray:
    words = tuple(word for word in parsing.MISSING_WORDS if word != _NA)
    numbers = tuple(f"{number:.17g}" for number in parse_numeric_markers(missing))
    return canonicalize_text(array, name, words + missing + numbers)


def count_rows(text: pa.DictionaryArray) -> np.ndarray:
    return np.bincount(text.indices.drop_null().to_numpy(), minlength=len(text.dictionary))


def fold_text(text: pa.Array) -> pa.Array:
    """Return `text` without differences of case, Unicode form and trailing periods."""
    return pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(text, "NFKD")), ".\0")


def _get_exact_keys(text: pa.Array) -> pa.Array:
    return text


def _parse_number_keys(text: pa.Array) -> pa.Array:
    """Return numbers that float64 represents exactly. An upcast float32 is mapped to its shortest decimal."""
    numbers = parsing.parse_decimals(text, None)
    rounded = numbers.cast(pa.float32(), safe=False)
    is_upcast = pc.and_(pc.equal(rounded.cast(pa.float64()), numbers), pc.not_equal(pc.floor(numbers), numbers))
    numbers = pc.if_else(is_upcast, rounded.cast(pa.string()).cast(pa.float64()), numbers)
    return pc.if_else(pc.less(pc.abs(numbers), 2.0**53), numbers, None)


def _parse_date_keys(text: pa.Array) -> pa.Array:
    return pa.array(temporal.parse_dates(text)[temporal.ISO_DATES], from_pandas=True)


@lru_cache(maxsize=256)
def _compute_category_keys(categories: tuple[str | None, ...], compute_keys: Callable[..., pa.Array]) -> pa.Array:
    return compute_keys(pa.array(categories, pa.string()))


def lookup_categories(values: pa.Array, column: Column) -> np.ndarray:
    """Return the code of each distinct canonical text.

    A value without an exact match may match as folded text, as a number or as a date, because other programs rewrite
    true as TRUE and 7 as 7.0.
    """
    codes = np.full(len(values), OTHER, np.float32)
    if _NA not in column.category_codes:
        codes[pc.equal(values, _NA).to_numpy(zero_copy_only=False)] = np.nan
    for compute_keys in (_get_exact_keys, fold_text, _parse_number_keys, _parse_date_keys):
        if not column.category_codes or not len(unmatched := np.flatnonzero(codes == OTHER)):
            break
        if (keys := _compute_category_keys(column.categories, compute_keys)).null_count < len(keys):
            matches = pc.index_in(compute_keys(values.take(unmatched)), keys, skip_nulls=True)
            codes[unmatched] = matches.fill_null(OTHER).to_numpy()
    return codes


def encode_text(text: pa.DictionaryArray, column: Column, rare: pa.Array | None = None) -> np.ndarray:
    """Return the code of each row of canonical `text`, NaN where missing. The value `rare[i]` has the code -2 - i."""
    codes = lookup_categories(text.dictionary, column)
    if rare is not None and len(rare) and len(unmatched := np.flatnonzero(codes == OTHER)):
        codes[unmatched] = -2 - pc.index_in(text.dictionary.take(unmatched), rare).fill_null(-1).to_numpy()
    return np.asarray(np.concatenate([codes, [np.nan]], dtype=np.float32)[text.indices.fill_null(-1).to_numpy()])


def encode_categories(array: pa.Array, column: Column, missing: tuple[str, ...] = ()) -> np.ndarray:
    """Return the float32 category code of each value: `OTHER` if it is unknown, and NaN if it is missing."""
    return encode_text(canonicalize_categories(array, column.name, missing), column)


@dataclass(frozen=True, eq=False)
class CategoryCounts:
    """A mergeable Misra-Gries summary of a column, of at most `MAX_COUNTER_BYTES`.

    It retains every value that has more than `total_bytes / MAX_COUNTER_BYTES` rows. `is_exact` is true if and only if
    all distinct values fit. Neither fact depends on the order of rows or of merges.
    """

    values: pa.Array
    counts: np.ndarray
    null_count: int
    total_bytes: int
    is_exact: bool = True

    @classmethod
    def from_text(cls, text: pa.DictionaryArray, candidates: pa.Array | None = None) -> CategoryCounts:
        """Count the rows of canonical `text`; with `candidates`, of those values only."""
        values, counts = text.dictionary, count_rows(text)
        if candidates is not None:
            counts *= pc.is_in(values, candidates).to_numpy(zero_copy_only=False)
        return cls(values, counts, text.null_count, int(counts @ _get_entry_bytes(values)))._drop_rare_values()

    def merge(self, other: CategoryCounts) -> CategoryCounts:
        encoded = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), np.concatenate([self.counts, other.counts])).astype(np.int64)
        totals = self.null_count + other.null_count, self.total_bytes + other.total_bytes
        return CategoryCounts(encoded.dictionary, counts, *totals, self.is_exact and other.is_exact)._drop_rare_values()

    def _drop_rare_values(self) -> CategoryCounts:
        counts, entry_bytes = self.counts, _get_entry_bytes(self.values) * (self.counts > 0)
        if overflows := bool(entry_bytes.sum() > MAX_COUNTER_BYTES):
            order = np.argsort(-counts, kind="stable")
            counts = counts - counts[order[np.argmax(np.cumsum(entry_bytes[order]) > MAX_COUNTER_BYTES)]]
        if (is_retained := counts > 0).all():
            return self
        values, is_exact = self.values.filter(is_retained), self.is_exact and not overflows
        return replace(self, values=values, counts=counts[is_retained], is_exact=is_exact)


def _get_entry_bytes(values: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(values).to_numpy().astype(np.int64) + _ENTRY_BYTES)


def infer_categories(
    columns: Sequence[Column],
    summaries: dict[int, CategoryCounts],
    recount: Callable[[dict[int, pa.Array]], dict[int, CategoryCounts]],
) -> tuple[tuple[Column, ...], dict[int, pa.Array]]:
    """Return `columns` with their sorted categories, and the remaining values of each exactly counted column.

    `recount(candidates)` counts the candidate values of the given columns over all rows. It is called at most once.
    """
    candidates = {index: item.values for index, item in summaries.items() if not item.is_exact and len(item.values)}
    recounts = recount(candidates) if candidates else {}
    result, rare = list(columns), {}
    for index, summary in summaries.items():
        exact = recounts.get(index, summary)
        order = pc.sort_indices(exact.values).to_numpy()
        values, counts = exact.values.take(order), exact.counts[order]
        if not summary.is_exact:
            counts = counts * (counts > summary.total_bytes / MAX_COUNTER_BYTES)
        if not summary.null_count:
            counts = counts * pc.not_equal(values, _NA).to_numpy(zero_copy_only=False)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        is_category = (ranks < MAX_CATEGORIES) & (counts > 1)
        result[index] = replace(columns[index], categories=tuple(values.filter(is_category).to_pylist()))
        others = values.filter(~is_category) if summary.is_exact else values[:0]
        rare[index] = others.filter(lookup_categories(others, result[index]) == OTHER)
    return tuple(result), rare
