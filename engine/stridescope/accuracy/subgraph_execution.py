"""Compiles subgraphs into functions of host arrays, on Stridescope's engine or on another."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx

from stridescope.accuracy.onnx_writer import OnnxWriter, declare_tensor, save_model
from stridescope.accuracy.subgraphs import SIZES_INPUT, Subgraph, combine_subgraphs, format_port
from stridescope.accuracy.tensor_graph import collect_nodes
from stridescope.compiler import Compiler
from stridescope.engines.session import EngineSession
from stridescope.files import create_scratch_directory
from stridescope.importers.graph_assembly import Port
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.ops.base import ShapeValue
from stridescope.options import Options
from stridescope.plan import Plan
from stridescope.runtime.binding import Binding
from stridescope.runtime.executor import DeviceExecutor

type Values = dict[Port, Array]
type SubgraphFunction = Callable[[Mapping[Port, Array], SymbolBindings], Values]
"""Computes a subgraph's outputs, given at least its inputs, and the values of the model's symbols."""


def compile_on_own_engine(subgraphs: Sequence[Subgraph], options: Options, has_kernels: bool) -> list[SubgraphFunction]:
    """Subgraphs share one plan where they can, so that equal layers share a kernel and one program is built."""
    shared = {
        index: subgraph for index, subgraph in enumerate(subgraphs) if has_kernels and not subgraph.needs_own_plan
    }
    shared_plan = _SubgraphPlan(shared, options)
    return [
        partial((shared_plan if index in shared else _SubgraphPlan({index: subgraph}, options)).run_subgraph, index)
        for index, subgraph in enumerate(subgraphs)
    ]


def _read_inputs(index: int, subgraph: Subgraph, values: Mapping[Port, Array]) -> dict[str, Array]:
    """A layer in float passes on its f32 result, which is narrowed only where it is read."""
    dtypes = (DTYPES[subgraph.graph.get_type(port).dtype] for port in subgraph.inputs)
    with np.errstate(all="ignore"):
        return {
            format_port(index, port): values[port].astype(dtype, copy=False)
            for port, dtype in zip(subgraph.inputs, dtypes, strict=True)
        }


class _SubgraphPlan:
    """Subgraphs, by index, that are compiled together on first use."""

    def __init__(self, subgraphs: Mapping[int, Subgraph], options: Options) -> None:
        self._subgraphs, self._options = subgraphs, options
        self._symbols = sorted({name for subgraph in subgraphs.values() for name in subgraph.graph.input_symbols})
        self._component_ids: dict[int, frozenset[str]] = {}
        self._bound: tuple[SymbolBindings, Plan, Binding] | None = None

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(combine_subgraphs(self._subgraphs, self._symbols), self._options)

    def _get_plan(self, inputs: Mapping[str, Array]) -> Plan:
        return self._compiler.get_plan({name: array.shape for name, array in inputs.items()}, inputs)

    def run_subgraph(self, index: int, values: Mapping[Port, Array], sizes: SymbolBindings) -> Values:
        subgraph = self._subgraphs[index]
        inputs = _read_inputs(index, subgraph, values)
        if self._symbols:
            inputs[SIZES_INPUT] = np.array([sizes.values[name] for name in self._symbols], np.int64)
        is_alone = len(self._subgraphs) == 1
        outputs = self._get_plan(inputs).run(inputs) if is_alone else self._run_component(index, inputs, sizes)
        return {port: outputs[format_port(index, port)] for port in subgraph.outputs}

    def _run_component(self, index: int, inputs: dict[str, Array], sizes: SymbolBindings) -> dict[str, Array]:
        if self._bound is None or self._bound[0] is not sizes:
            self._bound = sizes, *self._bind_plan(inputs, sizes)
        _, plan, binding = self._bound
        if index not in self._component_ids:
            roots = [(f"output/{format_port(index, port)}", 0) for port in self._subgraphs[index].outputs]
            self._component_ids[index] = frozenset(collect_nodes(roots, plan.graph.__getitem__, lambda port: False)[0])
        assert isinstance(plan.executor, DeviceExecutor)
        return plan.executor.run_component(binding, self._component_ids[index], inputs)

    def _bind_plan(self, inputs: dict[str, Array], sizes: SymbolBindings) -> tuple[Plan, Binding]:
        """A binding depends only on the shapes of the other components' inputs, so placeholders serve for those."""
        placeholders = {
            name: np.broadcast_to(np.zeros((), DTYPES[type.dtype]), sizes.evaluate_shape(type.shape))
            for name, type in self._compiler.input_types.items()
        } | inputs
        plan = self._get_plan(placeholders)
        if self._bound and self._bound[1] is not plan:
            self._component_ids.clear()
        for _ in plan.executor.prepare():
            pass
        return plan, plan.bind_inputs(placeholders)


class EngineSubgraph:
    """A `SubgraphFunction` that another engine loads on first use, from an ONNX file with the opsets of `template`."""

    def __init__(self, subgraph: Subgraph, template: onnx.ModelProto, options: Options) -> None:
        self._subgraph, self._template, self._options = subgraph, template, options

    @cached_property
    def _session(self) -> EngineSession:
        subgraph = self._subgraph
        input_ports = [*subgraph.inputs, *subgraph.shapes]
        types = {port: subgraph.graph.get_type(port) for port in (*input_ports, *subgraph.outputs)}
        inputs = {port: declare_tensor(format_port(0, port), types[port]) for port in input_ports}
        outputs = [(port, declare_tensor(format_port(1, port), types[port])) for port in subgraph.outputs]
        model = OnnxWriter(self._template, inputs, outputs).build_model(subgraph.nodes.values(), types)
        self._directory = create_scratch_directory()
        save_model(model, path := Path(self._directory.name, "subgraph.onnx"))
        return EngineSession.from_source(path, self._options, {})

    def __call__(self, values: Mapping[Port, Array], sizes: SymbolBindings) -> Values:
        subgraph, get_type = self._subgraph, self._subgraph.graph.get_type
        inputs = _read_inputs(0, subgraph, values)
        inputs |= {
            format_port(0, port): ShapeValue(get_type(port)).bind_symbols(sizes).evaluate([])
            for port in subgraph.shapes
        }
        outputs = self._session.model.run(inputs)
        return {port: outputs[format_port(1, port)] for port in subgraph.outputs}
