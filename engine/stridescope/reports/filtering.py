"""Filtering and sorting of rows by their displayed text. The HTML report's table.js follows the same rules."""

import re
from collections.abc import Iterable, Sequence

PADDING_PATTERN = r"^(?:[bfwzyx]|d\d+) [^\s|]+\|"
"""The start of a padding cell, such as "f 128|0". As a regular expression it would match every row with a 0."""
_SPACES = re.compile(" {2,}")
_DIGITS = re.compile(r"([0-9]+)")


def filter_rows[Row](query: str, rows: Sequence[Row], texts: Iterable[str]) -> list[Row]:
    """Return the rows whose text contains `query` or, if none does, matches it as a regular expression.

    Args:
        query: Case is ignored, and "x" and "u" also match the multiplication and micro signs.
        rows: The candidates.
        texts: The text of each row, with one line per cell.
    """
    query, candidates = _normalize_text(query), list(zip(rows, map(_normalize_text, texts), strict=True))
    literal = query.lower()
    matches = [row for row, text in candidates if literal in text.lower()]
    if matches or re.match(PADDING_PATTERN, literal):
        return matches
    try:
        search = re.compile(query, re.IGNORECASE | re.MULTILINE).search
    except (re.error, OverflowError):
        return []
    return [row for row, text in candidates if search(text)]


def _normalize_text(text: str) -> str:
    return _SPACES.sub(" ", text).replace("×", "x").replace("µ", "u")


def make_natural_key(text: str) -> list[str | tuple[int, str]]:
    """Return a sort key that orders digit runs by value, so that conv_2 precedes conv_10."""
    return [
        (len(digits := part.lstrip("0")), digits) if index % 2 else part
        for index, part in enumerate(_DIGITS.split(text.lower()))
    ]
