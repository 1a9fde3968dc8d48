"""OpenVINO's saved runtime graph, as `benchmark_app -exec_graph_path` writes it."""

from pathlib import Path
from xml.etree import ElementTree

from stridescope.backends.document import build_saved_document
from stridescope.backends.graph import EngineGraph
from stridescope.backends.openvino import BACKEND, RUNTIME_GRAPH
from stridescope.backends.openvino.runtime_execution import Plugin
from stridescope.backends.openvino.runtime_graph import GPU_NET_NAME, identify_plugin, read_runtime_graph
from stridescope.backends.openvino.runtime_tensors import parse_onednn_tag
from stridescope.document import DeviceRecord, Document, EngineRecord
from stridescope.errors import InputError


def translate_format_name(name: str) -> str:
    """Implements `ProfileReader.translate_format_name`. The GPU plugin already uses Stridescope's names."""
    format = parse_onednn_tag(name)
    return format.name if format else name


def read_device_kind(path: str | Path) -> str | None:
    """Implements `ProfileReader.read_device_kind`. The root element identifies only the GPU plugin."""
    with open(path, "rb") as file:
        try:
            _, net = next(ElementTree.iterparse(file, ["start"]))
        except ElementTree.ParseError:
            # read_profile reports the corruption.
            return None
    return "gpu" if net.get("name") == GPU_NET_NAME else None


def read_profile(path: Path) -> Document:
    """Implements `ProfileReader.read_profile`."""
    try:
        net = ElementTree.parse(path).getroot()
        graph = read_runtime_graph(net)
    except KeyError as error:
        cause = f"the attribute, layer or port {error} is missing"
        raise InputError(f"{path} is corrupt, or is not a runtime graph: {cause}") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not a runtime graph: {error}") from error
    plugin = identify_plugin(net)
    graph.notices = _list_notices(graph, plugin)
    device = DeviceRecord(
        id="openvino",
        name=f"OpenVINO {plugin or '(unknown plugin)'}",
        kind="gpu" if plugin == "GPU" else "cpu",
        driver="unknown",
        problem=None,
    )
    engine = EngineRecord(name=BACKEND.name, version=None)
    return build_saved_document(graph, path, engine, device, RUNTIME_GRAPH.stage_name, "The graph that OpenVINO ran.")


def _list_notices(graph: EngineGraph, plugin: Plugin | None) -> list[str]:
    if plugin == "CPU":
        notices = ["a runtime graph has no buffers or reasons"]
    else:
        advice = "; compare it with its model to see the rules" if plugin == "GPU" else ""
        notices = [f"a runtime graph has no padding, strides, buffers or reasons{advice}"]
    if unknown_count := sum(node.runs is None for node in graph.nodes):
        notices.append(f"the kernel count omits {unknown_count} of the layers: the file does not show whether they ran")
    return notices
