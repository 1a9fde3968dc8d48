"""Evaluating sizes at given values of their symbols."""

from collections.abc import Callable, Iterable, Mapping

from stridescope.ir.dims import MAX_RECURSION_DEPTH, Atom, Dim, Expr


class SymbolBindings:
    """A value for each symbol. Calling an instance evaluates an expression."""

    def __init__(self, values: Mapping[str, int], default: int | None = None) -> None:
        self.values = dict(values)
        self._default = default
        self._cache: dict[Expr | Atom, int] = {}

    def __call__(self, size: Dim) -> int:
        if not isinstance(size, Expr):
            return size
        if (total := self._cache.get(size)) is None:
            # Plain loops take a third of the time of generators, and each new set of shapes needs hundreds of sizes.
            total = 0
            for monomial, coefficient in size.terms:
                term = coefficient
                for atom in monomial:
                    term *= self.evaluate_atom(atom)
                total += term
            self._cache[size] = total
        return total

    def list_evaluated(self) -> list[Expr | Atom]:
        """Return the expressions that have been evaluated so far, and the functions in them."""
        return list(self._cache)

    def evaluate_shape(self, sizes: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def evaluate_atom(self, atom: Atom) -> int:
        if atom.kind == "symbol":
            if self._default is None or atom.args[0] in self.values:
                return self.values[atom.args[0]]
            return int(min(max(self._default, atom.bounds[0]), atom.bounds[1]))
        if atom not in self._cache:
            is_deep = atom.depth > MAX_RECURSION_DEPTH
            for nested in _sort_nested_atoms(atom, lambda x: not x.depth or x in self._cache) if is_deep else (atom,):
                self._cache[nested] = nested.apply_function(self.evaluate_shape(nested.args))
        return self._cache[atom]


def _sort_nested_atoms(root: Atom, is_skipped: Callable[[Atom], bool]) -> list[Atom]:
    """Return `root` and the atoms within it, operands first."""
    atoms, pending = {root: None}, [root]
    while pending:
        operands = [atom for atom in pending.pop().iterate_operands() if atom not in atoms and not is_skipped(atom)]
        atoms |= dict.fromkeys(operands)
        pending += operands
    return sorted(atoms, key=lambda atom: atom.depth)
