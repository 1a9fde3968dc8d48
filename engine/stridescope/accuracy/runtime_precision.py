"""Finds what another engine leaves in float when it runs a quantized model, and what that costs."""

from collections import defaultdict
from collections.abc import Iterable

from stridescope.accuracy.model_pair import ModelPair
from stridescope.accuracy.runners import EngineRunner
from stridescope.accuracy.tensor_graph import QUANTIZER_KINDS
from stridescope.accuracy_records import RuntimeNode, RuntimePrecision
from stridescope.backends.graph import EngineGraph, EngineNode
from stridescope.backends.source import SourceModel
from stridescope.engines.streaming import measure_run
from stridescope.messages import ProgressGenerator
from stridescope.session.benchmark import measure_latency

_INTEGER_DTYPES = ("i8", "u8", "i4", "u4", "int4", "uint4")
_FLOAT_DTYPES = ("f32", "f16", "bf16", "bfloat16", "f64")
_CONVERSION_OPS = QUANTIZER_KINDS | {"Cast", "Convert"}
_REFERENCE_LATENCY_SECONDS = 0.5


def inspect_runtime_precision(models: ModelPair) -> ProgressGenerator[RuntimePrecision | None]:
    """Return None unless the candidate has integer types, and runs on another engine."""
    runner, reference, graph = models.candidate.runner, models.reference.runner, models.candidate.graph.graph
    is_quantized = any(node.op.title.endswith("FakeQuantize") for node in graph) or any(
        node.type.dtype in _INTEGER_DTYPES for node in graph if node.id in models.candidate.graph.constant_ids
    )
    if not (isinstance(runner, EngineRunner) and is_quantized):
        return None
    sample = models.samples.first
    session = runner.engine_session.clone_with_inputs(runner.convert_sample(sample))
    run_record = yield from measure_run(session)
    reference_latency_ms = None
    if reference.options.engine == runner.options.engine:
        reference_latency_ms = measure_latency(
            lambda: reference.run_model(sample), _REFERENCE_LATENCY_SECONDS
        ).median_ms
    plan = _PlanIndex(session.final_graph.graph, session.source_model)
    nodes = [node for node in session.final_graph.graph.nodes if node.kind == "compute" and node.runs is not False]
    quantizers = list(filter(plan.is_quantizer, nodes))
    layers = [node for node in nodes if not plan.is_quantizer(node)]
    return RuntimePrecision(
        engine=session.backend.title,
        reference_latency_ms=reference_latency_ms,
        candidate_latency_ms=run_record["summary"]["latency_ms"],
        kernel_time_us=_sum_times(session.final_graph.graph.nodes),
        integer_time_us=_sum_times(filter(plan.runs_in_integers, layers)),
        unfused_quantizers=_sort_by_time(plan.build_record(node, plan.explain_quantizer(node)) for node in quantizers),
        float_layers=_sort_by_time(
            plan.build_record(node, plan.explain_float_layer(node)) for node in layers if plan.runs_in_float(node)
        ),
    )


def _sum_times(nodes: Iterable[EngineNode]) -> float:
    return round(sum(node.time_us or 0 for node in nodes), 3)


def _sort_by_time(records: Iterable[RuntimeNode]) -> list[RuntimeNode]:
    return sorted(records, key=lambda record: -(record["time_us"] or 0))


class _PlanIndex:
    def __init__(self, graph: EngineGraph, source: SourceModel) -> None:
        self._source = source
        self._dtypes = {tensor.name: tensor.dtype for node in graph.nodes for tensor in node.outputs}
        self._producers = {tensor.name: node for node in graph.nodes for tensor in node.outputs}
        self._consumers = defaultdict[str, list[EngineNode]](list)
        self._activations: set[str] = set()
        for node in graph.nodes:
            for name in node.inputs:
                self._consumers[name].append(node)
            if node.kind == "input" or not self._activations.isdisjoint(node.inputs):
                self._activations.update(tensor.name for tensor in node.outputs)

    def _get_op(self, source_id: str) -> str:
        return self._source.nodes[source_id]["op"].rpartition(".")[2]

    def _list_activation_dtypes(self, node: EngineNode) -> list[str | None]:
        return [self._dtypes.get(name) for name in node.inputs if name in self._activations]

    def is_quantizer(self, node: EngineNode) -> bool:
        """Return whether the node only quantizes or dequantizes."""
        ops = {self._get_op(key) for key in node.origin if key not in self._source.constant_ids}
        return node.op in QUANTIZER_KINDS or (ops <= _CONVERSION_OPS and not ops.isdisjoint(QUANTIZER_KINDS))

    def runs_in_integers(self, node: EngineNode) -> bool:
        is_dynamic = node.op.startswith("DynamicQuantize")
        return is_dynamic or any(dtype in _INTEGER_DTYPES for dtype in self._list_activation_dtypes(node))

    def runs_in_float(self, node: EngineNode) -> bool:
        dtypes = [*self._list_activation_dtypes(node)[:1], *(tensor.dtype for tensor in node.outputs[:1])]
        reads_elements = node.op not in ("Shape", "ShapeOf", "Size")
        return reads_elements and not self.runs_in_integers(node) and any(dtype in _FLOAT_DTYPES for dtype in dtypes)

    def explain_quantizer(self, node: EngineNode) -> str:
        if self._activations.isdisjoint(node.inputs):
            return "It dequantizes a weight on every run."
        if self._list_activation_dtypes(node)[0] in _INTEGER_DTYPES:
            return f"It dequantizes for {self._describe_neighbors(self._list_readers(node))}."
        producer = self._producers[node.inputs[0]]
        while producer.kind == "reorder":
            producer = self._producers[producer.inputs[0]]
        return f"It quantizes the float values of {self._describe_neighbors([producer])}."

    def _list_readers(self, node: EngineNode) -> list[EngineNode]:
        readers = (reader for tensor in node.outputs for reader in self._consumers[tensor.name])
        return [
            other
            for reader in readers
            for other in (self._list_readers(reader) if reader.kind == "reorder" else [reader])
        ]

    def _describe_neighbors(self, nodes: list[EngineNode]) -> str:
        labels = (f"the {node.kind}" if node.kind in ("input", "output") else node.op for node in nodes)
        return ", ".join(dict.fromkeys(labels)) or "no reader"

    def explain_float_layer(self, node: EngineNode) -> str:
        source = self._source
        input_ids = {key for origin_id in node.origin for key in source.nodes[origin_id]["inputs"]}
        dequantizer_ids = {key for key in input_ids if self._get_op(key) in ("DequantizeLinear", "FakeQuantize")}
        if dequantizer_ids - source.constant_ids:
            return "The file quantizes its input, but the engine dequantizes that and computes in float."
        weight_dtypes = (self._dtypes.get(name) for name in node.inputs if name not in self._activations)
        has_weights = any(source.nodes[key]["category"] in ("convolution", "matrix", "lookup") for key in node.origin)
        if dequantizer_ids or (has_weights and any(dtype in _INTEGER_DTYPES for dtype in weight_dtypes)):
            return "The file quantizes only its weights."
        return "The file leaves it in float."

    def build_record(self, node: EngineNode, reason: str) -> RuntimeNode:
        source_ids = [key for key in node.origin if key not in self._source.constant_ids]
        return RuntimeNode(
            name=self._source.nodes[source_ids[0]]["name"] if source_ids else node.name,
            op=node.op,
            dtype=node.outputs[0].dtype if node.outputs else None,
            time_us=node.time_us,
            node_ids=source_ids,
            reason=reason,
        )
