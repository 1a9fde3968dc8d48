"""Sizes for the dynamic dims that the given inputs leave open, consistent with the dims that they fix."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from stridescope.ir import dims
from stridescope.ir.dims import Dim, Expr
from stridescope.ir.graph import Graph
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.runtime.input_generator import choose_dims, find_dynamic_dims, find_mask_lengths
from stridescope.runtime.inputs import describe_unmet_requirement, get_declared_inputs

_MAX_SIZE = 1 << 31
_TOKEN_AXES = {"input_ids": -1, "inputs_embeds": -2, "position_ids": -1, "token_type_ids": -1}
"""The inputs of a language model that have an entry for each new token, and the axis of those entries."""


def resolve_open_dims(graph: Graph, fixed: Mapping[str, int]) -> dict[str, int]:
    """Solve for each open dim that an equation ties to `fixed`, and choose default sizes for the others."""
    if graph.state_initializers:
        chosen = _resolve_dims(graph, add_conventional_dims(graph, fixed))
        if describe_unmet_requirement(graph, SymbolBindings(chosen, default=1)) is None:
            return chosen
    return _resolve_dims(graph, fixed)


def add_conventional_dims(graph: Graph, fixed: Mapping[str, int]) -> dict[str, int]:
    """Add the dims that a stateful IR has separate symbols for: batch size, token count, and those of a fixed mask."""
    batch_dims = {
        name: type.shape[0]
        for input_name, type in get_declared_inputs(graph).items()
        if (type.rank > 1 or (type.rank == 1 and input_name == "beam_idx"))
        and (name := dims.get_symbol_name(type.shape[0]))
    }
    size = next((fixed[name] for name in batch_dims if name in fixed), 1)
    bounds = {name: dims.get_bounds(symbol) for name, symbol in batch_dims.items()}
    added = {name: size for name, (low, high) in bounds.items() if low <= size <= high}
    token_dims = [
        name
        for input_name, type in get_declared_inputs(graph).items()
        if input_name in _TOKEN_AXES
        and type.rank > 1
        and (name := dims.get_symbol_name(type.shape[_TOKEN_AXES[input_name]]))
    ]
    if token_counts := [fixed[name] for name in token_dims if name in fixed]:
        added |= dict.fromkeys(token_dims, token_counts[0])
    for mask_dim, matching_size in _find_matching_mask_dims(graph).items():
        if mask_dim in fixed and (name := dims.get_symbol_name(matching_size)):
            added[name] = fixed[mask_dim]
    return {**added, **fixed}


def _resolve_dims(graph: Graph, fixed: Mapping[str, int]) -> dict[str, int]:
    symbols = find_dynamic_dims(graph)
    known = dict(fixed)
    if not known or symbols.keys() <= known.keys():
        return _choose_default_dims(graph, known)
    mask_sizes = find_mask_lengths(graph) | _find_matching_mask_dims(graph)
    conditions = [requirement.condition for _, requirement in graph.segments[0].requirements]
    conditions += [dims.equal(symbols[name], size) for name, size in mask_sizes.items()]
    conditions = list(dict.fromkeys(conditions))
    while True:
        known_count = len(known)
        for condition in conditions:
            if len(open_dims := _find_open_dims(condition, symbols, known)) == 1:
                [name] = open_dims
                # A mask of size 1 would broadcast too, so its conventional size comes first.
                if name in mask_sizes and dims.find_symbols(mask_sizes[name]) <= known.keys():
                    conventional = {name: SymbolBindings(known)(mask_sizes[name])}
                    if SymbolBindings(known | conventional, default=1)(condition):
                        known |= conventional
                        continue
                known |= _solve_condition(condition, open_dims, known)
        if len(known) > known_count:
            continue
        defaults = _choose_default_dims(graph, known)
        solutions = (
            _solve_condition(condition, open_dims, known)
            for condition in conditions
            if (open_dims := _find_open_dims(condition, symbols, known))
            and not SymbolBindings(defaults, default=1)(condition)
        )
        if not (solution := next(filter(None, solutions), None)):
            return defaults
        known |= solution


def _find_matching_mask_dims(graph: Graph) -> dict[str, Dim]:
    """Return the mask dims that do not count cached tokens, each with the dim of another input that it equals.

    These are a mask's batch, which has a symbol of its own in an IR, and the length of an encoder's mask.
    """
    shapes = {name.lower(): type.shape for name, type in get_declared_inputs(graph).items() if type.rank > 1}
    matches: dict[str | None, Dim] = {}
    for mask_name, mask_shape in shapes.items():
        if "mask" not in mask_name:
            continue
        is_encoder = "encoder" in mask_name
        others = (shape for name, shape in shapes.items() if "mask" not in name and ("encoder" in name) == is_encoder)
        matches |= zip(map(dims.get_symbol_name, mask_shape), next(others, ())[: 1 + is_encoder], strict=False)
    return {name: matches[name] for name in find_mask_lengths(graph) if name in matches} if matches else {}


def _choose_default_dims(graph: Graph, known: Mapping[str, int]) -> dict[str, int]:
    chosen = choose_dims(graph, known)
    matches = {
        name: SymbolBindings(chosen)(size)
        for name, size in _find_matching_mask_dims(graph).items()
        if name not in known
    }
    return choose_dims(graph, {**known, **matches}) if matches else chosen


def _find_open_dims(condition: Dim, symbols: Mapping[str, Dim], known: Mapping[str, int]) -> dict[str, Dim]:
    """Return the open dims of `condition`, or none if it does not involve a known symbol."""
    names = dims.find_symbols(condition)
    if names.isdisjoint(known):
        return {}
    return {name: symbol for name, symbol in symbols.items() if name in names and name not in known}


def _solve_condition(condition: Dim, open_dims: Mapping[str, Dim], known: Mapping[str, int]) -> dict[str, int]:
    """Solve for the first open dim, with any others at their minimum. The result is empty if nothing is implied."""
    name, *other_names = open_dims
    low, high = dims.get_bounds(open_dims[name])
    candidates = range(int(low), int(min(high, _MAX_SIZE)) + 1)
    for minimum in (0, 1) if other_names else (0,):
        others = {other: int(max(minimum, dims.get_bounds(open_dims[other])[0])) for other in other_names}
        values = {**known, **others}
        # A condition that accepts any large size, such as a broadcast against 1, implies nothing.
        if SymbolBindings(values | {name: candidates[-1]}, default=1)(condition):
            continue
        roots = {_find_root(difference, name, candidates, values) for difference in _iterate_equations(condition)}
        # The largest root is the size that matches; a smaller one only broadcasts.
        for root in sorted(roots - {-1}, reverse=True):
            if SymbolBindings(values | {name: root}, default=1)(condition):
                return others | {name: root}
    return {}


def _iterate_equations(condition: Dim) -> Iterator[Dim]:
    """Yield each expression that `condition` compares with zero."""
    for monomial, _ in condition.terms if isinstance(condition, Expr) else ():
        for atom in monomial:
            if atom.kind == "zero":
                yield atom.args[0]
            elif atom.kind == "all":
                for argument in atom.args:
                    yield from _iterate_equations(argument)


def _find_root(difference: Dim, name: str, candidates: range, values: Mapping[str, int]) -> int:
    """Bisect for the size of `name` at which a monotonic `difference` is zero. Return -1 if there is none."""

    def evaluate(size: int) -> int:
        return SymbolBindings({**values, name: size}, default=1)(difference)

    last, middle = evaluate(candidates[-1]), evaluate(candidates[len(candidates) // 2])
    if last == middle:
        return -1
    sign = 1 if last > middle else -1
    index = bisect_left(candidates, 0, key=lambda size: sign * evaluate(size))
    return candidates[index] if index < len(candidates) and evaluate(candidates[index]) == 0 else -1
