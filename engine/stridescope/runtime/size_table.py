"""Evaluating a table of symbolic sizes. A large model has thousands, but only a few dozen are distinct."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from stridescope.ir.dims import Dim, Expr
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array

_SIGN_BIT = 1 << 63


class SizeTable:
    def __init__(self, rows: Sequence[Sequence[Dim]], width: int) -> None:
        """Rows shorter than `width` are padded with 0."""
        indices: dict[Dim, int] = {0: 0}
        self._index = np.zeros((len(rows), width), np.intp)
        for index_row, row in zip(self._index, rows, strict=True):
            index_row[: len(row)] = [indices.setdefault(size, len(indices)) for size in row]
        # Each size is a polynomial, and they share a few monomials.
        polynomials = [size.terms if isinstance(size, Expr) else (((), size),) for size in indices]
        columns = dict.fromkeys(monomial for terms in polynomials for monomial, _ in terms)
        column_indices = {monomial: index for index, monomial in enumerate(columns)}
        self._monomials = [Expr(((monomial, 1),)) for monomial in columns]
        self._term_starts = np.cumsum([0, *map(len, polynomials[:-1])])
        self._term_columns = np.array([column_indices[monomial] for terms in polynomials for monomial, _ in terms])
        self._coefficients = _wrap_to_int64(coefficient for terms in polynomials for _, coefficient in terms)

    def select_rows(self, rows: Array) -> "SizeTable":
        table = copy.copy(self)
        table._index = self._index[rows]
        return table

    def evaluate_sizes(self, sizes: SymbolBindings) -> Array:
        """Return the table as 64-bit integers, which wrap around as they do in a kernel."""
        terms = self._coefficients * _wrap_to_int64(map(sizes, self._monomials))[self._term_columns]
        return np.add.reduceat(terms, self._term_starts).take(self._index)


def _wrap_to_int64(values: Iterable[int]) -> Array:
    integers = list(values)
    with suppress(OverflowError):
        return np.array(integers, np.int64)
    return np.array([(value + _SIGN_BIT) % (2 * _SIGN_BIT) - _SIGN_BIT for value in integers], np.int64)
