"""Compiles a graph so that its key-value cache stays on the device, and grows in place.

The cache is stored with its token axis outermost. The old cache is then the first part of the new one at any length,
so the input and the concat that extends it can share one buffer.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from stridescope.errors import ModelError
from stridescope.ir.formats import Format
from stridescope.ir.graph import BufferAlias, Graph, LayoutConstraint, Node
from stridescope.ops.base import Input, Output
from stridescope.ops.movement import Concat
from stridescope.passes.base import PassConfig
from stridescope.passes.pipeline import run_passes

FIRST_STAGE = "merge-duplicates"
"""The last pass before the cache's layout matters."""


class CacheTensor(NamedTuple):
    input_name: str
    input_id: str
    output_id: str
    concat_id: str
    axis: int


def find_cache_tensors(graph: Graph) -> list[CacheTensor]:
    """Return each input that the graph extends along a dynamic axis, uses further, and returns as an output."""
    tensors = []
    for output in graph.find_nodes(Output):
        concat = graph[output.inputs[0]]
        if not isinstance(concat.op, Concat) or not isinstance((source := graph[concat.inputs[0]]).op, Input):
            continue
        consumers = [graph[consumer_id] for consumer_id in graph.consumers[concat.id] if consumer_id != output.id]
        is_used = consumers and not any(isinstance(consumer.op, Output) for consumer in consumers)
        is_constrained = source.layout_constraint or concat.layout_constraint or concat.epilogue
        if is_used and not is_constrained and not isinstance(source.type.shape[concat.op.axis], int):
            tensors.append(CacheTensor(source.op.name, source.id, output.id, concat.id, concat.op.axis))
    use_counts = Counter(tensor.input_id for tensor in tensors)
    return [tensor for tensor in tensors if use_counts[tensor.input_id] == 1 and not graph.is_result(tensor.input_id)]


def compile_resident_graph(
    graph: Graph, tensors: list[CacheTensor], config: PassConfig, disabled_passes: Collection[str]
) -> Graph:
    """Run the passes after FIRST_STAGE on `graph`, without the outputs of `tensors`.

    Returns:
        A graph in which each cache input aliases its concat. The concat has no lifetime, so it is not in the arena.

    Raises:
        ModelError: The graph has a host node, or a cache tensor cannot have a buffer of its own.
    """
    nodes = dict(graph.nodes)
    for tensor in tensors:
        del nodes[tensor.output_id]
        axes = range(graph[tensor.concat_id].type.rank)
        constraint = LayoutConstraint(Format((tensor.axis, *(axis for axis in axes if axis != tensor.axis))))
        nodes |= {
            key: graph[key].copy_with(layout_constraint=constraint) for key in (tensor.input_id, tensor.concat_id)
        }
    # An element-wise op must not overwrite the cache, which the next run reads.
    *_, stage = run_passes(replace(graph, nodes=nodes), config, {*disabled_passes, "overwrite-inputs"}, FIRST_STAGE)
    if len(stage.graph.segments) > 1:
        raise ModelError(f"a decoder cannot have host nodes, and {stage.graph.segments[1].nodes[0].id} is one")
    return stage.graph.replace_nodes(
        {node.id: node for tensor in tensors for node in _share_buffer(stage.graph, tensor)}
    )


def _share_buffer(graph: Graph, tensor: CacheTensor) -> tuple[Node, Node]:
    source, concat = graph[tensor.input_id], graph.nodes.get(tensor.concat_id)
    if (
        not (concat and concat.in_place and concat.inputs[0] == source.id)
        or concat.alias
        or concat.assigned_layout.has_halo
    ):
        raise ModelError(f"the cache input {tensor.input_name!r} cannot share a buffer with {tensor.concat_id}")
    verdict = replace(concat.in_place, input_conditions=(1, *concat.in_place.input_conditions[1:]))
    return (
        source.copy_with(alias=BufferAlias(concat.id), lifetime=None),
        concat.copy_with(in_place=verdict, lifetime=None),
    )
