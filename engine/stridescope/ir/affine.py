"""Proving that sizes change by a constant amount per step while the symbols do."""

from stridescope.ir.dims import Atom, Expr
from stridescope.ir.symbol_bindings import SymbolBindings


def is_affine_between(first: SymbolBindings, last: SymbolBindings) -> bool:
    """Return whether every size that `last` has evaluated is affine on the line from `first` to `last`.

    The proof is by induction over the nesting. A polynomial is affine if no term has two varying factors. A function
    of affine arguments is affine if it takes the same branch at both ends, because each branch is an interval.
    """
    changed_names = {name for name, value in last.values.items() if first.values[name] != value}

    def is_affine(size: Expr | Atom) -> bool:
        if isinstance(size, Atom):
            return _identify_branch(size, first) == _identify_branch(size, last)
        return all(
            sum(first.evaluate_atom(atom) != last.evaluate_atom(atom) for atom in monomial) <= 1
            for monomial, _ in size.terms
        )

    return all(is_affine(size) for size in last.list_evaluated() if not changed_names.isdisjoint(size.symbols))


def _identify_branch(atom: Atom, sizes: SymbolBindings) -> list[int]:
    arguments, value = sizes.evaluate_shape(atom.args), sizes.evaluate_atom(atom)
    if atom.kind == "floor":
        return [value, arguments[1]]
    threshold = {"min": value, "max": value, "broadcast": 1}.get(atom.kind, 0)
    return [(x > threshold) - (x < threshold) for x in (arguments[:1] if atom.kind == "select" else arguments)]
