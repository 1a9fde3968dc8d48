"""Solving conditions on sizes for their symbols."""

from collections.abc import Iterable

from stridescope.ir.dims import (
    Dim,
    create_symbol,
    find_symbols,
    get_bounds,
    get_constant_term,
    get_symbol_name,
    match_atom,
)
from stridescope.ir.symbol_bindings import SymbolBindings

_MAX_SEARCH_COUNT = 1 << 12


def _split_conjunction(condition: Dim) -> list[Dim]:
    """Return the conditions whose conjunction is `condition`."""
    atom = match_atom(condition, "all")
    return [part for inner in atom.args for part in _split_conjunction(inner)] if atom else [condition]


def solve_equalities(condition: Dim) -> dict[str, int]:
    """Return the symbol values that `condition` fixes directly, as in `channels = 3`."""
    differences = [atom.args[0] for part in _split_conjunction(condition) if (atom := match_atom(part, "zero"))]
    return {
        name: -get_constant_term(difference)
        for difference in differences
        if (name := get_symbol_name(difference - get_constant_term(difference)))
    }


def tighten_lower_bound(size: Dim, conditions: Iterable[Dim]) -> Dim:
    """Return the symbol `size` with a higher lower bound, if inequalities on it alone exclude its lowest values."""
    name, (low, high) = str(size), get_bounds(size)
    lower_bound, limit = int(low), min(high - 1, low + _MAX_SEARCH_COUNT)
    for part in (part for condition in conditions for part in _split_conjunction(condition)):
        if match_atom(part, "negative") and find_symbols(part) == {name}:
            while lower_bound < limit and not SymbolBindings({name: lower_bound})(part):
                lower_bound += 1
    return create_symbol(name, lower_bound, high)
