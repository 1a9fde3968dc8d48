"""Extracting a subgraph, and computing the values that its inputs have in the whole model."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stridescope.compiler import Compiler
from stridescope.errors import InputError, ModelError
from stridescope.extraction.cut import GraphCutter, find_ancestors
from stridescope.extraction.onnx_writer import OnnxWriter
from stridescope.extraction.openvino_writer import OpenVinoWriter
from stridescope.extraction.records import INPUTS_SUFFIX, ExtractionResult, SubgraphSpec
from stridescope.files import check_output_path, write_arrays
from stridescope.importers import find_format, load_graph
from stridescope.importers.graph_assembly import Port
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import Array, TensorType
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.ops.base import Constant, Input, Output
from stridescope.options import Options
from stridescope.passes.shapes import infer_shapes
from stridescope.session.inputs import InputSource
from stridescope.session.session import Session

_WRITERS_BY_FORMAT: dict[str, type[OnnxWriter | OpenVinoWriter]] = {"onnx": OnnxWriter, "openvino": OpenVinoWriter}
_REFERENCE_OPTIONS = Options("reference")


class _BoundaryValues(NamedTuple):
    arrays: dict[str, Array]
    is_seeded: bool


def extract_subgraph(
    path: Path,
    graph: Graph,
    spec: SubgraphSpec,
    output_path: Path,
    inputs: InputSource,
    protected_files: Iterable[str | None] = (),
) -> ProgressGenerator[ExtractionResult]:
    """Write a subgraph in the model's own format and, beside it, the values of its inputs.

    Args:
        path: The model file. It need not compile.
        graph: Its imported graph.
        spec: The part to extract.
        output_path: The file to write.
        inputs: The inputs of the whole model. Omitted ones are random.
        protected_files: Files that must not be overwritten, in addition to those of the model and `inputs`.

    Raises:
        InputError: `spec` or `inputs` is invalid, or an output path is invalid or is an input file.
        ModelError: A weight cannot be read.
    """
    if (writer_class := _WRITERS_BY_FORMAT.get(format_name := find_format(path).name)) is None:
        raise InputError(f"a subgraph cannot be extracted from a model in the format {format_name}")
    session = Session(Compiler(path, _REFERENCE_OPTIONS, imported_graph=graph), inputs)
    input_files = [*session.iterate_input_files(), *protected_files]
    if output_path.suffix.lower() != writer_class.suffix:
        raise InputError(f"cannot write {output_path}: a subgraph keeps its model's format, {writer_class.suffix}")
    check_output_path(output_path, [writer_class.suffix], input_files)
    inputs_path = output_path.with_suffix(INPUTS_SUFFIX)
    for companion_path in (inputs_path, output_path.with_suffix(writer_class.data_suffix)):
        check_output_path(companion_path, [companion_path.suffix], input_files)

    writer, (inferred_graph, _) = writer_class(path, graph), infer_shapes(graph)
    cut = GraphCutter(inferred_graph, writer.tensor_names).cut_graph(spec)
    types = _collect_types(inferred_graph, (*cut.inputs, *cut.outputs))
    notices, boundary = [], None
    if spec.saves_inputs:
        yield ProgressMessage("Computing the subgraph's inputs")
        has_user_inputs = any(session.read_provided_inputs())
        try:
            boundary = _compute_boundary_values(session, {writer.tensor_names[port]: port for port in cut.inputs})
        except (ModelError, InputError) as error:
            if isinstance(error, InputError) and has_user_inputs:
                raise
            notices.append(f"the values of the subgraph's inputs could not be computed: {error}")
    # A plan that is specialized for the inputs knows the ranks that depend on them.
    open_ports = [port for port in (*cut.inputs, *cut.outputs) if port not in types or not types[port].is_ranked]
    for plan in session.compiler.plans.values():
        types |= _collect_types(plan.get_graph_after("infer-shapes"), open_ports)

    yield ProgressMessage(f"Writing {output_path.name}")
    notices += writer.write_cut(cut, types, output_path)
    if boundary:
        write_arrays(inputs_path, boundary.arrays)
    header = load_graph(output_path).header
    assert header is not None
    return ExtractionResult(
        model=str(output_path),
        inputs_file=str(inputs_path) if boundary else None,
        seeded=bool(boundary and boundary.is_seeded),
        node_count=sum(not isinstance(node.op, Constant) for node in cut.nodes),
        inputs=header["inputs"],
        outputs=header["outputs"],
        notices=notices,
    )


def _collect_types(graph: Graph, ports: Iterable[Port]) -> dict[Port, TensorType]:
    return {(node_id, index): graph[node_id].types[index] for node_id, index in ports if graph[node_id].types[index:]}


def _compute_boundary_values(session: Session, ports: Mapping[str, Port]) -> _BoundaryValues:
    """Omitted inputs are those that the whole model would get or, if it does not compile, those of the prefix."""
    if not ports:
        return _BoundaryValues({}, False)
    inputs, is_seeded = session.inputs, False
    with suppress(ModelError):
        inputs, is_seeded = session.prepare_run().inputs, session.has_random_inputs
    prefix = _build_prefix_graph(session.compiler.import_stage.graph, ports)
    prefix_session = Session(Compiler(session.source, _REFERENCE_OPTIONS, imported_graph=prefix), inputs)
    plan, arrays = prefix_session.prepare_run()
    return _BoundaryValues(plan.run(arrays), is_seeded or prefix_session.has_random_inputs)


def _build_prefix_graph(graph: Graph, ports: Mapping[str, Port]) -> Graph:
    """Return the graph whose outputs are `ports`, by name. It omits later ops, which may be unable to run."""
    ancestor_ids, _ = find_ancestors(graph, ports.values())
    nodes = [node for node in graph if node.id in ancestor_ids or isinstance(node.op, Input)]
    nodes += [
        Node(f"output_{index}", Output(name), (node_id,), name=name, ports=(port,) if port else ())
        for index, (name, (node_id, port)) in enumerate(ports.items())
    ]
    return replace(graph, nodes={node.id: node for node in nodes}, state_initializers={}, metadata={})
