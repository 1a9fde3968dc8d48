"""Initial values for the state inputs that a caller omits.

The initializers compile to a plan of their own, so that every step of a stateful model runs the same main plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import override

from stridescope.compiler import Compiler, InputShapes
from stridescope.importers.graph_assembly import link_nodes
from stridescope.ir import dims
from stridescope.ir.graph import Graph, Node
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array, Requirement, TensorType
from stridescope.lowering.composite import Composite
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to
from stridescope.ops.base import Input, Output
from stridescope.runtime.input_generator import find_dynamic_dims, generate_inputs
from stridescope.runtime.inputs import convert_input, describe_unmet_requirement, require_inputs
from stridescope.runtime.open_dims import add_conventional_dims, resolve_open_dims

_MAX_CACHED_COMPILERS = 4


@dataclass(frozen=True)
class InitialValue(Composite):
    """Replaces a state input: its initializer's result, or zeros of the smallest shape that `type` allows."""

    type: TensorType

    @override
    def expand(self, emit: Emitter, *initializer: Value) -> Sequence[Value]:
        shape = [int(dims.get_bounds(size)[0]) for size in self.type.shape]
        return initializer or [broadcast_to(emit, emit.constant(0, self.type.dtype), shape)]


def extract_initializers(graph: Graph, state_names: Sequence[str]) -> Graph:
    """Return the graph whose outputs are the initial values of `state_names`. One initializer may read another's."""
    nodes, edges = dict(graph.nodes), {node.id: node.edges for node in graph}
    for node in graph:
        if isinstance(node.op, Input) and node.op.name in state_names:
            nodes[node.id] = node.copy_with(op=InitialValue(node.op.type), types=())
            edges[node.id] = list(filter(None, [graph.state_initializers[node.op.name]]))
    substituted = Graph(link_nodes(list(nodes.values()), edges))
    states = [node for node in substituted if isinstance(node.op, InitialValue)]
    ancestors = {node.id for node in states}
    for node in reversed(substituted.nodes.values()):
        if node.id in ancestors:
            ancestors.update(node.inputs)
    outputs = [Node(f"{node.id}.initial", Output(node.name), (node.id,), name=node.name) for node in states]
    return Graph({node.id: node for node in (*(node for node in substituted if node.id in ancestors), *outputs)})


def choose_first_dims(graph: Graph, initializers: Graph, fixed_dims: Mapping[str, int]) -> dict[str, int]:
    """Return sizes for the dims of `graph` at which its state inputs have the shapes of their initial values."""
    known_dims, requirements, input_dims = dict(fixed_dims), [], find_dynamic_dims(graph).keys()
    initial_shapes = {node.name: initializers[node.inputs[0]].type.shape for node in initializers.find_nodes(Output)}
    for node in graph.find_nodes(Input):
        for size, initial_size in zip(node.type.shape, initial_shapes.get(node.name, ()), strict=False):
            if (name := dims.get_symbol_name(size)) and isinstance(initial_size, int):
                known_dims.setdefault(name, initial_size)
            elif name and dims.find_symbols(initial_size) <= input_dims:
                requirement = Requirement(dims.equal(size, initial_size), "its initial size is {}", (initial_size,))
                requirements.append((node.id, requirement))
    constrained = replace(graph, requirements=(*graph.requirements, *requirements))
    preferred_dims = add_conventional_dims(graph, known_dims)
    # The initializers' inputs get the default sizes, unless the other inputs in fixed_dims rule those out.
    chosen_dims = resolve_open_dims(constrained, resolve_open_dims(initializers, preferred_dims))
    if describe_unmet_requirement(constrained, SymbolBindings(chosen_dims, default=1)) is None:
        return chosen_dims
    return resolve_open_dims(constrained, known_dims)


class StateInitializer:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._graph = compiler, compiler.import_stage.graph
        # Caching a bound method would form a cycle, which keeps device memory allocated until the next collection.
        self._get_compiler = lru_cache(_MAX_CACHED_COMPILERS)(partial(_create_initializer_compiler, compiler))

    def find_omitted_states(self, inputs: Mapping[str, Array]) -> tuple[str, ...]:
        return tuple(name for name in self._graph.state_initializers if name not in inputs)

    def add_initial_values(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Return `inputs` with the initial value of each state input that it lacks.

        Raises:
            InputError: An input that an initializer reads is missing.
        """
        if not (state_names := self.find_omitted_states(inputs)):
            return inputs
        compiler = self._get_compiler(state_names)
        require_inputs(compiler.input_types, inputs)
        arrays = {name: inputs[name] for name in compiler.input_types}
        values = compiler.get_plan({name: array.shape for name, array in arrays.items()}, arrays).run(arrays)
        return inputs | {
            name: convert_input(name, values[name], self._compiler.input_types[name]) for name in state_names
        }

    def generate_first_inputs(
        self, graph: Graph, provided_inputs: dict[str, Array], shapes: InputShapes, fixed_dims: Mapping[str, int]
    ) -> dict[str, Array]:
        """Complete `provided_inputs` with random inputs and the initial state, for the first inference of `graph`."""
        state_names = self.find_omitted_states(provided_inputs)
        if len(provided_inputs) + len(state_names) < len(self._compiler.input_types):
            initializers = self._get_compiler(state_names).get_plan(shapes, provided_inputs, fixed_dims).graph
            random_inputs = generate_inputs(graph, choose_first_dims(graph, initializers, fixed_dims), provided_inputs)
            provided_inputs = {name: array for name, array in random_inputs.items() if name not in state_names}
        return self.add_initial_values(provided_inputs)


def _create_initializer_compiler(compiler: Compiler, state_names: tuple[str, ...]) -> Compiler:
    # Overrides and custom kernels refer to nodes of the main plan.
    options = replace(compiler.options, device=compiler.device, overrides=(), kernels=())
    return Compiler(extract_initializers(compiler.import_stage.graph, state_names), options)
