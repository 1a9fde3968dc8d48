"""Creation of a capture file from a session."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stridescope.document import Document
from stridescope.engines.dispatch import AnySession
from stridescope.engines.session import EngineSession
from stridescope.ir.types import Array
from stridescope.messages import run_to_completion
from stridescope.reports.layout import replay_stages
from stridescope.reports.recording import CaptureOptions
from stridescope.reports.redaction import find_weight_nodes
from stridescope.reports.storage.capture import write_capture
from stridescope.session.session import Session


def save_capture(session: AnySession | None, document: Document, path: Path, capture_options: CaptureOptions) -> None:
    """Write `document` with its kernels' source and the requested tensor values.

    Args:
        session: The session that `document` was streamed from. It may be None if the model did not compile and
            `capture_options` requests no values.
        document: The records to save.
        path: The file to write.
        capture_options: The tensors and weights to include.

    Raises:
        InputError: `path` cannot be written, or `capture_options.nodes` names an unknown node.
    """
    run_record, kernels = document["outcome"], {}
    if isinstance(session, Session) and run_record:
        launched_ids = [node_id for node_id, node in run_record["nodes"].items() if node["runs_on"] == "device"]
        kernels = {node_id: source for node_id in launched_ids if (source := session.get_kernel_source(node_id))}
        if run_record["timing"] and not document["ceilings"]:
            document = document | {"ceilings": session.compiler.device.measure_peak_performance()}
    tensors: Iterable[tuple[str, Array]] = ()
    if isinstance(session, Session) and any(capture_options):
        tensors = _iterate_tensor_values(session, document, capture_options)
    elif isinstance(session, EngineSession) and any(capture_options):
        tensors = _iterate_engine_values(session, capture_options)
    write_capture(path, document, kernels, tensors, include_weights=capture_options.weights)


def _iterate_tensor_values(
    session: Session, document: Document, capture_options: CaptureOptions
) -> Iterator[tuple[str, Array]]:
    from stridescope.debug.session import DebugSession  # Most captures need no debugger.

    value_reader = DebugSession(session).value_reader
    value_reader.max_cache_bytes = 0
    requested_ids = {value_reader.provenance.find_plan_node(name).id for name in capture_options.nodes}
    nodes = replay_stages(document["stages"])
    weight_ids = find_weight_nodes(nodes)
    body_node_ids = value_reader.executor.graph.body_node_ids
    for node_id, node in nodes.items():
        # A node in a loop body has a different value in each iteration.
        has_single_value = node["outputs"] and node["category"] != "control" and node_id not in body_node_ids
        is_included = capture_options.weights if node_id in weight_ids else capture_options.tensors
        if node_id in requested_ids or (has_single_value and is_included):
            yield node_id, run_to_completion(value_reader.read_tensor(node_id))


def _iterate_engine_values(session: EngineSession, capture_options: CaptureOptions) -> Iterator[tuple[str, Array]]:
    from stridescope.engines.values import EngineValueReader, iterate_engine_values  # Most captures need no values.

    graph, nodes = session.final_graph
    requested_ids = set(map(EngineValueReader(session).find_node_id, capture_options.nodes))
    weight_ids = find_weight_nodes(nodes)
    tensors = {
        node_id: node.outputs[0]
        for node, node_id in zip(graph.nodes, nodes, strict=True)
        if node.outputs
        and (
            node_id in requested_ids or (capture_options.weights if node_id in weight_ids else capture_options.tensors)
        )
    }
    node_ids = {tensor.name: node_id for node_id, tensor in tensors.items()}
    for tensor, value in iterate_engine_values(session, tensors.values()):
        yield node_ids[tensor.name], value.logical
