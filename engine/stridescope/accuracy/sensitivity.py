"""Runs the candidate with any set of its layers in float, from subgraphs that are compiled once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from stridescope.accuracy.layers import Layer, RegionPair
from stridescope.accuracy.metrics import ErrorAccumulator
from stridescope.accuracy.model_pair import ModelPair
from stridescope.accuracy.runners import OwnRunner, Sample
from stridescope.accuracy.subgraph_execution import SubgraphFunction, Values
from stridescope.accuracy.subgraphs import Subgraph, extract_subgraph
from stridescope.accuracy_records import LayerSensitivity
from stridescope.importers.graph_assembly import Port
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage

type LayerSet = frozenset[Layer]
_MAX_CACHED_OUTPUT_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class _Step:
    """One region of a layer, or consecutive regions that belong to none. Values are keyed by the candidate's ports."""

    subgraph: Subgraph
    pair: RegionPair | None = None
    float_subgraph: Subgraph | None = None
    float_inputs: tuple[Port, ...] = ()
    """The candidate's port for each input of `float_subgraph`."""
    fusable_subgraph: Subgraph | None = None
    """`subgraph` with the quantizers of its inputs, without which an engine would not select its integer kernel."""


class MixedPrecisionEvaluator:
    """Measures the SQNR at the output when some layers run the reference's nodes instead of the candidate's."""

    def __init__(self, models: ModelPair) -> None:
        self._models = models
        self._output_ports = [models.candidate.graph.output_ports[name] for name in models.scored_outputs]
        self._steps = _plan_steps(models, self._output_ports)
        self._functions: dict[Subgraph | None, SubgraphFunction] = {}
        for model, optional_subgraphs in (
            (models.candidate, [part for step in self._steps for part in (step.subgraph, step.fusable_subgraph)]),
            (models.reference, [step.float_subgraph for step in self._steps]),
        ):
            subgraphs = list(filter(None, optional_subgraphs))
            self._functions |= zip(subgraphs, model.runner.compile_subgraphs(subgraphs), strict=True)
        self._expected_outputs: list[list[Array]] = []
        self._sqnr_cache: dict[LayerSet, float] = {}

    def measure_sqnr(self, float_layers: LayerSet, label: str) -> ProgressGenerator[float]:
        return (yield from self.measure_variants(float_layers, [], label))[0]

    def measure_variants(
        self, base: LayerSet, toggled_layers: Sequence[Layer], label: str
    ) -> ProgressGenerator[list[float]]:
        """Return the SQNR with `base` in float, and then that with each of `toggled_layers` in the other precision.

        A variant reruns only the steps that depend on its layer, and takes all other values from the base run.
        """
        variants = [base, *(base ^ {layer} for layer in toggled_layers)]
        errors = {
            variant: [ErrorAccumulator() for _ in self._output_ports]
            for variant in variants
            if variant not in self._sqnr_cache
        }
        samples = self._models.samples
        for sample_index, sample in enumerate(samples if errors else ()):
            sizes, expected_outputs = self._models.bind_symbols(sample), self._get_expected(sample_index, sample)
            base_values = self._run_steps(self._models.candidate.get_input_values(sample), base, None, sizes)
            for index, (variant, accumulators) in enumerate(errors.items()):
                yield ProgressMessage(label, sample_index * len(errors) + index, len(samples) * len(errors))
                values = self._run_steps(base_values, variant, variant ^ base, sizes)
                for accumulator, expected, port in zip(accumulators, expected_outputs, self._output_ports, strict=True):
                    accumulator.add_values(expected, values[port])
        for variant, accumulators in errors.items():
            self._sqnr_cache[variant] = min(accumulator.sqnr_db for accumulator in accumulators)
        return [self._sqnr_cache[variant] for variant in variants]

    def _get_expected(self, sample_index: int, sample: Sample) -> list[Array]:
        cache = self._expected_outputs
        if sample_index < len(cache):
            return cache[sample_index]
        outputs = self._models.reference.runner.run_model(sample)
        expected = [outputs[name] for name in self._models.scored_outputs]
        if sample_index == len(cache) and sum(x.nbytes for x in expected) * (len(cache) + 1) < _MAX_CACHED_OUTPUT_BYTES:
            cache.append(expected)
        return expected

    def _run_steps(
        self, known_values: Values, float_layers: LayerSet, changed_layers: LayerSet | None, sizes: SymbolBindings
    ) -> Values:
        """Run the steps that depend on `changed_layers`, or all if that is None."""
        values, changed_ports = dict(known_values), set[Port]()
        for step in self._steps:
            layer = step.pair and step.pair.layer
            is_float = layer in float_layers
            inputs = step.float_inputs if is_float else step.subgraph.inputs
            if changed_layers is not None and layer not in changed_layers and changed_ports.isdisjoint(inputs):
                continue
            values |= (
                self._run_in_float(step, values, sizes)
                if is_float
                else self._run_step(step, values, float_layers, sizes)
            )
            changed_ports.update(step.subgraph.outputs)
        return values

    def _run_step(self, step: _Step, values: Values, float_layers: LayerSet, sizes: SymbolBindings) -> Values:
        sources = self._models.partition.pairs_by_candidate_port
        if step.fusable_subgraph is None or any(sources[port].layer in float_layers for port in step.subgraph.inputs):
            return self._functions[step.subgraph](values, sizes)
        # Quantizing values again that are on the quantizer's levels does not change them.
        inputs = {sources[port].candidate.family.root: values[port] for port in step.subgraph.inputs}
        return self._functions[step.fusable_subgraph](values | inputs, sizes)

    def _run_in_float(self, step: _Step, values: Values, sizes: SymbolBindings) -> Values:
        assert step.float_subgraph is not None
        inputs = dict(zip(step.float_subgraph.inputs, map(values.__getitem__, step.float_inputs), strict=True))
        [result] = self._functions[step.float_subgraph](inputs, sizes).values()
        return dict.fromkeys(step.subgraph.outputs, result)


def _plan_steps(models: ModelPair, output_ports: Collection[Port]) -> list[_Step]:
    partition, graph = models.partition, models.candidate.graph
    pairs = [pair for pair in partition.pairs if pair.candidate.nodes]
    groups = [list(group) for _, group in groupby(pairs, lambda pair: pair.layer and pair)]
    # From the last step to the first, so that each one outputs only the tensors that a later one reads.
    needed_ports, given_ports = set(output_ports), set(partition.pairs_by_candidate_port)
    steps = []
    if unmatched_ports := [port for port in output_ports if port not in given_ports]:
        steps.append(_Step(extract_subgraph(graph, unmatched_ports, given_ports)))
        needed_ports.update(steps[0].subgraph.inputs)
    given_references = set(partition.pairs_by_reference_port)
    for group in reversed(groups):
        members = [port for pair in group for port in pair.candidate.family.members]
        given_ports.difference_update(members)
        given_references.difference_update(port for pair in group for port in pair.reference.family.members)
        outputs = [port for port in members if port in needed_ports and port not in graph.input_ports.values()]
        if not outputs:
            continue
        step = _Step(extract_subgraph(graph, outputs, given_ports))
        if (pair := group[0]).layer:
            float_subgraph = extract_subgraph(partition.reference, [pair.reference.family.final], given_references)
            float_inputs = tuple(partition.find_candidate_port(pair, port) for port in float_subgraph.inputs)
            fusable_subgraph = _extract_fusable_subgraph(models, step.subgraph)
            step = _Step(step.subgraph, pair, float_subgraph, float_inputs, fusable_subgraph)
        steps.append(step)
        needed_ports.update(step.subgraph.inputs, step.float_inputs)
    return steps[::-1]


def _extract_fusable_subgraph(models: ModelPair, subgraph: Subgraph) -> Subgraph | None:
    """Return None where it would compute the same: Stridescope's integer kernels are exact, unlike other engines'."""
    sources = [models.partition.pairs_by_candidate_port[port] for port in subgraph.inputs]
    roots = {source.candidate.family.root for source in sources}
    if isinstance(models.candidate.runner, OwnRunner) or roots.issuperset(subgraph.inputs) or len(roots) < len(sources):
        return None
    return extract_subgraph(subgraph.graph, subgraph.outputs, roots)


def measure_gains(evaluator: MixedPrecisionEvaluator, layers: Sequence[Layer]) -> ProgressGenerator[dict[Layer, float]]:
    """Return the gain in dB from keeping each layer alone in float, in descending order."""
    base_sqnr_db, *sqnrs_db = yield from evaluator.measure_variants(frozenset(), layers, "Ranking layers")
    gains = ((layer, round(sqnr_db - base_sqnr_db, 3)) for layer, sqnr_db in zip(layers, sqnrs_db, strict=True))
    return dict(sorted(gains, key=lambda item: -item[1]))


def build_sensitivity_record(layer: Layer, gain_db: float) -> LayerSensitivity:
    return LayerSensitivity(
        node=layer.name,
        sqnr_gain_db=gain_db,
        op=layer.node.op.title,
        node_id=layer.node.origin[0],
        tensors=[pair.reference.graph.get_name(pair.reference.family.final) for pair in layer.pairs],
    )
