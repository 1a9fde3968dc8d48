"""Resolution of the inputs that a user provides into a complete set, and the plan that runs them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from stridescope.compiler import Compiler, InputShapes
from stridescope.errors import InputError, StridescopeError
from stridescope.ir.graph import Graph
from stridescope.ir.types import Array
from stridescope.options import InputSpec
from stridescope.plan import Plan
from stridescope.runtime.input_generator import find_dynamic_dims, generate_inputs
from stridescope.runtime.inputs import (
    infer_dims_from_shapes,
    infer_symbol_values,
    read_inputs,
    require_known_names,
)
from stridescope.runtime.open_dims import resolve_open_dims
from stridescope.session.state import StateInitializer

type InputSource = InputSpec | Mapping[str, Array] | ProvidedInputs
"""An input file with shapes and dims, or arrays in memory. Either may omit inputs."""


class ProvidedInputs(NamedTuple):
    """The validated contents of an InputSource."""

    arrays: dict[str, Array]
    shapes: InputShapes
    """The shapes of `arrays`, and those that were specified without an array."""
    dims: Mapping[str, int]


class PreparedRun(NamedTuple):
    plan: Plan
    inputs: dict[str, Array]


class ResolvedInputs(NamedTuple):
    run: PreparedRun
    has_random_inputs: bool


class InputResolver:
    """Validates and completes inputs for one compiler. Sessions share it, since it caches the state initializers."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._graph = compiler, compiler.import_stage.graph
        self.state_initializer = StateInitializer(compiler)

    def read_provided_inputs(self, source: InputSource) -> ProvidedInputs:
        """Read the arrays of `source`, and cast them to the declared dtypes.

        Raises:
            InputError: The file cannot be read, a name is unknown, or an array has an invalid shape or dtype.
        """
        if isinstance(source, ProvidedInputs):
            return source
        if isinstance(source, InputSpec):
            model_path = None if isinstance(self._compiler.source, Graph) else str(self._compiler.source)
            spec, source = source, read_spec_arrays(source, self._graph, model_path)
        else:
            spec = InputSpec()
        require_known_names(spec.shapes, self._compiler.accepted_input_types)
        require_known_names(spec.dims, find_dynamic_dims(self._graph), "dynamic dim")
        arrays = self._compiler.convert_inputs(source)
        for name, shape in spec.shapes.items():
            if name in arrays and arrays[name].shape != tuple(shape):
                raise InputError(f"input {name!r} has shape {list(arrays[name].shape)} in the file, not {list(shape)}")
        shapes = {**spec.shapes, **{name: array.shape for name, array in arrays.items()}}
        return ProvidedInputs(arrays, shapes, spec.dims)

    def complete_inputs(self, provided: ProvidedInputs) -> ResolvedInputs:
        """Compile the plan for `provided`, and add initial state and random values for the omitted inputs.

        Raises:
            InputError: The provided shapes and dims contradict each other or the model.
            ModelError: The model does not compile.
        """
        plan = self._compiler.get_plan(provided.shapes, provided.arrays, provided.dims)
        fixed_dims = _infer_fixed_dims(plan, provided)
        generated_names = plan.inputs.keys() - provided.arrays.keys()
        if inputs := self._generate_first_inputs(plan, provided, fixed_dims):
            generated_names -= self._graph.state_initializers.keys()
            plan = self._compiler.get_plan({name: array.shape for name, array in inputs.items()}, inputs)
        elif generated_names:
            inputs = generate_inputs(plan.graph, resolve_open_dims(plan.graph, fixed_dims), provided.arrays)
        else:
            inputs = provided.arrays
        plan.bind_inputs(inputs)
        return ResolvedInputs(PreparedRun(self._replace_failing_branches(plan, inputs), inputs), bool(generated_names))

    def _replace_failing_branches(self, plan: Plan, inputs: Mapping[str, Array]) -> Plan:
        """Return `plan`, or one without the nodes in which `inputs` reach a branch that cannot run."""
        variant = next(variant for variant, cached_plan in self._compiler.plans.items() if cached_plan is plan)
        if self._compiler.has_failing_branch(variant):
            # The run that the user requests reports any other failure, after the passes are shown.
            with suppress(StridescopeError):
                return self._compiler.run_variant(variant, lambda candidate: candidate.run(inputs))[0]
        return plan

    def _generate_first_inputs(
        self, plan: Plan, provided: ProvidedInputs, fixed_dims: Mapping[str, int]
    ) -> dict[str, Array] | None:
        """Return None if no state is omitted, or if `provided` requests a state shape other than the initial one."""
        if not (state_names := self.state_initializer.find_omitted_states(provided.arrays)):
            return None
        input_types = self._compiler.input_types
        inputs = self.state_initializer.generate_first_inputs(plan.graph, provided.arrays, provided.shapes, fixed_dims)
        initial_dims = infer_dims_from_shapes(input_types, {name: inputs[name].shape for name in state_names})
        requested_dims = {**fixed_dims, **infer_dims_from_shapes(input_types, provided.shapes)}
        return inputs if all(requested_dims.get(name, size) == size for name, size in initial_dims.items()) else None


def read_spec_arrays(spec: InputSpec, graph: Graph, model_path: str | None) -> dict[str, Array]:
    """Return the arrays from the file, the images and the text of `spec`, for the imported `graph`.

    Raises:
        InputError: A source cannot be read, or two of them supply the same input.
    """
    sources = [read_inputs(spec.file, list(graph.input_types))] if spec.file else []
    # Pillow and tokenizers are imported only when they are needed.
    if spec.images:
        from stridescope.runtime.image_inputs import read_images

        sources.append(read_images(spec, graph.input_types))
    if spec.text:
        from stridescope.runtime.text_inputs import tokenize_text

        input_types = {name: type for name, type in graph.input_types.items() if name not in graph.state_initializers}
        sources.append(tokenize_text(spec.text, spec, input_types, model_path))
    arrays: dict[str, Array] = {}
    for source in sources:
        if repeated_names := sorted(arrays.keys() & source.keys()):
            raise InputError(f"input {repeated_names[0]!r} is supplied twice; use one of an array, an image and text")
        arrays |= source
    return arrays


def _infer_fixed_dims(plan: Plan, provided: ProvidedInputs) -> dict[str, int]:
    fixed_dims = infer_dims_from_shapes(plan.inputs, provided.shapes)
    fixed_dims = fixed_dims | infer_symbol_values(plan.inputs, provided.arrays)
    for name, size in provided.dims.items():
        if size < 0:
            raise InputError(f"dim {name!r} cannot be {size}")
        if fixed_dims.setdefault(name, size) != size:
            raise InputError(f"dim {name!r} cannot be {size}; the inputs make it {fixed_dims[name]}")
    return fixed_dims
