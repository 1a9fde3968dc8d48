"""What a TensorRT layer does at run time: its category, and whether it launches a kernel or only moves data."""

import re

from stridescope.backends.categories import classify_op
from stridescope.backends.graph import EngineNode, make_in_place_record
from stridescope.backends.tensorrt.files import Layer
from stridescope.backends.tensorrt.provenance import INSERTED_COPY_PREFIX

_MOVEMENT_KERNEL = re.compile(r"__myl_(?:Move?|Tran?|Resh|Conc|Slic)+(?:_|$)")
"""The compiler backend names a kernel after the first letters of the ops that it fuses."""
_REFORMAT_PURPOSES = {
    "QDQ": "A Reformat layer quantizes or dequantizes it in a separate pass over memory.",
    "CONCAT": "A Reformat layer copies it into a concatenation.",
    "SLICE": "A Reformat layer copies a slice.",
}


def classify_layer(layer: Layer, time_us: float | None) -> EngineNode:
    """Return the node of `layer` without its tensors. `time_us` is None if no profile has the layer."""
    is_inserted = layer.name.startswith(INSERTED_COPY_PREFIX)
    op = layer.layer_type or ("Reformat" if is_inserted else "Layer")
    has_movement_kernel = bool(_MOVEMENT_KERNEL.match(layer.name))
    category = "movement" if has_movement_kernel else classify_op(op)
    node = EngineNode(layer.name, op, "compute", category=category, kernel=layer.tactic_name or None, time_us=time_us)
    if category == "constant" and not time_us:
        node.kind, node.time_us = "constant", None
        return node
    if is_inserted or layer.parameters.get("Origin") == "REFORMAT":
        node.kind = "reorder"
    if time_us is not None:
        node.runs = time_us > 0
    elif layer.layer_type and category not in ("control", "shape"):
        node.runs = op not in ("NoOp", "reshape")
    if node.runs is False:
        node.time_us = None
    if category == "movement":
        node.copies = bool(node.runs)
        rule, reason = _explain_movement(layer, node, has_movement_kernel)
        node.in_place = make_in_place_record(None if node.runs is None else not node.runs, rule, reason)
    return node


def _explain_movement(layer: Layer, node: EngineNode, has_movement_kernel: bool) -> tuple[str, str]:
    """Return the rule and the reason of a data movement's verdict."""
    if node.runs is None:
        return "not-recorded", "Without its type or its time, it is unknown whether this layer launches a kernel."
    if not node.runs:
        if layer.layer_type == "NoOp":
            return "not-executed", "TensorRT lists it as a NoOp, which launches no kernel."
        evidence = f"its type is {node.op}" if node.op == "reshape" else "its time in the profile is 0"
        return "inferred-view", f"Inferred: {evidence}."
    if has_movement_kernel:
        return "inferred-copy", "Inferred: the name of this generated kernel lists only ops that move data."
    if node.op == "Reformat":
        origin = str(layer.parameters.get("Origin"))
        if origin in _REFORMAT_PURPOSES:
            return f"reformat-{origin.lower()}", _REFORMAT_PURPOSES[origin]
        return "executed", "A Reformat layer copies it."
    if node.time_us:
        return "executed", f"This {node.op} layer has a time in the profile. TensorRT does not say why it copies."
    return "inferred-copy", f"Inferred: TensorRT kept this {node.op} layer, where it lists a view as a NoOp."
