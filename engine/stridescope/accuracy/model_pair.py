"""A reference and a candidate, prepared for the same samples, with their tensors matched."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from stridescope.accuracy.half_form import insert_half_casts
from stridescope.accuracy.layers import ModelPartition
from stridescope.accuracy.matching import match_tensors
from stridescope.accuracy.qdq_form import convert_to_qdq_form
from stridescope.accuracy.runners import ModelRunner, OwnRunner, Sample
from stridescope.accuracy.samples import SampleSet, SampleSource
from stridescope.accuracy.subgraph_execution import SubgraphFunction, Values
from stridescope.accuracy.subgraphs import extract_subgraph
from stridescope.accuracy.tensor_graph import TensorGraph, collect_nodes
from stridescope.errors import InputError
from stridescope.importers.graph_assembly import Port
from stridescope.ir import dims
from stridescope.ir.graph import Graph
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import TensorType, is_float
from stridescope.messages import ProgressGenerator
from stridescope.ops.base import Input, Output
from stridescope.passes.pipeline import require_shapes
from stridescope.passes.shapes import infer_shapes
from stridescope.runtime.inputs import infer_symbol_values


def _infer_graph(graph: Graph) -> Graph:
    inferred, _ = infer_shapes(graph)
    require_shapes(inferred)
    return inferred


class PreparedModel:
    """A model in QDQ form, whose inputs have the shapes of `input_types`."""

    def __init__(self, runner: ModelRunner, sample: Sample, input_types: Mapping[str, TensorType]) -> None:
        self.runner = runner
        plan = runner.get_plan(sample)
        source = TensorGraph(plan.get_graph_after("infer-shapes"))
        stored_names = runner.find_stored_tensors(source, sample)
        if isinstance(runner, OwnRunner) and runner.options.precision == "f16":
            half_ports = {port for port, key in stored_names.items() if plan.graph[key].type.dtype == "f16"}
            source = TensorGraph(_infer_graph(insert_half_casts(source, plan.graph, half_ports)))
        graph = convert_to_qdq_form(source)
        inputs = {}
        for node in graph:
            if isinstance(node.op, Input):
                type = replace(input_types[node.op.name], dtype=node.type.dtype)
                inputs[node.id] = node.copy_with(op=replace(node.op, type=type), types=(type,))
        self.graph = TensorGraph(_infer_graph(graph.replace_nodes(inputs)), source.graph.nodes)
        self._stored_names = {
            port: name
            for port, name in stored_names.items()
            if port[0] in graph.nodes and not self.graph.is_constant(port) and not self.graph.is_shape(port)
        }
        self._completions: dict[frozenset[Port], SubgraphFunction] = {}

    def get_input_values(self, sample: Sample) -> Values:
        inputs = self.runner.convert_sample(sample)
        return {port: inputs[name] for name, port in self.graph.input_ports.items()}

    def compute_values(
        self, ports: Collection[Port], sample: Sample, sizes: SymbolBindings
    ) -> ProgressGenerator[tuple[Values, set[Port]]]:
        """Return the model's inputs and outputs and the tensors `ports`, and which of them the plan does not store.

        Those are computed from the nearest stored tensors, so they have the error of the real run up to there.
        """
        graph = self.graph
        _, needed_ports = collect_nodes(ports, graph.graph.__getitem__, self._stored_names.__contains__)
        stored_names = {port: self._stored_names[port] for port in needed_ports}
        values = yield from self.runner.read_tensors(graph, stored_names, sample)
        for port, array in values.items():
            # A plan may store a tensor in the shape that it has before a reshape.
            if all(dims.find_symbols(size) <= graph.input_symbols for size in graph.get_type(port).shape):
                values[port] = array.reshape(sizes.evaluate_shape(graph.get_type(port).shape))
        values |= self.get_input_values(sample)
        values |= {graph.output_ports[name]: array for name, array in self.runner.run_model(sample).items()}
        if missing_ports := [port for port in ports if port not in values]:
            if (key := frozenset(values)) not in self._completions:
                [self._completions[key]] = self.runner.compile_subgraphs([extract_subgraph(graph, missing_ports, key)])
            values |= self._completions[key](values, sizes)
        return values, set(missing_ports)

    def release_subgraphs(self) -> None:
        self._completions.clear()


class ModelPair:
    """Checks that two models correspond, and matches their tensors.

    Raises:
        InputError: The models' inputs or outputs do not correspond, or a sample is invalid.
        ModelError: A model does not compile.
    """

    def __init__(self, reference: ModelRunner, candidate: ModelRunner, sample_source: SampleSource) -> None:
        _require_same_interface(*(runner.session.compiler.import_stage.graph for runner in (reference, candidate)))
        self.samples = SampleSet(reference.session, sample_source)
        first = self.samples.first
        input_types = dict(reference.get_plan(first).inputs)
        if not self.samples.has_varying_shapes:
            input_types = {name: replace(type, shape=first[name].shape) for name, type in input_types.items()}
        self.reference = PreparedModel(reference, first, input_types)
        try:
            self.candidate = PreparedModel(candidate, first, input_types)
        except InputError as error:
            raise InputError(f"the candidate does not accept the reference's inputs: {error}") from error
        graphs = self.reference.graph, self.candidate.graph
        matches = match_tensors(*graphs, SymbolBindings(self.bind_symbols(first).values, default=1))
        # The f16 of Stridescope's own engine is in the graph, as casts. Any other difference of options is not.
        options = [
            replace(runner.options, precision="f32") if isinstance(runner, OwnRunner) else runner.options
            for runner in (reference, candidate)
        ]
        self.partition = ModelPartition(*graphs, matches, all_regions_differ=options[0] != options[1])
        outputs = self.reference.graph.output_ports
        float_names = [name for name, port in outputs.items() if is_float(self.reference.graph.get_type(port).dtype)]
        self.scored_outputs = float_names or list(outputs)

    def bind_symbols(self, sample: Sample) -> SymbolBindings:
        return SymbolBindings(infer_symbol_values(self.reference.graph.graph.input_types, sample))


def _require_same_interface(reference: Graph, candidate: Graph) -> None:
    for kind, op_type in (("input", Input), ("output", Output)):
        names = [[node.name for node in graph.find_nodes(op_type)] for graph in (reference, candidate)]
        only_reference, only_candidate = (
            [repr(name) for name in own if name not in set(other)] for own, other in (names, names[::-1])
        )
        differences = [
            f"only the {role} has {', '.join(unmatched[:4])}{', …' * (len(unmatched) > 4)}"
            for role, unmatched in (("reference", only_reference), ("candidate", only_candidate))
            if unmatched
        ]
        if differences:
            raise InputError(f"the models' {kind}s do not correspond: {'; '.join(differences)}")
    for name, type in reference.input_types.items():
        other = candidate.input_types[name]
        has_other_shape = (
            type.is_ranked
            and other.is_ranked
            and (
                type.rank != other.rank
                or any(
                    dims.is_static(pair) and pair[0] != pair[1] for pair in zip(type.shape, other.shape, strict=True)
                )
            )
        )
        if has_other_shape or is_float(type.dtype) != is_float(other.dtype):
            raise InputError(f"input {name!r} is {type} in the reference, but {other} in the candidate")
