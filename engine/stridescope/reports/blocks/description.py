"""The name of a block, and how its instances differ from each other."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from stridescope.document import NodeRecord
from stridescope.reports.blocks.ordering import IndexedGraph, is_layer
from stridescope.reports.formatting import format_op, format_shape
from stridescope.reports.layout import is_constant

_MAX_LISTED_ITEMS = 3


def classify_block(graph: IndexedGraph, members: Sequence[int]) -> str:
    """Return a name for the block of which `members` are one instance, inferred from its ops."""
    nodes = [graph.nodes[index] for index in members if graph.is_activation[index]]
    ops = [node["op"].lower() for node in nodes]
    categories = Counter(node["category"] for node in nodes)
    attention_count = sum("attention" in op for op in ops) or sum("softmax" in op for op in ops)
    if attention_count and categories["matrix"] >= 2:
        has_cache = any(node["category"] == "io" and node["inputs"] for node in nodes) and categories["io"] >= 4
        return "decoder layer" if has_cache or attention_count == 2 else "transformer layer"
    if not any(map(is_layer, nodes)):
        return f"{Counter(node['op'] for node in nodes if node['category'] != 'io').most_common(1)[0][0]} block"
    joins = {graph.nodes[index]["op"].lower() for index in members if graph.is_join(index)}
    if joins & {"concat", "concatenation"}:
        return "concat block"
    # Engines fuse a residual Add into the convolution before it.
    if joins & {"add", "sum"} or any("conv" in op for op in joins):
        return "residual block"
    return "convolution block" if categories["convolution"] else "MLP block"


def find_common_prefix(scopes: Iterable[Sequence[str]]) -> tuple[str, ...]:
    levels = zip(*scopes, strict=False)
    return tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def format_scope(scope: Sequence[str], depth: int) -> str:
    """Format `scope[depth:]`. A numeric component is preceded by the name that it indexes, as in `layers.3`."""
    while depth and scope[depth].isdigit():
        depth -= 1
    return "".join(f".{part}" if part.isdigit() else f"/{part}" for part in scope[depth:])[1:]


def label_instances(instances: Sequence[Sequence[NodeRecord]]) -> list[str]:
    """Return each instance's name scope in the file, or `#1`, `#2` and so on if the scopes do not identify them."""
    # Exporters give some glue ops the scope of another layer, so the convolutions and products alone are tried too.
    for is_included in (lambda node: node["category"] != "shape", is_layer):
        scopes = [
            find_common_prefix({tuple(node["scope"]) for node in nodes if node["scope"] and is_included(node)})
            for nodes in instances
        ]
        depth = len(find_common_prefix(scopes))
        if len(set(scopes)) == len(scopes) and all(len(scope) > depth for scope in scopes):
            return [format_scope(scope, depth) for scope in scopes]
    return [f"#{number}" for number in range(1, len(instances) + 1)]


def describe_differences(graph: IndexedGraph, instances: Sequence[Sequence[int]]) -> list[str | None]:
    """Compare the ops, then the weights, then the attributes of each instance with those of the majority."""
    differences: list[str | None] = [None] * len(instances)
    feature_kinds = zip(*(_list_features(graph, members) for members in instances), strict=True)
    for kind, features in enumerate(feature_kinds):
        [(typical, _)] = Counter(features).most_common(1)
        indices = [index for index, actual in enumerate(features) if actual != typical and not differences[index]]
        # If most would be marked, as when every layer is wider than the last, none is an exception. Ops may tie.
        if 2 * (len(indices) + sum(map(bool, differences))) >= len(instances) + (kind == 0):
            continue
        for index in indices:
            extra, missing = Counter(features[index]) - Counter(typical), Counter(typical) - Counter(features[index])
            parts = [f"{verb} {_format_items(items)}" for verb, items in (("has", extra), ("lacks", missing)) if items]
            differences[index] = "; ".join(parts)
    return differences


def _list_features(graph: IndexedGraph, members: Sequence[int]) -> tuple[tuple[str, ...], ...]:
    nodes = [graph.nodes[index] for index in members if graph.is_activation[index]]
    operations = [node for node in nodes if node["category"] != "io"]
    inputs = (graph.nodes[producer] for index in members for producer in graph.producers[index])
    tensors = (tensor for node in inputs if is_constant(node) for tensor in node["outputs"])
    return (
        tuple(sorted(map(format_op, operations))),
        tuple(
            sorted(
                f"weight {format_shape(tensor['shape'])} {tensor['dtype']}"
                for tensor in tensors
                if len(tensor["shape"] or ()) > 1
            )
        ),
        tuple(
            sorted(f"{node['op']} {key}={value}" for node in operations for key, value in node["attributes"].items())
        ),
    )


def _format_items(items: Counter[str]) -> str:
    listed = [item if count == 1 else f"{count} × {item}" for item, count in items.most_common(_MAX_LISTED_ITEMS)]
    return ", ".join(listed) + (f" and {len(items) - len(listed)} more" if len(items) > len(listed) else "")
