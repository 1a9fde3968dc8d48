"""The record of what a model's file states, built from the imported graph without running a pass."""

import math
from collections.abc import Iterator
from functools import lru_cache

from stridescope.document import FileRecord, InitializerRecord
from stridescope.importers.graph_assembly import UnsupportedTensor
from stridescope.importers.onnx.dtypes import count_stored_bytes
from stridescope.ir.dims import Shape
from stridescope.ir.graph import Graph, Node
from stridescope.ir.types import TensorType
from stridescope.ops.base import Constant
from stridescope.session.stage_records import serialize_dims


def build_file_record(graph: Graph) -> FileRecord | None:
    """Return the record of an imported graph, or None if it is not from a file. No weight is read."""
    if graph.header is None:
        return None
    initializers = [
        _build_initializer_record(node_path, node)
        for node_path, node in iterate_nested_nodes(graph)
        if _is_initializer(node)
    ]
    shapes = (record["shape"] for record in initializers)
    return FileRecord(
        **graph.header,
        initializers=initializers,
        parameter_count=sum(math.prod(map(int, shape)) for shape in shapes if shape is not None),
        weight_bytes=sum(record["bytes"] or 0 for record in initializers),
    )


def iterate_nested_nodes(graph: Graph, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """Yield the nodes of an imported graph and of its subgraphs, each with a path such as "if_3/body/weight_0"."""
    for node in graph:
        yield prefix + node.id, node
        for name, subgraph in node.op.subgraphs.items():
            yield from iterate_nested_nodes(subgraph, f"{prefix}{node.id}/{name}/")


@lru_cache(maxsize=1 << 10)
def _describe_storage(dtype: str, declared_dtype: str | None, shape: Shape) -> tuple[str, int]:
    """Cached, because this precedes the first drawn graph and repeated blocks have the same few types."""
    return declared_dtype or dtype, count_stored_bytes(TensorType(dtype, shape, declared_dtype=declared_dtype))


def _is_initializer(node: Node) -> bool:
    # Some exporters store weights in Constant nodes, but the small ones are mostly shapes and axes.
    if node.id.startswith("weight_"):
        return isinstance(node.op, Constant | UnsupportedTensor)
    return isinstance(node.op, Constant) and not node.type.is_small


def _build_initializer_record(node_path: str, node: Node) -> InitializerRecord:
    name = node.tensor_names[0] if node.tensor_names else node.name
    if not isinstance(node.op, Constant):
        return InitializerRecord(name=name, dtype=None, shape=None, node=node_path, bytes=None)
    weight, shape = node.op.weight, serialize_dims(node.type.shape)
    dtype, byte_count = weight.encoding or _describe_storage(
        weight.type.dtype, weight.type.declared_dtype, weight.type.shape
    )
    return InitializerRecord(name=name, dtype=dtype, shape=shape, node=node_path, bytes=byte_count)
