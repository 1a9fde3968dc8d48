"""Compilation of a model into plans, one per PlanVariant. Most models need a single plan.

A model needs more if the inputs contradict the declared shapes, or if the graph's structure depends on them: on an
input that gives axes or scales, on a shape that selects between branches of different ranks, or on shape arithmetic
that overflows.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stridescope.errors import BranchError, InputError
from stridescope.importers import ModelSource
from stridescope.ir import dims
from stridescope.ir.graph import Graph
from stridescope.ir.host_values import decode_sequence
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, TensorType
from stridescope.ir.weights import Weight
from stridescope.lowering.control import UNKNOWN_DIM
from stridescope.ops.base import Input
from stridescope.ops.host import Begin, create_empty_optional
from stridescope.options import OWN_ENGINE, Options, create_own_engine_error
from stridescope.overrides import Override
from stridescope.passes.pipeline import (
    PASSES,
    iterate_reusable_stages,
    require_shapes,
    run_passes,
    validate_disabled_passes,
)
from stridescope.passes.stage import Stage, load_import_stage
from stridescope.plan import Plan
from stridescope.rules.context import PassConfig
from stridescope.rules.waivers import describe_invalid_waiver
from stridescope.runtime.device import Device
from stridescope.runtime.device_selection import choose_device
from stridescope.runtime.executable import SanitizerOptions
from stridescope.runtime.input_generator import find_dynamic_dims
from stridescope.runtime.inputs import (
    SharedNameError,
    convert_inputs,
    get_declared_inputs,
    infer_dims_from_shapes,
    infer_symbol_values,
)
from stridescope.runtime.open_dims import resolve_open_dims
from stridescope.target import Target

type InputShapes = Mapping[str, tuple[int, ...]]
_MAX_CACHED_PLANS = 8
_FINAL_PLAN_OVERRIDE_KINDS = ("format", "kernel", "in-place", "no-in-place")


class PlanVariant(NamedTuple):
    """The input properties that a plan is specialized for, in addition to those that the file declares."""

    has_unshared_dims: bool = False
    """Whether dims that share a name may have different sizes."""
    ranks: tuple[tuple[str, int], ...] = ()
    """The rank of each input that declares none."""
    item_ranks: tuple[tuple[str, int], ...] = ()
    """The rank of the tensors in each input sequence that declares none."""
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The static shape of each input, if the graph's structure depends on a dynamic dim."""
    values: tuple[tuple[str, bytes], ...] = ()
    """The raw data of each input whose value the graph's structure depends on."""
    optional_inputs: tuple[str, ...] = ()
    """The inputs that are provided although they have a default value, which is otherwise a constant."""
    empty_inputs: tuple[str, ...] = ()
    """The inputs of an optional type that are empty."""
    failed_nodes: tuple[tuple[str, str], ...] = ()
    """The id and the error of each node in which the inputs reach a branch that cannot run."""


class Compiler:
    """Imports a model once, and compiles and caches a plan for each variant of its inputs."""

    def __init__(
        self,
        source: ModelSource,
        options: Options,
        sanitizer: SanitizerOptions | None = None,
        imported_graph: Graph | None = None,
        allows_missing_outputs: bool = False,
    ) -> None:
        """Import `source`, unless `imported_graph` already has its graph. `sanitizer` applies to every plan.

        With `allows_missing_outputs`, a plan omits the outputs that depend on a node that cannot run. Otherwise such
        a model does not compile.

        Raises:
            ModelError: The model cannot be read.
            InputError: `options.disabled_passes` names an unknown or required pass, or a waiver is invalid.
        """
        if options.engine != OWN_ENGINE:
            raise create_own_engine_error("this operation", options)
        validate_disabled_passes(options.disabled_passes)
        _validate_waivers(options)
        self.source, self.options, self._sanitizer = source, options, sanitizer
        self._allows_missing_outputs = allows_missing_outputs
        self.import_stage = load_import_stage(source if imported_graph is None else imported_graph)
        graph = self.import_stage.graph
        self.input_types = get_declared_inputs(graph)
        self.accepted_input_types = self.input_types | {name: x.type for name, x in graph.optional_inputs.items()}
        """`input_types` has only the inputs that are required."""
        self.optional_type_names = tuple(x.op.name for x in graph if isinstance(x.op, Input) and x.op.is_optional)
        """The inputs that are declared as optionals."""
        self.plans: dict[PlanVariant, Plan] = {}
        self._inferred_stages: dict[PlanVariant, Stage] = {}
        self._baseline_stages: dict[PlanVariant, list[Stage]] = {}
        """The stages of the compiler that this one is a clone of."""
        self._last_selection: tuple[InputShapes, PlanVariant] | None = None
        """The last shapes that alone determined a variant. Selecting it again would take 3% of a short GPU run."""

    @cached_property
    def device_selection(self) -> tuple[Device, list[str]]:
        """The selected device, and notices about the selection, such as the devices that were skipped."""
        return choose_device(self.options.device)

    @property
    def device(self) -> Device:
        return self.device_selection[0]

    def clone_with_options(self, options: Options) -> "Compiler":
        """Return a compiler with no plans for the same graph. The file is not read again, since it may have changed."""
        compiler = Compiler(
            self.source, options, self._sanitizer, self.import_stage.graph, self._allows_missing_outputs
        )
        # Neither stage depends on the options.
        compiler.import_stage, compiler._inferred_stages = self.import_stage, self._inferred_stages
        compiler._baseline_stages = self._baseline_stages | {key: plan.stages for key, plan in self.plans.items()}
        return compiler

    def convert_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Like `runtime.inputs.convert_inputs`, but omit empty optionals, and inputs of an unsupported type."""
        if isinstance(inputs, Mapping) and (self._unsupported_input_names or self.optional_type_names):
            omitted_names = self._unsupported_input_names.union(
                name for name in self.optional_type_names if inputs.get(name) is None
            )
            inputs = {name: value for name, value in inputs.items() if name not in omitted_names}
        return convert_inputs(self.accepted_input_types, inputs)

    @cached_property
    def _unsupported_input_names(self) -> frozenset[str]:
        return frozenset(node.name for node in self.import_stage.graph if node.error and node.id.startswith("input_"))

    def select_variant(
        self,
        shapes: InputShapes,
        arrays: Mapping[str, Array] | None = None,
        dim_sizes: Mapping[str, int] | None = None,
        empty_inputs: tuple[str, ...] = (),
    ) -> PlanVariant:
        """Return the most general variant in which the model compiles. The arguments are those of `get_plan`."""
        if (selection := self._last_selection) and selection[0] == shapes and selection[1].empty_inputs == empty_inputs:
            return selection[1]
        ranks = tuple(
            (name, len(shapes[name]))
            for name, type in self.accepted_input_types.items()
            if not type.is_ranked and name in shapes
        )
        optional_inputs = tuple(name for name in self.import_stage.graph.optional_inputs if name in shapes)
        item_ranks = tuple(_iterate_item_ranks(self.input_types, arrays or {}))
        variant = PlanVariant(
            ranks=ranks, item_ranks=item_ranks, optional_inputs=optional_inputs, empty_inputs=empty_inputs
        )
        try:
            infer_dims_from_shapes(self.accepted_input_types, shapes)
        except SharedNameError:
            variant = variant._replace(has_unshared_dims=True)
        graph = self._infer_shapes(variant).graph
        has_sequences = any(type.sequence_element for type in self.input_types.values())
        if not (graph.specialization_keys or graph.assumptions or has_sequences):
            self._last_selection = dict(shapes), variant
        while (specialized := self._specialize_variant(variant, shapes, arrays or {}, dim_sizes or {})) != variant:
            variant = specialized
        return variant

    def _specialize_variant(
        self, variant: PlanVariant, shapes: InputShapes, arrays: Mapping[str, Array], dim_sizes: Mapping[str, int]
    ) -> PlanVariant:
        """Return `variant` with the input values and shapes on which its shape inference depends."""
        graph = self._infer_shapes(variant).graph
        keys = graph.specialization_keys | _find_violating_symbols(graph, shapes, arrays, dim_sizes)
        if not keys:
            return variant
        input_types, values = get_declared_inputs(graph), dict(variant.values)
        for name, type in input_types.items():
            is_specialized = name in keys or not keys.isdisjoint(map(str, type.values or ()))
            if is_specialized and name in arrays and type.is_small:
                values[name] = arrays[name].tobytes()
        variant = variant._replace(values=tuple(sorted(values.items())))
        if keys.isdisjoint(find_dynamic_dims(graph)) or not all(type.is_ranked for type in input_types.values()):
            return variant
        fixed_dims = {**dim_sizes, **infer_dims_from_shapes(input_types, shapes)}
        bindings = SymbolBindings(resolve_open_dims(graph, fixed_dims))
        static_shapes = tuple((name, bindings.evaluate_shape(type.shape)) for name, type in input_types.items())
        return variant._replace(shapes=static_shapes)

    def _infer_shapes(self, variant: PlanVariant) -> Stage:
        if variant not in self._inferred_stages:
            if len(self._inferred_stages) >= 4 * _MAX_CACHED_PLANS:
                self._inferred_stages.clear()
            self._inferred_stages[variant] = next(
                run_passes(self._specialize_graph(variant), PassConfig(Target("reference"), "best"))
            )
        return self._inferred_stages[variant]

    def compile_variant(self, variant: PlanVariant) -> Iterator[Stage]:
        """Yield the stage after each pass, and then store the plan in `plans`."""
        stages = [self.import_stage, self._infer_shapes(variant)]
        yield stages[1]
        require_shapes(stages[1].graph, self._allows_missing_outputs)
        config = PassConfig.from_options(self.device.target, self.options)
        baseline_stages, disabled_passes = self._baseline_stages.pop(variant, []), self.options.disabled_passes
        if baseline_stages and baseline_stages[1] is stages[1]:
            stages += iterate_reusable_stages(baseline_stages[2:], config, disabled_passes)
            yield from stages[2:]
        for stage in run_passes(stages[-1].graph, config, disabled_passes, stages[-1].name):
            stages.append(stage)
            yield stage
        _validate_overrides(self.options.overrides, stages)
        if len(self.plans) >= _MAX_CACHED_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[variant] = Plan(stages, self.device, self._sanitizer)

    def get_plan(
        self, shapes: InputShapes, arrays: Mapping[str, Array] | None = None, dim_sizes: Mapping[str, int] | None = None
    ) -> Plan:
        """Return the plan for these inputs, compiling it if it is not cached.

        Args:
            shapes: Input shapes by name. Inputs may be omitted.
            arrays: Input arrays by name, which are read only if the graph's structure depends on their values.
            dim_sizes: Sizes of the dynamic dims that `shapes` does not determine.

        Raises:
            InputError: A shape contradicts the model, or an override cannot be applied.
            ModelError: The model does not compile.
            DeviceError: The requested device is unavailable.
        """
        return self._get_variant_plan(self.select_variant(shapes, arrays, dim_sizes))

    def _get_variant_plan(self, variant: PlanVariant) -> Plan:
        if variant not in self.plans:
            for _ in self.compile_variant(variant):
                pass
        return self.plans[variant]

    def run_variant[Result](self, variant: PlanVariant, run: Callable[[Plan], Result]) -> tuple[Plan, Result]:
        """Call `run` with the plan of `variant`, and return that plan and the result.

        If the run enters a branch that cannot run, it is repeated with a plan in which a placeholder replaces the
        branch's node, so that only the outputs that depend on that node are missing.
        """
        while True:
            plan = self._get_variant_plan(variant)
            try:
                return plan, run(plan)
            except BranchError as error:
                if error.source_id in dict(variant.failed_nodes):
                    raise
                variant = variant._replace(failed_nodes=(*variant.failed_nodes, (error.source_id, error.reason)))

    def has_failing_branch(self, variant: PlanVariant) -> bool:
        """Return whether `variant` has a branch that cannot run, and only a run shows whether it is taken."""
        expansions = filter(None, (node.expansion for node in self._infer_shapes(variant).graph))
        return any(isinstance(x.op, Begin) and x.op.error for expansion in expansions for x in expansion.nodes)

    def compile_eagerly(self) -> None:
        """Compile the plan now, unless it depends on the inputs."""
        is_ranked = all((type.sequence_element or type).is_ranked for type in self.input_types.values())
        if is_ranked and not self._infer_shapes(PlanVariant()).graph.specialization_keys:
            self.get_plan({})

    def _specialize_graph(self, variant: PlanVariant) -> Graph:
        ranks, shapes, values = dict(variant.ranks), dict(variant.shapes), dict(variant.values)
        graph, item_ranks = self.import_stage.graph, dict(variant.item_ranks)
        nodes = {node_id: graph[node_id].copy_with(error=error) for node_id, error in variant.failed_nodes}
        optional_nodes = [graph.optional_inputs[name] for name in variant.optional_inputs]
        for node in (*graph, *optional_nodes) if variant != PlanVariant() else ():
            if not isinstance(node.op, Input):
                continue
            name, type = node.op.name, node.op.type
            if name in variant.empty_inputs:
                op = create_empty_optional(type)
                nodes[node.id] = node.copy_with(op=op, types=(op.type,))
                continue
            shape = shapes.get(name, [dims.create_symbol("?")] * ranks[name] if name in ranks else type.shape)
            if variant.has_unshared_dims or name in ranks:
                shape = [
                    size if isinstance(size, int) else dims.create_symbol(f"{name}:{axis}", *size.bounds)
                    for axis, size in enumerate(shape)
                ]
            type = replace(type, shape=tuple(shape), is_ranked=type.is_ranked or name in ranks)
            if type.sequence_element and name in item_ranks:
                element = TensorType(type.sequence_element.dtype, (UNKNOWN_DIM,) * item_ranks[name])
                type = replace(type, sequence_element=element)
            fixed_value = None
            if name in values:
                fixed_value = Weight.from_array(
                    np.frombuffer(values[name], DTYPES[type.dtype]).reshape(SymbolBindings({}).evaluate_shape(shape))
                )
            nodes[node.id] = node.copy_with(op=Input(name, type, fixed_value), types=(type,))
        return graph.replace_nodes(nodes) if nodes else graph


def _iterate_item_ranks(types: Mapping[str, TensorType], arrays: Mapping[str, Array]) -> Iterator[tuple[str, int]]:
    """Yield the name and the rank for each provided sequence whose tensors have one rank that is not declared."""
    for name, type in types.items():
        if type.sequence_element and not type.sequence_element.is_ranked and name in arrays:
            item_ranks = {item.ndim for item in decode_sequence(arrays[name])}
            if len(item_ranks) == 1:
                yield name, item_ranks.pop()


def _find_violating_symbols(
    graph: Graph, shapes: InputShapes, arrays: Mapping[str, Array], dim_sizes: Mapping[str, int]
) -> frozenset[str]:
    """Return the symbols of each assumption that these inputs violate."""
    if not graph.assumptions:
        return frozenset()
    inputs = get_declared_inputs(graph)
    bindings = SymbolBindings(
        {**dim_sizes, **infer_dims_from_shapes(inputs, shapes), **infer_symbol_values(inputs, arrays)}
    )
    decidable = (pair for pair in graph.assumptions.items() if pair[1] <= bindings.values.keys())
    return frozenset().union(*(symbols for condition, symbols in decidable if not bindings(condition)))


def _validate_waivers(options: Options) -> None:
    for override in options.overrides:
        if override.kind == "waive" and (reason := describe_invalid_waiver(override.value, options.policy)):
            raise InputError(f"cannot {override}: {reason}")


def _validate_overrides(overrides: Iterable[Override], stages: list[Stage]) -> None:
    """Raise InputError for an override that had no effect, which would otherwise be ignored silently."""
    optional_passes = [graph_pass.name for graph_pass in PASSES if not graph_pass.required_reason]
    for override in overrides:
        final_node = stages[-1].graph.nodes.get(override.node)
        verdict = final_node.in_place if final_node else None
        if override.node_id and not any(override.node in stage.graph.nodes for stage in stages):
            reason = "the model has no such node"
        elif final_node is None and override.kind in _FINAL_PLAN_OVERRIDE_KINDS:
            reason = "a pass fuses or removes that node"
        elif override.kind == "in-place" and not (verdict and verdict.condition != 0):
            reason = verdict.reason if verdict else "no in-place rule applies to it"
        elif override.kind == "skip" and override.value not in optional_passes:
            reason = f"the passes that can be skipped are {', '.join(optional_passes)}"
        else:
            continue
        raise InputError(f"cannot {override}: {reason}")
