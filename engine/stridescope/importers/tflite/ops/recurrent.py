"""TFLite's fused LSTM. It is a loop, because Keras models clip the cell state, which the recurrent kernel cannot."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.registry import emit_onnx_op
from stridescope.importers.tflite.ops.registry import FILE_ORDER, TfliteOp, emit_activation, register_converter
from stridescope.lowering.control import emit_loop
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import concat_values, move_axis, slice_axis

_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _STATES = slice(1, 5), slice(5, 9), slice(12, 16), slice(18, 20)
"""The positions among the inputs. Gates are in the order input, forget, cell, output."""


@register_converter(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    category="control",
    traits=FILE_ORDER,
    note="float activations; without peepholes, projection, layer normalization or a coupled input gate",
)
def _convert_lstm(emit: Emitter, op: TfliteOp, *inputs: Value | None) -> Value:
    operands = pad_inputs(inputs, _STATES.stop)
    if not operands[_INPUT_WEIGHTS.start]:
        raise ModelError("a coupled input and forget gate is not supported")
    if op.output_tensors[0].quantization:
        raise ModelError("quantized activations are not supported")
    op.ignore_attributes("proj_clip", reason="it applies only to a projection, whose weights reject the node")
    activation, cell_clip = op.get_option("fused_activation_function"), op.get_option("cell_clip")
    time_axis = 0 if op.get_option("time_major") else 1
    input_weights, recurrent_weights = (
        move_axis(emit, concat_values(emit, operands[gates], 0), 0, 1) for gates in (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS)
    )
    x, hidden_size = move_axis(emit, operands[0], time_axis, 0), recurrent_weights.shape[0]
    projections = emit_onnx_op(emit, "MatMul", x, input_weights) + concat_values(emit, operands[_BIASES], 0)

    def activate(value: Value) -> Value:
        return emit.apply("tanh", value) if activation == "TANH" else emit_activation(emit, activation, value)

    def emit_step(iteration: Value, condition: Value, *values: Value) -> Sequence[Value]:
        hidden, cell, projection, weights = values
        sums = projection + emit_onnx_op(emit, "MatMul", hidden, weights)
        input_gate, forget_gate, candidate, output_gate = (
            slice_axis(emit, sums, 1, gate * hidden_size, hidden_size) for gate in range(4)
        )
        cell = emit.apply("sigmoid", forget_gate) * cell + emit.apply("sigmoid", input_gate) * activate(candidate)
        cell = emit.apply("clip", cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
        hidden = emit.apply("sigmoid", output_gate) * activate(cell)
        return [condition, hidden, cell, hidden]

    states = [emit.reshape(state, (x.shape[1], hidden_size)) for state in operands[_STATES]]
    step_count, condition = emit.scalar(x.shape[0], "i64"), emit.constant(True, "bool")
    results = emit_loop(emit, step_count, condition, states, [projections], [recurrent_weights], emit_step, x.shape[0])
    return move_axis(emit, results[-1], 0, time_axis)
