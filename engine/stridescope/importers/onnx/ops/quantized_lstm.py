"""ONNX Runtime's DynamicQuantizeLSTM. It is a loop, because each step quantizes the previous step's output."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from stridescope.importers.onnx.ops.recurrent import (
    get_activations,
    get_directions,
    require_hidden_size,
    zero_empty_sequences,
)
from stridescope.importers.onnx.ops.registry import (
    MICROSOFT_PREFIX,
    OnnxOp,
    emit_onnx_op,
    register_converter,
)
from stridescope.lowering.composite import split_axis, unsqueeze_axes
from stridescope.lowering.control import emit_loop
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import (
    broadcast_to,
    concat_values,
    flip_axes,
    index_axis,
    make_iota,
    reduce_axes,
)


def _emit_quantized_matmul(emit: Emitter, x: Value, *weights_and_parameters: Value) -> Value:
    return emit_onnx_op(emit, f"{MICROSOFT_PREFIX}DynamicQuantizeMatMul", x, *weights_and_parameters)


def _emit_cell(
    emit: Emitter, op: OnnxOp, direction: int, gate_sums: Value, cell: Value, peepholes: Sequence[Value]
) -> tuple[Value, Value]:
    """Return the next hidden state and cell state. `peepholes` is empty, or has the input, output and forget gate's."""
    gate_activation, cell_activation, (output_function, output_parameters) = get_activations(op, direction)
    sums, clip = split_axis(emit, gate_sums, 1, [cell.shape[1]] * 4, is_constant=True), op.get("clip")

    def activate_gate(index: int, state: Value) -> Value:
        function, parameters = cell_activation if index == 3 else gate_activation
        total = sums[index] + peepholes[index] * state if index < len(peepholes) else sums[index]
        return emit.apply(function, emit.apply("clip", total, -clip, clip) if clip else total, *parameters)

    input_gate = activate_gate(0, cell)
    forget_gate = 1 - input_gate if op.get("input_forget") else activate_gate(2, cell)
    cell = forget_gate * cell + input_gate * activate_gate(3, cell)
    return activate_gate(1, cell) * emit.apply(output_function, cell, *output_parameters), cell


def _emit_step(
    emit: Emitter, op: OnnxOp, direction: int, has_lengths: bool, iteration: Value, condition: Value, *values: Value
) -> list[Value]:
    hidden, cell, gate_sums, lengths, weights, scale, zero_point, *peepholes = values

    def select_active(value: Value, inactive_value: Value | int) -> Value:
        if not has_lengths:
            return value
        return emit.apply("where", emit.apply("less", iteration, lengths), value, inactive_value)

    # All rows of the previous step's output share one range, and those past a sequence's end are zero.
    previous = emit.apply("where", emit.apply("less_equal", iteration, lengths), hidden, 0) if has_lengths else hidden
    gate_sums += _emit_quantized_matmul(emit, previous, weights, scale, zero_point)
    next_hidden, next_cell = _emit_cell(emit, op, direction, gate_sums, cell, peepholes)
    states = select_active(next_hidden, hidden), select_active(next_cell, cell)
    return [emit.constant(1, "bool"), *states, select_active(next_hidden, 0)]


@register_converter(f"{MICROSOFT_PREFIX}DynamicQuantizeLSTM", category="matrix", note="as a loop")
def _convert_quantized_lstm(
    emit: Emitter, op: OnnxOp, x: Value, weights: Value, recurrent_weights: Value, *rest: Any
) -> list[Value]:
    bias, lengths, initial_hidden, initial_cell, peepholes, *quantization = rest
    (step_count, batch_size, _), hidden_size, results = x.shape, recurrent_weights.shape[1], []
    require_hidden_size(op, hidden_size)
    trip_count, condition = emit.scalar(step_count, "i64"), emit.constant(1, "bool")
    row_lengths = emit.reshape(emit.cast(lengths, "i64"), (batch_size, 1)) if lengths else trip_count
    if lengths:
        # The input's range is that of the steps before the longest sequence's end.
        is_used = emit.apply("less", make_iota(emit, x.shape, 0, "i64"), reduce_axes(emit, row_lengths, "max", 0))
        x = emit.apply("where", is_used, x, 0)
    zeros = broadcast_to(emit, emit.constant(0, x.dtype), (batch_size, hidden_size))

    def reverse_steps(value: Value) -> Value:
        if not lengths:
            return flip_axes(emit, value, 0)
        return emit_onnx_op(emit, "ReverseSequence", value, emit.cast(lengths, "i64"))

    for direction, is_reverse in enumerate(get_directions(op)):
        operands = [
            index_axis(emit, value, 0, direction)
            for value in (weights, *quantization[:2], recurrent_weights, *quantization[2:])
        ]
        gate_sums = _emit_quantized_matmul(emit, x, *operands[:3])
        if bias:
            input_bias, recurrent_bias = split_axis(
                emit, index_axis(emit, bias, 0, direction), 0, [4 * hidden_size] * 2, is_constant=True
            )
            gate_sums += input_bias + recurrent_bias
        if peepholes:
            operands += split_axis(emit, index_axis(emit, peepholes, 0, direction), 0, [hidden_size] * 3, True)
        states = [index_axis(emit, state, 0, direction) if state else zeros for state in (initial_hidden, initial_cell)]
        scanned, captured = [reverse_steps(gate_sums) if is_reverse else gate_sums], [row_lengths, *operands[3:]]
        body = partial(_emit_step, emit, op, direction, bool(lengths))
        *final_states, all_hidden = emit_loop(emit, trip_count, condition, states, scanned, captured, body, step_count)
        final_states = [zero_empty_sequences(emit, state, row_lengths) for state in final_states]
        results.append([reverse_steps(all_hidden) if is_reverse else all_hidden, *final_states])
    return [
        concat_values(emit, [unsqueeze_axes(emit, outputs[index], [-3]) for outputs in results], -3)
        for index in range(3)
    ]
