"""Why a tensor next to an NCHWc reorder is planar. ONNX Runtime logs no reason, so it is inferred from the graph."""

from collections import defaultdict
from collections.abc import Sequence

from stridescope.backends.graph import EngineNode, make_in_place_record

_CONVERTED_OPS = ("Conv", "FusedConv", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
"""NchwcTransformer converts these if their parameters allow it, and reorders their input if necessary."""
_PROPAGATING_OPS = (
    "Add", "Sum", "Mul", "Concat", "BatchNormalization", "Resize", "Upsample",
    "Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "QuickGelu",
)  # fmt: skip
"""It converts these only if their inputs are blocked already."""


def explain_blocked_reorders(nodes: Sequence[EngineNode], blocked_names: set[str]) -> None:
    """Set the verdict of each ReorderInput and ReorderOutput among `nodes`, which are in topological order."""
    producers = {tensor.name: node for node in nodes for tensor in node.outputs}
    consumers: defaultdict[str, list[EngineNode]] = defaultdict(list)
    # By tensor name, the nearest node upstream that is planar for a reason of its own.
    roots: dict[str, EngineNode] = {}
    for node in nodes:
        for name in node.inputs:
            consumers[name].append(node)
        is_blocked = any(tensor.name in blocked_names for tensor in node.outputs)
        if node.op != "ReorderOutput" and node.kind != "constant" and not is_blocked:
            inherited_roots = (roots[name] for name in node.inputs if name in roots and node.op in _PROPAGATING_OPS)
            roots |= dict.fromkeys((tensor.name for tensor in node.outputs), next(inherited_roots, node))
    for node in nodes:
        neighbors = []
        if node.op == "ReorderInput" and node.inputs and node.inputs[0] in producers:
            neighbors = [producers[node.inputs[0]]]
        elif node.op == "ReorderOutput" and node.outputs:
            neighbors = consumers[node.outputs[0].name]
        if neighbors and node.kind == "reorder":
            causes = [roots.get(other.outputs[0].name, other) if other.outputs else other for other in neighbors]
            # A reader that is planar for its own reason needs the reorder, whatever happens to the others.
            index = next((index for index, cause in enumerate(causes) if cause is neighbors[index]), 0)
            rule, evidence = _describe_cause(causes[index])
            if causes[index] is not neighbors[index]:
                evidence = f"the {neighbors[index].op} has a planar operand, because {evidence}"
            node.in_place = make_in_place_record(False, rule, f"Inferred: {evidence}.")


def _describe_cause(node: EngineNode) -> tuple[str, str]:
    if node.kind in ("input", "output"):
        return "planar-model-boundary", f"the model's {node.kind} {node.name!r} is planar"
    if node.op in (*_CONVERTED_OPS, *_PROPAGATING_OPS):
        evidence = "NchwcTransformer converts that op only for some shapes, attributes and constant operands"
        return "unconverted-node", f"{node.op} {node.name!r} stays planar; {evidence}"
    return "no-blocked-kernel", f"{node.op} {node.name!r} has no NCHWc form"
