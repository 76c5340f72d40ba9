"""Escaping and formatting of text that is written to a terminal."""

import re

# C0 and C1 controls except the line feed, and the bidirectional overrides, which reorder the rest of a line.
_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character replaced by its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_count(number: float) -> str:
    """Return `number` with about three digits: 950, 12.3k, 4.56M."""
    for suffix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * factor:
            return f"{number / factor:.3g}{suffix}"
    return f"{number:.0f}"
