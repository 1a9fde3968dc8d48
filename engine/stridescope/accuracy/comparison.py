"""Compares every matched tensor and weight of two models, over all samples."""

import math
from dataclasses import dataclass

from stridescope.accuracy.distributions import (
    HalfAccumulator,
    HistogramAccumulator,
    QuantizerAccumulator,
    clear_irregular_elements,
)
from stridescope.accuracy.layers import RegionPair, WeightMatch
from stridescope.accuracy.metrics import ErrorAccumulator, round_significant
from stridescope.accuracy.model_pair import ModelPair
from stridescope.accuracy.quantizers import Quantizer, find_weight_quantizer
from stridescope.accuracy.runners import Sample
from stridescope.accuracy.subgraph_execution import Values
from stridescope.accuracy.subgraphs import Subgraph, extract_subgraph
from stridescope.accuracy.tensor_graph import TensorGraph, collect_nodes
from stridescope.accuracy_records import OutputError, TensorError
from stridescope.importers.graph_assembly import Port
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage

_MAX_LISTED_SCALAR_SQNR_DB = 50
"""An f16 model rounds hundreds of scalar constants, of which only those that lose their value are of interest."""


@dataclass(frozen=True)
class Comparison:
    outputs: list[OutputError]
    tensors: list[TensorError]
    weights: list[TensorError]


class _TensorAccumulator:
    def __init__(self, quantizer: Quantizer | None, channel_axis: int, is_half: bool) -> None:
        self.error = ErrorAccumulator()
        self.local_error: ErrorAccumulator | None = None
        self.is_recomputed = False
        self._shape: tuple[int, ...] = ()
        self._minimum, self._maximum = math.inf, -math.inf
        self._histogram = HistogramAccumulator()
        self._quantizer = QuantizerAccumulator(quantizer, channel_axis) if quantizer else None
        self._half = HalfAccumulator() if is_half else None

    @property
    def has_values(self) -> bool:
        return self._minimum <= self._maximum

    def add_values(self, expected: Array, actual: Array) -> None:
        """A sample is skipped if a size that depends on the data differs, since the elements do not correspond."""
        if expected.shape != actual.shape or not expected.size:
            return
        self._shape = self._shape if self.has_values else expected.shape
        self.error.add_values(expected, actual)
        expected, minimum, maximum = clear_irregular_elements(expected)
        self._minimum, self._maximum = min(self._minimum, minimum), max(self._maximum, maximum)
        self._histogram.add_values(expected, actual, minimum, maximum)
        if self._quantizer:
            self._quantizer.add_values(expected, minimum, maximum)
        if self._half:
            self._half.add_values(expected)

    def build_record(self, pair: RegionPair, reference_port: Port, candidate_port: Port) -> TensorError:
        node = pair.reference.main_node
        return TensorError(
            name=pair.reference.graph.get_name(reference_port),
            **self.error.build_record(),
            candidate_name=pair.candidate.graph.get_name(candidate_port),
            shape=list(self._shape),
            node=node.name,
            op=node.op.title,
            node_ids=pair.reference.source_ids,
            candidate_node_ids=pair.candidate.source_ids,
            is_recomputed=self.is_recomputed,
            local=self.local_error.build_record() if self.local_error else None,
            minimum=round_significant(self._minimum),
            maximum=round_significant(self._maximum),
            gain=round_significant(self.error.gain, 4),
            histogram=self._histogram.build_record(),
            quantizer=self._quantizer.build_record() if self._quantizer else None,
            f16=self._half.build_record(max(-self._minimum, self._maximum)) if self._half else None,
        )


def compare_models(models: ModelPair) -> ProgressGenerator[Comparison]:
    comparator = _ActivationComparator(models)
    for index, sample in enumerate(models.samples):
        yield ProgressMessage("Comparing tensors", index, len(models.samples))
        yield from comparator.add_sample(sample)
    outputs, tensors = comparator.list_outputs(), comparator.list_tensors()
    del comparator
    models.reference.release_subgraphs()
    models.candidate.release_subgraphs()
    return Comparison(outputs, tensors, (yield from _compare_weights(models)))


class _ActivationComparator:
    def __init__(self, models: ModelPair) -> None:
        self._models, partition = models, models.partition
        self._output_errors = {name: ErrorAccumulator() for name in models.reference.graph.output_ports}
        self._accumulators = {
            pair: _TensorAccumulator(
                pair.quantizer,
                1 if partition.is_channels_first(pair) else -1,
                any(partition.candidate.get_type(port).dtype == "f16" for port in pair.candidate.family.members),
            )
            for pair in partition.pairs
            if pair.candidate.nodes
        }
        self._local_subgraphs = {pair: self._extract_local_subgraph(pair) for pair in partition.pairs if pair.layer}
        self._local_functions = models.candidate.runner.compile_subgraphs(list(self._local_subgraphs.values()))

    def _extract_local_subgraph(self, pair: RegionPair) -> Subgraph:
        return extract_subgraph(pair.candidate.graph, [pair.candidate.family.final], set(pair.candidate.inputs))

    def add_sample(self, sample: Sample) -> ProgressGenerator[None]:
        models, sizes = self._models, self._models.bind_symbols(sample)
        reference, candidate = models.reference, models.candidate
        expected, recomputed_references = yield from reference.compute_values(
            [pair.reference.family.final for pair in self._accumulators], sample, sizes
        )
        actual, recomputed_candidates = yield from candidate.compute_values(
            [pair.candidate.family.final for pair in self._accumulators], sample, sizes
        )
        for name, error in self._output_errors.items():
            error.add_values(expected[reference.graph.output_ports[name]], actual[candidate.graph.output_ports[name]])
        for pair, accumulator in self._accumulators.items():
            ports = pair.reference.family.final, pair.candidate.family.final
            accumulator.add_values(expected[ports[0]], actual[ports[1]])
            accumulator.is_recomputed |= ports[0] in recomputed_references or ports[1] in recomputed_candidates
        del actual
        local_inputs = self._substitute_reference(expected, sample)
        for (pair, subgraph), run_subgraph in zip(self._local_subgraphs.items(), self._local_functions, strict=True):
            accumulator = self._accumulators[pair]
            accumulator.local_error = accumulator.local_error or ErrorAccumulator()
            result = run_subgraph(local_inputs, sizes)[subgraph.outputs[0]]
            accumulator.local_error.add_values(expected[pair.reference.family.final], result)

    def _substitute_reference(self, expected: Values, sample: Sample) -> Values:
        """Return the reference's values by the ports of the candidate."""
        pairs = self._models.partition.pairs_by_candidate_port
        values = {
            port: expected[key] for port, pair in pairs.items() if (key := pair.reference.family.final) in expected
        }
        return values | self._models.candidate.get_input_values(sample)

    def list_outputs(self) -> list[OutputError]:
        return [
            OutputError(name=name, **error.build_record(), is_scored=name in self._models.scored_outputs)
            for name, error in self._output_errors.items()
        ]

    def list_tensors(self) -> list[TensorError]:
        return [
            accumulator.build_record(pair, pair.reference.family.final, pair.candidate.family.final)
            for pair, accumulator in self._accumulators.items()
            if accumulator.has_values
        ]


def _compare_weights(models: ModelPair) -> ProgressGenerator[list[TensorError]]:
    reference, candidate = models.reference.graph, models.candidate.graph
    weights = [(pair, weight) for pair in models.partition.pairs if pair.layer for weight in pair.weights]
    records: dict[WeightMatch, TensorError | None] = {}
    for index, (pair, weight) in enumerate(weights):
        yield ProgressMessage("Comparing weights", index, len(weights))
        if weight not in records:
            records[weight] = _compare_weight(pair, weight, *weight.load_values(reference, candidate))
    return list(filter(None, records.values()))


def _is_stored_in_f16(graph: TensorGraph, port: Port) -> bool:
    nodes, _ = collect_nodes([port], graph.graph.__getitem__, lambda port: False)
    return next(iter(nodes.values())).type.dtype == "f16"


def _compare_weight(pair: RegionPair, weight: WeightMatch, expected: Array, actual: Array) -> TensorError | None:
    graph = pair.candidate.graph
    if (expected == actual).all():
        return None
    quantizer = find_weight_quantizer(graph, weight.candidate)
    accumulator = _TensorAccumulator(quantizer, weight.channel_axis, _is_stored_in_f16(graph, weight.candidate))
    accumulator.add_values(expected, actual)
    if expected.size == 1 and accumulator.error.sqnr_db > _MAX_LISTED_SCALAR_SQNR_DB:
        return None
    return accumulator.build_record(pair, weight.reference, weight.candidate)
