"""The graphs after OpenVINO's passes, which `pass_tracer` saves in a subprocess."""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from xml.etree import ElementTree

from stridescope.backends.graph import EngineGraph, EngineNode, EnginePass, EngineTensor, NodeKind
from stridescope.backends.openvino import pass_tracer
from stridescope.backends.openvino.config import OPTIONAL_PASSES
from stridescope.backends.openvino.frontend import Frontend
from stridescope.backends.openvino.mapping import complete_mapping, find_origin, find_source_name
from stridescope.backends.openvino.operations import Operation, read_xml_operations
from stridescope.backends.openvino.pass_tracer import PassRun, Trace, TraceRequest
from stridescope.document import Category
from stridescope.errors import ModelError
from stridescope.files import create_scratch_directory

_LEAF_OPS: dict[str, tuple[str, NodeKind]] = {
    "Parameter": ("Input", "input"),
    "Result": ("Output", "output"),
    "Const": ("Constant", "constant"),
}
_MOVEMENT_OPS = (
    "Reshape Squeeze Unsqueeze Transpose Concat Split VariadicSplit Slice StridedSlice Broadcast Tile ShuffleChannels"
)
_CATEGORIES: dict[str, Category] = dict.fromkeys(_MOVEMENT_OPS.split(), "movement")
_OMITTED_ATTRIBUTES = ("offset", "size", "shape", "element_type")
_REQUIRED_REASON = "OpenVINO has no property that disables it."


class PassStepper:
    def __init__(self, request: TraceRequest) -> None:
        self._request = request
        self._runs: dict[str, PassRun] = {}

    def iterate_passes(self) -> Iterator[EnginePass]:
        """Yield each traced run of a pass after which the graph differs."""
        name_counts: Counter[str] = Counter()
        previous_text, previous_graph = b"", None
        with create_scratch_directory() as directory:
            trace = run_tracer(self._request, Path(directory))
            for run in trace.passes:
                if (text := Path(directory, run.file_name).read_bytes()) == previous_text:
                    continue
                previous_text, graph = text, build_operation_graph(_read_operations(text), trace.frontend)
                if (summary := _summarize_graph(graph)) == previous_graph:
                    continue
                previous_graph, name = summary, run.name.partition("<")[0].rpartition("::")[2]
                name_counts[name] += 1
                name += f" ({name_counts[name]})" if name_counts[name] > 1 else ""
                self._runs[name] = run
                if name in OPTIONAL_PASSES and self._request.device_id == "CPU":
                    yield EnginePass(name, graph, OPTIONAL_PASSES[name].purpose, None, run.seconds)
                else:
                    yield EnginePass(name, graph, _describe_run(run), _REQUIRED_REASON, run.seconds)

    def save_model_after(self, pass_name: str, directory: Path) -> Path | None:
        """Implements `PassModelSaver.save_model_after`."""
        saved_run = self._runs[pass_name]
        trace = run_tracer(self._request._replace(saved_pass=saved_run), directory)
        return next((directory / run.file_name for run in trace.passes if run.is_same_run(saved_run)), None)


def _summarize_graph(graph: EngineGraph) -> list[object]:
    """Return what a pass must change to be listed. Names and origins alone do not count."""
    ports = {tensor.name: index for index, tensor in enumerate(t for node in graph.nodes for t in node.outputs)}
    return [
        (node.op, node.attributes, [ports[name] for name in node.inputs], [(t.dtype, t.shape) for t in node.outputs])
        for node in graph.nodes
    ]


def _describe_run(run: PassRun) -> str:
    if run.name == pass_tracer.FRONTEND_PASS_NAME:
        return "OpenVINO reads the file, and converts it to its own operations."
    return f"OpenVINO's {run.name}, run by {run.manager_name}."


def run_tracer(request: TraceRequest, directory: Path) -> Trace:
    source = replace(request.source, path=request.source.path.absolute(), infer_shapes=dict)
    # The working directory changes, and the parent's own entries may be relative.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    argv = [sys.executable, "-P", "-c", f"from {pass_tracer.__name__} import main; main()"]
    (directory / pass_tracer.REQUEST_FILE_NAME).write_bytes(pickle.dumps(request._replace(source=source)))
    # The tracer ends when its standard input closes, so it does not outlive a killed worker.
    with Popen(argv, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, cwd=directory, env=environment) as process:
        assert process.stderr is not None
        error_text = process.stderr.read().decode(errors="replace")
        process.wait()
    if process.returncode:
        cause = error_text.strip().rpartition("\n")[2]
        raise ModelError(f"tracing OpenVINO's passes ended with exit code {process.returncode}: {cause}".rstrip(": "))
    result: Trace | str = pickle.loads((directory / pass_tracer.RESULT_FILE_NAME).read_bytes())
    if isinstance(result, str):
        raise ModelError(result)
    return result


def _read_operations(text: bytes) -> list[Operation]:
    operations = read_xml_operations(ElementTree.fromstring(text))
    for operation in operations:
        for name in _OMITTED_ATTRIBUTES if operation.type in _LEAF_OPS else ():
            operation.attributes.pop(name, None)
    return operations


def build_operation_graph(operations: Sequence[Operation], frontend: Frontend) -> EngineGraph:
    nodes: list[EngineNode] = []
    name_counts: Counter[str] = Counter()
    for operation in operations:
        name_counts[operation.name] += 1
        stem = operation.name if name_counts[operation.name] == 1 else f"{operation.name}#{name_counts[operation.name]}"
        op, kind = _LEAF_OPS.get(operation.type, (operation.type, "compute"))
        source_names = [find_source_name(operation, index, frontend) for index in range(len(operation.outputs))]
        nodes.append(
            EngineNode(
                name=frontend.output_names.get(operation.name, operation.name),
                op=op,
                kind=kind,
                inputs=[nodes[index].outputs[output_index].name for index, output_index in operation.inputs],
                outputs=[
                    EngineTensor(f"{stem}:{index}", output.dtype, output.shape, None, source_names[index])
                    for index, output in enumerate(operation.outputs)
                ],
                origin=find_origin(operation, frontend),
                category=_CATEGORIES.get(op),
                attributes=operation.attributes,
            )
        )
    graph = EngineGraph(nodes)
    complete_mapping(graph, frontend)
    return graph
