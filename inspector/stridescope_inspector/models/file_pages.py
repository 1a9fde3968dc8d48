"""Rich text about the model's file: its header, and the source layers and weights of a node."""

from collections.abc import Iterator, Mapping

from stridescope.document import DeclaredTensor, FileRecord, NodeRecord, TensorRecord
from stridescope.reports import formatting
from stridescope.reports.file_tables import format_declared_type, list_file_properties
from stridescope.reports.layout import get_input_ports, get_origin_ids, is_constant
from stridescope_inspector.models.markup import (
    render_link,
    render_paragraph,
    render_properties,
    render_section,
    render_text,
)
from stridescope_inspector.models.selection import SelectionModel

_MAX_VALUE_LENGTH = 20_000
_MAX_DEQUANTIZATION_DEPTH = 5
_MAX_LISTED_COUNT = 24


def render_file_properties(record: FileRecord) -> str:
    return render_properties((label, render_text(value)) for label, value in list_file_properties(record))


def render_file_declarations(record: FileRecord, selection: SelectionModel) -> str:
    """Render every input and output, and the metadata."""
    # The second stage has the shapes that the file does not declare.
    nodes = selection.get_graph(min(1, selection.last_index))
    io_nodes = {(node["op"] == "Output", node["name"]): node for node in nodes.values() if node["category"] == "io"}

    def render_tensor(tensor: DeclaredTensor, is_output: bool) -> str:
        node, type_text = io_nodes.get((is_output, tensor["name"])), format_declared_type(tensor)
        if node and tensor["shape"] is None and (inferred := _find_inferred_tensor(node, nodes)):
            type_text = f"{format_declared_type(inferred)}, inferred"
        name = render_link("node", node["id"], tensor["name"]) if node else render_text(tensor["name"])
        return f"{name} {render_text(type_text, 'muted')}"

    sections = []
    for title, tensors in (("Inputs", record["inputs"]), ("Outputs", record["outputs"])):
        lines = [render_tensor(tensor, title == "Outputs") for tensor in tensors]
        sections.append(render_section(f"{title} ({len(lines):,})", render_paragraph("<br>".join(lines))))
    return "".join([*sections, render_section("Metadata", *map(_render_metadata_entry, record["metadata"].items()))])


def _find_inferred_tensor(output: NodeRecord, nodes: Mapping[str, NodeRecord]) -> TensorRecord | None:
    """Return the tensor that the graph output `output` returns, if its shape is known."""
    sources = ((nodes[node_id]["outputs"], port) for node_id, port in get_input_ports(output) if node_id in nodes)
    tensor = next((tensors[port] for tensors, port in sources if port < len(tensors)), None)
    return tensor if tensor and tensor["shape"] is not None else None


def _render_metadata_entry(entry: tuple[str, str]) -> str:
    key, value = entry
    lines = map(render_text, value[:_MAX_VALUE_LENGTH].splitlines())
    overflow = "… (`stridescope info` prints the rest)" if len(value) > _MAX_VALUE_LENGTH else ""
    return render_paragraph(render_text(key, "muted"), "<br>".join(lines), render_text(overflow))


def list_source_layers(node: NodeRecord, selection: SelectionModel) -> list[NodeRecord]:
    """Return the ops of the file that `node` was derived from."""
    imported = selection.get_graph(0)
    sources = (imported.get(origin_id) for origin_id in get_origin_ids(node))
    return [source for source in sources if source and source["category"] not in ("io", "constant")]


def render_source_weights(node: NodeRecord, selection: SelectionModel) -> str:
    """Render links to the stored constants of the layers of `node`, which a pass may have folded since."""
    imported = selection.get_graph(0)
    constants = {
        constant["id"]: constant
        for layer in list_source_layers(node, selection)
        for input_id in layer["inputs"]
        for constant in _iterate_stored_sources(input_id, imported, _MAX_DEQUANTIZATION_DEPTH)
        if constant["outputs"]
    }
    lines = [
        f"{render_link('initializer', constant['id'], constant['outputs'][0]['name'])} "
        + render_text(formatting.format_constant(constant), "muted")
        for constant in list(constants.values())[:_MAX_LISTED_COUNT]
    ]
    return render_section("Weights in the file", render_paragraph("<br>".join(lines)))


def _iterate_stored_sources(node_id: str, nodes: Mapping[str, NodeRecord], max_depth: int) -> Iterator[NodeRecord]:
    """Yield the constant `node_id`, or those that it is computed from, as a dequantized weight is."""
    chain: list[NodeRecord] = []
    while (node := nodes.get(node_id)) and not is_constant(node) and node["inputs"] and len(chain) < max_depth:
        chain.append(node)
        node_id = node["inputs"][0]
    sources = [node, *(nodes.get(input_id) for step in reversed(chain) for input_id in step["inputs"][1:])]
    # `weight * activation` is another layer, not a stored form of this one's weight.
    if node and all(map(is_constant, filter(None, sources))):
        yield from filter(None, sources)
