"""Generating random inputs that are valid for a model."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from stridescope.errors import InputError
from stridescope.ir import dims
from stridescope.ir.constraints import solve_equalities
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Graph, Node
from stridescope.ir.host_values import MAP, STRING, encode_sequence_input, encode_string_input
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, is_float
from stridescope.ops.base import Input
from stridescope.ops.lookup import Gather, GatherND
from stridescope.runtime.input_domains import find_input_ranges
from stridescope.runtime.inputs import describe_unmet_requirement, get_declared_inputs
from stridescope.runtime.memory_planner import MAX_ELEMENTS

_SEQUENCE_LENGTHS = (128, 64, 32, 16, 8, 4, 2, 1, 512, 4096, 16000)
_IMAGE_SIZES = (224, 256, 640, 64, 32, 16, 8, 1, 512, 1024, 1024)


def find_dynamic_dims(graph: Graph) -> dict[str, Dim]:
    sizes = (size for type in get_declared_inputs(graph).values() for size in type.shape)
    return {name: size for size in sizes if (name := dims.get_symbol_name(size))}


def choose_dims(graph: Graph, fixed: Mapping[str, int]) -> dict[str, int]:
    """Add a default size for each dim that is not in `fixed`, or another size if the graph's requirements need it."""
    first = None
    for chosen in _iterate_dim_candidates(graph, fixed):
        first = first or chosen
        if describe_unmet_requirement(graph, SymbolBindings(chosen, default=1)) is None:
            return chosen
    return first or dict(fixed)


def _iterate_dim_candidates(graph: Graph, fixed: Mapping[str, int]) -> Iterator[dict[str, int]]:
    declared, sizes = get_declared_inputs(graph), find_dynamic_dims(graph)
    mask_lengths = find_mask_lengths(graph)
    for (length, image_size), channels in itertools.product(zip(_SEQUENCE_LENGTHS, _IMAGE_SIZES, strict=True), (3, 1)):
        chosen = dict(fixed)
        for type in declared.values():
            for axis, name in enumerate(map(dims.get_symbol_name, type.shape)):
                if name is None or name in chosen:
                    continue
                is_image = (
                    type.rank == 4
                    and is_float(type.dtype)
                    and not any(token in name.lower() for token in ("seq", "past"))
                )
                default_size = 1 if "batch" in name.lower() or (axis == 0 and type.rank > 1) else length
                default_size = (channels if axis == 1 else image_size) if is_image and axis else default_size
                low, high = dims.get_bounds(sizes[name])
                chosen[name] = int(min(max(default_size, low), high))
        for _, requirement in graph.segments[0].requirements:
            chosen |= {
                name: size
                for name, size in solve_equalities(requirement.condition).items()
                if name not in fixed and name in sizes
            }
        yield chosen | {
            name: SymbolBindings(chosen)(total) for name, total in mask_lengths.items() if name not in fixed
        }


def find_mask_lengths(graph: Graph) -> dict[str, Dim]:
    """Return the size of each dim that only masks have. By convention it is the cached plus the new token count."""
    declared, sizes = get_declared_inputs(graph), find_dynamic_dims(graph)
    non_mask_sizes = {size for name, type in declared.items() if "mask" not in name.lower() for size in type.shape}
    mask_only_dims = [name for name, size in sizes.items() if size not in non_mask_sizes]
    sums = {a + b for a, b in itertools.combinations([size for size in sizes.values() if size in non_mask_sizes], 2)}
    total = (
        next((size for node in graph for type in node.types for size in type.shape if size in sums), None)
        if mask_only_dims
        else None
    )
    return {} if total is None else dict.fromkeys(mask_only_dims, total)


def generate_inputs(
    graph: Graph, dim_values: Mapping[str, int], provided_inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """Complete a set of inputs with random values, from a fixed seed.

    Args:
        graph: A lowered graph.
        dim_values: The size of each dynamic dim. A missing dim is 1.
        provided_inputs: Inputs to return unchanged.

    Returns:
        An array for every input.

    Raises:
        InputError: An input would exceed MAX_ELEMENTS.
    """
    sizes, rng = SymbolBindings(dim_values, default=1), np.random.default_rng(0)
    arrays = dict(provided_inputs)
    limits: dict[str, float] = {}
    """For each input whose range may change, the value that its elements must stay below."""
    for node in graph:
        if not isinstance(node.op, Input) or node.op.name in provided_inputs:
            continue
        name, type = node.op.name, node.op.type
        shape, dtype = sizes.evaluate_shape(type.shape), DTYPES[type.dtype]
        if sizes(type.element_count) > MAX_ELEMENTS:
            raise InputError(
                f"input {name!r} of shape {dims.format_shape(shape)} is above the limit of {MAX_ELEMENTS:,} elements"
            )
        if type.declared_dtype == MAP:
            # Only the model's ops know which keys are valid.
            arrays[name] = encode_sequence_input({})
        elif element := type.sequence_element:
            item_shape = SymbolBindings({}, default=2).evaluate_shape(element.shape)
            arrays[name] = encode_sequence_input(list(rng.random((2, *item_shape)).astype(DTYPES[element.dtype])))
        elif type.declared_dtype == STRING:
            arrays[name] = encode_string_input(rng.integers(0, 10, shape).astype(str))
        elif node.op.fixed:
            arrays[name] = node.op.fixed.load()
        elif "mask" in name.lower() or type.values is not None:
            arrays[name] = np.ones(shape, dtype)
        elif is_float(type.dtype):
            arrays[name] = rng.standard_normal(shape, np.float32).astype(dtype, copy=False)
            limits[name] = math.inf
        elif math.prod(shape) == 1:
            # A count or a condition: 1 makes a loop or a branch run.
            arrays[name] = np.full(shape, _find_min_table_size(graph, node, sizes) > 1, dtype)
        else:
            max_value = 1 if type.dtype == "bool" else np.iinfo(dtype).max
            limits[name] = limit = min(_find_min_table_size(graph, node, sizes), max_value + 1)
            arrays[name] = rng.integers(0, limit, shape).astype(dtype)
    for name, (low, high) in find_input_ranges(graph, arrays, list(limits)).items():
        if low < limits[name]:
            values = rng.uniform(low, min(high, limits[name]), arrays[name].shape)
            arrays[name] = values.astype(arrays[name].dtype)
    return arrays


def _find_min_table_size(graph: Graph, source: Node, sizes: SymbolBindings) -> int:
    """Return the length of the shortest table that the input indexes through integer nodes, or a small default."""
    lengths: list[int] = []
    pending, seen = [source.id], {source.id}
    while pending:
        node_id = pending.pop()
        for consumer in map(graph.__getitem__, graph.consumers[node_id]):
            if isinstance(consumer.op, Gather | GatherND) and consumer.inputs[1] == node_id:
                table = graph[consumer.inputs[0]].type.shape
                lengths += sizes.evaluate_shape([table[consumer.op.axis]] if isinstance(consumer.op, Gather) else table)
            elif consumer.id not in seen and consumer.types and not is_float(consumer.type.dtype):
                seen.add(consumer.id)
                pending.append(consumer.id)
    return max(min(lengths, default=256 if source.type.dtype == "u8" else 2), 1)
