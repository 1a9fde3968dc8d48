"""Sizes as integers, or as polynomials over named symbols with bounds.

Expressions are kept in one normal form, so `==` means "equal for every input". A condition is a size that is 0 or 1.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, final
from weakref import WeakValueDictionary

Bounds = tuple[float, float]
_MAX_TEXT_LENGTH = 160
_ESTIMATED_SIZE = 32
MAX_RECURSION_DEPTH = 32
"""Chained ops can nest atoms more deeply than Python can recurse, so above this depth no function recurses."""


@final
class Atom:
    """A symbol, or a function of sizes that is not a polynomial. Interned, so that identity is equality."""

    def __init__(self, kind: str, args: tuple[Any, ...], bounds: Bounds) -> None:
        self.kind, self.args, self.bounds = kind, args, bounds
        self.symbols: frozenset[str]
        self.depth: int
        if kind == "symbol":
            self.text, self.symbols = args[0], frozenset(args[:1])
            self.sort_key, self.depth = (0, self.text, 0), 0
            self.estimate = int(min(max(_ESTIMATED_SIZE, bounds[0]), bounds[1]))
        else:
            self.text = _truncate_text(_FUNCTIONS[kind][1](*args))
            self.symbols = frozenset().union(*map(find_symbols, args))
            self.depth = 1 + max((atom.depth for atom in self.iterate_operands()), default=0)
            self.estimate = self.apply_function(map(estimate_size, args))
            # Truncated texts can be equal, and the order must not depend on the process.
            parts = [[(c, [a.sort_key[2] or a.text for a in m]) for m, c in _get_terms(arg)] for arg in args]
            self.sort_key = (1, self.text, zlib.crc32(repr((kind, parts)).encode()))

    def iterate_operands(self) -> Iterator[Atom]:
        """Yield the atoms of its arguments."""
        for argument in () if self.kind == "symbol" else self.args:
            yield from _iterate_atoms(argument)

    def apply_function(self, arguments: Iterable[int]) -> int:
        """Return its value, given those of its arguments. It must not be a symbol."""
        return _FUNCTIONS[self.kind][0](*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern_atom, (self.kind, self.args, self.bounds)


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Expr:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _add_dims(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _multiply_dims(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(atom.symbols for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms:
            span: Bounds = (coefficient, coefficient)
            for atom in monomial:
                corners = [x * y if x and y else 0 for x in span for y in atom.bounds]
                span = (min(corners), max(corners))
            low, high = low + span[0], high + span[1]
        return low, high

    @cached_property
    def text(self) -> str:
        parts = []
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            is_single_factor = len(factors) + len(monomial) == 1
            factors += [f"({a.text})" if a.kind == "floor" and not is_single_factor else a.text for a in monomial]
            parts.append(("-" if coefficient < 0 else "+") + "*".join(factors))
        return _truncate_text("".join(parts).removeprefix("+"))

    def __repr__(self) -> str:
        return self.text


Dim = int | Expr
Shape = tuple[Dim, ...]
_ATOMS: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"


def _format_operand(size: Dim) -> str:
    return str(size) if str(size).isidentifier() or isinstance(size, int) else f"({size})"


def _create_call_formatter(name: str) -> Callable[..., str]:
    return lambda *args: f"{name}({', '.join(map(str, args))})"


_FUNCTIONS: dict[str, tuple[Callable[..., int], Callable[..., str]]] = {
    "floor": (lambda a, b: a // b if b else 0, lambda a, b: f"{_format_operand(a)}//{_format_operand(b)}"),
    "min": (min, _create_call_formatter("min")),
    "max": (max, _create_call_formatter("max")),
    "broadcast": (lambda *sizes: next((size for size in sizes if size != 1), 1), _create_call_formatter("broadcast")),
    "zero": (lambda a: int(a == 0), lambda a: f"[{a - get_constant_term(a)} = {-get_constant_term(a)}]"),
    "negative": (lambda a: int(a < 0), lambda a: f"[{a} < 0]"),
    "all": (lambda *conditions: int(all(conditions)), _create_call_formatter("all")),
    "select": (lambda condition, a, b: a if condition else b, _create_call_formatter("if")),
}


def _intern_atom(kind: str, args: tuple[Any, ...], span: Bounds) -> Atom:
    return _ATOMS.get((kind, args)) or _ATOMS.setdefault((kind, args), Atom(kind, args, span))


def _create_atom(kind: str, args: tuple[Any, ...], span: Bounds) -> Dim:
    return int(span[0]) if span[0] == span[1] else Expr((((_intern_atom(kind, args, span),), 1),))


def _get_terms(size: Dim) -> Terms:
    return size.terms if isinstance(size, Expr) else (((), size),) if size else ()


def get_constant_term(size: Dim) -> int:
    return dict(_get_terms(size)).get((), 0)


def _sum_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + int(coefficient)
    nonzero_terms = sorted(
        (term for term in coefficients.items() if term[1]), key=lambda t: (-len(t[0]), [a.sort_key for a in t[0]])
    )
    return Expr(tuple(nonzero_terms)) if nonzero_terms and nonzero_terms[0][0] else coefficients.get((), 0)


@lru_cache(maxsize=1 << 14)
def _add_dims(a: Dim, b: Dim) -> Dim:
    return _sum_terms(_get_terms(a) + _get_terms(b))


@lru_cache(maxsize=1 << 14)
def _multiply_dims(a: Dim, b: Dim) -> Dim:
    pairs = ((m + n, c * d) for m, c in _get_terms(a) for n, d in _get_terms(b))
    return _sum_terms((tuple(sorted(monomial, key=lambda atom: atom.sort_key)), c) for monomial, c in pairs)


def match_atom(size: Dim, kind: str) -> Atom | None:
    match _get_terms(size):
        case (((atom,), 1),) if atom.kind == kind:
            return atom
    return None


def create_symbol(name: str, low: float = 0, high: float = math.inf) -> Dim:
    return _create_atom("symbol", (name, low, high), (low, high))


def get_symbol_name(size: Dim) -> str | None:
    atom = match_atom(size, "symbol")
    return atom and atom.args[0]


def _iterate_atoms(size: Dim) -> Iterator[Atom]:
    return (atom for monomial, _ in _get_terms(size) for atom in monomial)


def find_symbols(size: Dim) -> frozenset[str]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def get_bounds(size: Dim) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def is_static(sizes: Iterable[Dim]) -> bool:
    return not any(isinstance(size, Expr) for size in sizes)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def sum_dims(sizes: Iterable[Dim]) -> Dim:
    return sum(sizes, 0)


def divide_with_remainder(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Return (quotient, remainder) with `a == quotient * b + remainder`, dividing term by term."""
    if b == 0:
        return 0, a
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if isinstance(b, int):
        # In one step, because the loop below is quadratic in the number of terms.
        terms = _get_terms(a)
        return _sum_terms((m, c // b) for m, c in terms), _sum_terms((m, c % b) for m, c in terms)
    lead, factor = _get_terms(b)[0]
    quotient: Dim = 0
    remainder: Dim = 0
    while a != 0:
        monomial, coefficient = _get_terms(a)[0]
        rest = list(monomial)
        divides = all(monomial.count(atom) >= lead.count(atom) for atom in lead)
        for atom in lead if divides else ():
            rest.remove(atom)
        step = _sum_terms([(tuple(rest), coefficient // factor)]) if divides else 0
        leftover = _sum_terms([(monomial, coefficient % factor if divides else coefficient)])
        quotient, remainder, a = quotient + step, remainder + leftover, a - step * b - leftover
    return quotient, remainder


@lru_cache(maxsize=1 << 14)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    quotient, remainder = divide_with_remainder(a, b)
    if remainder == 0:
        return quotient
    if isinstance(b, Expr) or b <= 0:
        is_nonnegative = get_bounds(a)[0] >= 0 and get_bounds(b)[0] >= 0
        return _create_atom("floor", (a, b), (0, get_bounds(a)[1]) if is_nonnegative else (-math.inf, math.inf))
    # Splitting a coefficient (3*n//2 = n + n//2) would loosen the bounds and hide the simple form.
    exact_quotient = _sum_terms((m, c // b) for m, c in _get_terms(a) if c % b == 0 or not m)
    rest = a - exact_quotient * b
    if inner := match_atom(rest - get_constant_term(rest), "floor"):
        numerator, divisor = inner.args
        if isinstance(divisor, int) and divisor > 0:
            # (x//m + c)//n is (x + c*m)//(m*n), so each stride of a network does not add a level.
            return exact_quotient + (numerator + get_constant_term(rest) * divisor) // (divisor * b)
    common = math.gcd(b, *(c for _, c in _get_terms(rest)))
    rest, b = _sum_terms((m, c // common) for m, c in _get_terms(rest)), b // common
    low, high = (end if math.isinf(end) else end // b for end in get_bounds(rest))
    return exact_quotient + _create_atom("floor", (rest, b), (low, high))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def _sort_dims(sizes: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(set(sizes), key=lambda size: (isinstance(size, int), str(size))))


def _create_extremum(kind: str, a: Dim, b: Dim) -> Dim:
    low, high = get_bounds(a - b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (kind == "min") else b
    function = min if kind == "min" else max
    for outer, limit in ((a, b), (b, a)):
        offset = get_constant_term(outer)
        inner = match_atom(outer - offset, kind)
        if inner and isinstance(limit, int) and isinstance(inner.args[1], int):
            # max(max(x, m) + c, n) is max(x + c, max(m + c, n)), so each slice of an axis does not add a level.
            return _create_extremum(kind, inner.args[0] + offset, function(inner.args[1] + offset, limit))
    return _create_atom(
        kind,
        _sort_dims((a, b)),
        (function(get_bounds(a)[0], get_bounds(b)[0]), function(get_bounds(a)[1], get_bounds(b)[1])),
    )


def minimum(a: Dim, b: Dim) -> Dim:
    return _create_extremum("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _create_extremum("max", a, b)


def equal(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if difference.bounds[0] > 0 or difference.bounds[1] < 0:
        return 0
    return _create_atom("zero", (difference if difference.terms[0][1] > 0 else -difference,), (0, 1))


def less(a: Dim, b: Dim) -> Dim:
    low, high = get_bounds(a - b)
    return _create_atom("negative", (a - b,), (int(high < 0), int(low < 0)))


def all_of(conditions: Iterable[Dim]) -> Dim:
    undecided = set(conditions) - {1}
    if 0 in undecided or len(undecided) <= 1:
        return 0 if 0 in undecided else next(iter(undecided), 1)
    return _create_atom("all", _sort_dims(undecided), (0, 1))


def any_of(conditions: Iterable[Dim]) -> Dim:
    return 1 - all_of(1 - condition for condition in conditions)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    ends = get_bounds(a) + get_bounds(b)
    return _create_atom("select", (condition, a, b), (min(ends), max(ends)))


def broadcast_dims(a: Dim, b: Dim) -> Dim:
    """Return the size that `a` and `b` broadcast to, assuming that they are broadcastable."""
    if a == b:
        return a
    for one, other in ((a, b), (b, a)):
        if other == 1 or isinstance(one, int) and one != 1:  # noqa: RUF021
            return one
    for one, other in ((a, b), (b, a)):
        # min(one, n) with n > 1 is 1 only if `one` is.
        clipped = match_atom(other, "min")
        if equal(one, 1) == 0 or (clipped and clipped.args[0] == one and get_bounds(clipped.args[1])[0] > 1):
            return one
    atoms = [(size, match_atom(size, "broadcast")) for size in (a, b)]
    parts = [part for size, atom in atoms for part in (atom.args if atom else (size,))]
    ends = get_bounds(a) + get_bounds(b)
    return _create_atom("broadcast", _sort_dims(parts), (min(ends), max(ends)))


def estimate_size(size: Dim) -> int:
    """Return `size` with each symbol at 32, for estimates that are made before the inputs are known."""
    if isinstance(size, int):
        return size
    return sum(c * math.prod(atom.estimate for atom in monomial) for monomial, c in _get_terms(size))


def format_bounds(size: Dim) -> str:
    """Return the bounds of `size` as `5`, `2..8`, `2..`, `..8` or `?`."""
    low, high = get_bounds(size)
    if low == high:
        return str(int(low))
    text = f"{int(low) if low > 0 else ''}..{'' if math.isinf(high) else int(high)}"
    return "?" if text == ".." else text


def format_shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"
