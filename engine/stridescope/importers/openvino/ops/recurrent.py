"""OpenVINO's recurrent layers."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import emit_onnx_outputs
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir.dims import Dim
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, index_axis, pad_axes, permute_axes, slice_axis

_LSTM_GATE_ORDERS = "fico", "icof", "ifco", "ifoc", "iofc"
"""The initials of the forget, input, cell and output gates. From opset 4 the order is the first; ONNX's is the last."""


def _reorder_lstm_gates(emit: Emitter, weight: Value, hidden_size: int, order: str) -> Value:
    gates = [slice_axis(emit, weight, 1, order.index(gate) * hidden_size, hidden_size) for gate in "iofc"]
    return concat_values(emit, gates, 1)


def _expand_bias(emit: Emitter, bias: Value, gate_width: Dim, extra_width: int) -> Value:
    """Return ONNX's input and recurrence biases. OpenVINO sums them, except for the last `extra_width` elements."""
    extra_bias = slice_axis(emit, bias, 1, gate_width, extra_width)
    recurrence_bias = pad_axes(emit, extra_bias, {1: (gate_width - extra_width, 0)})
    return concat_values(emit, [slice_axis(emit, bias, 1, 0, gate_width), recurrence_bias], 1)


@register_converter("LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell", category="matrix")
def _convert_recurrent(emit: Emitter, op: IrOp, x: Value, *inputs: Value) -> Sequence[Value]:
    cell_type = op.name.removesuffix("Sequence").removesuffix("Cell")
    is_cell, hidden_size = "Cell" in op.name, op.get_int("hidden_size")
    if op.opset < 4 and op.name == "LSTMSequence":
        raise ModelError(f"it is supported from opset 4, and its opset is {op.opset}")
    if op.get_bool("input_forget"):
        raise ModelError("input_forget is not supported")
    state_count = 2 if cell_type == "LSTM" else 1
    states = list(inputs[:state_count])
    if is_cell:
        lengths = None
        x, *states = (unsqueeze_axes(emit, value, [1]) for value in (x, *states))
        weights = [unsqueeze_axes(emit, weight, [0]) for weight in inputs[state_count:]]
    else:
        lengths, weights = inputs[state_count], list(inputs[state_count + 1 :])
    peepholes = weights[3:] if op.name == "LSTMCell" and op.opset < 4 else []
    if all(value.weight and not value.read_array("peepholes").any() for value in peepholes):
        peepholes = []
    if cell_type == "LSTM":
        order = op.get_choice("weights_format", _LSTM_GATE_ORDERS, "fico")
        weights = [_reorder_lstm_gates(emit, weight, hidden_size, order) for weight in weights[:3]]
    linear_before_reset = op.get_bool("linear_before_reset")
    if len(weights) > 2:
        weights[2] = _expand_bias(emit, weights[2], weights[0].shape[1], hidden_size if linear_before_reset else 0)
    direction = op.get_choice("direction", ("forward", "reverse", "bidirectional"), "forward")
    activations = [name.strip() for name in op.get_text("activations", "").split(",") if name.strip()]
    if "hardsigmoid" not in activations:
        op.ignore_attributes("activations_alpha", "activations_beta", reason="these activations have no parameters")
    elif op.get_text("activations_alpha", "") + op.get_text("activations_beta", ""):
        raise ModelError("hardsigmoid is supported only without activations_alpha and activations_beta")
    sequence, *final_states = emit_onnx_outputs(
        emit, cell_type, x, *(*weights, None)[:3], lengths, *states, *peepholes,
        output_count=1 + state_count, layout=1, direction=direction, linear_before_reset=linear_before_reset,
        clip=op.get_float("clip", 0) or None,
        activations=activations * 2 if direction == "bidirectional" else activations,
    )  # fmt: skip
    if is_cell:
        return [index_axis(emit, state, 1, 0) for state in final_states]
    return [permute_axes(emit, sequence, (0, 2, 1, 3)), *final_states]
