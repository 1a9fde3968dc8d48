"""ONNX's recurrent ops. Each direction is one matmul over all inputs, and one kernel for all time steps."""

from collections.abc import Sequence

from stridescope.errors import ModelError
from stridescope.importers.converter import pad_inputs
from stridescope.importers.onnx.ops.registry import (
    OnnxOp,
    register_converter,
)
from stridescope.ir import dims
from stridescope.ir.types import DTYPES, require
from stridescope.lowering.composite import unsqueeze_axes
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import (
    align_to_axis,
    broadcast_to,
    concat_values,
    index_axis,
    move_axis,
    pad_axes,
    permute_axes,
    slice_axis,
)
from stridescope.ops.lines import GATE_COUNTS, Recurrent
from stridescope.ops.products import MatMul

_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    **{name: (name, ()) for name in ("relu", "sigmoid", "softplus", "softsign", "tanh")},
    "affine": ("affine", (1.0, 0.0)),
    "elu": ("elu", (1.0,)),
    "hardsigmoid": ("clipped_affine", (0.2, 0.5)),
    "leakyrelu": ("prelu", (0.01,)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
}
"""By lowercase name, the element-wise function and the defaults of its alpha and beta."""
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_MIN_LOCAL_MEMORY_BYTES = 32 << 10
"""The local memory size that OpenCL guarantees."""


def get_activations(op: OnnxOp, direction: int) -> list[tuple[str, tuple[float, ...]]]:
    """Return the function and the parameters of each activation. Only one that has an alpha or beta consumes one."""
    default_names = _DEFAULT_ACTIVATIONS[op.name.removeprefix("DynamicQuantize")]
    count, activations = len(default_names), []
    remaining = iter(op.get("activation_alpha", ())), iter(op.get("activation_beta", ()))
    for name in op.get("activations") or default_names * 2:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        activations.append((function, tuple(map(next, remaining, defaults))))
    if len(activations) < (required_count := (direction + 1) * count):
        raise ModelError(f"its attribute 'activations' has {len(activations)} names; expected {required_count}")
    return activations[direction * count : required_count]


def require_hidden_size(op: OnnxOp, hidden_size: dims.Dim) -> None:
    declared_size = op.get("hidden_size", hidden_size)
    message = "its attribute 'hidden_size' = {} does not match the weights' hidden size {}"
    require(dims.equal(declared_size, hidden_size), message, declared_size, hidden_size)


def get_directions(op: OnnxOp) -> list[bool]:
    """Return, for each direction, whether it runs in reverse."""
    # The schema of GRU-1 misspells its default.
    return _DIRECTIONS.get(op.get_choice("direction", (*_DIRECTIONS, "foward")), [False])


def zero_empty_sequences(emit: Emitter, state: Value, lengths: Value) -> Value:
    """A sequence of length 0 ends in a zero state, not its initial one, in both ONNX Runtime and OpenVINO."""
    return emit.apply("where", emit.apply("equal", lengths, 0), 0, state)


def _emit_recurrence(emit: Emitter, op: Recurrent, *inputs: Value) -> Value:
    gates, weights = inputs[:2]
    if not weights.type.is_static:
        emit.specialization_keys |= weights.find_roots()
        raise ModelError("the shape of its weights must be static")
    state_size = (GATE_COUNTS[op.cell] + 2) * dims.estimate_size(weights.shape[0])
    if state_size * DTYPES[gates.dtype].itemsize <= _MIN_LOCAL_MEMORY_BYTES:
        return emit(op, *inputs)
    reason = "numpy computes it, because its state does not fit in a work-group's local memory."
    type = op.infer_type(*(value.type for value in inputs))
    return call_host(emit, op.cell, reason, lambda *arrays: [op.evaluate(arrays)], inputs, type)[0]


@register_converter(*_DEFAULT_ACTIVATIONS, category="matrix")
def _convert_recurrent(
    emit: Emitter, op: OnnxOp, x: Value, weights: Value, recurrent_weights: Value, *optional_inputs: Value | None
) -> Sequence[Value]:
    bias, lengths, *initial_states, peepholes = pad_inputs(
        pad_inputs(optional_inputs, 5 if op.name == "LSTM" else 3), 5
    )
    dtype, batch_first, hidden_size = x.dtype, op.get("layout", 0), recurrent_weights.shape[2]
    require_hidden_size(op, hidden_size)
    op.ignore_attributes("output_sequence", reason="it only says whether the output Y is optional")
    x = move_axis(emit, emit.promote_to_f32(x), 0, batch_first)
    (step_count, batch_size, _), gate_width = x.shape, GATE_COUNTS[op.name] * hidden_size
    directions, may_be_empty = get_directions(op), lengths is not None or dims.get_bounds(step_count)[0] < 1
    lengths = lengths or broadcast_to(emit, emit.scalar(step_count, "i32"), [batch_size])
    state_count = 2 if op.name == "LSTM" else 1
    results = []
    for direction, is_reverse in enumerate(directions):

        def select_direction(value: Value | None, *shape: dims.Dim, axis: int = 0, direction: int = direction) -> Value:
            """Return this direction's slice of `value`, or zeros of `shape` if the input is omitted."""
            if value:
                return emit.cast(index_axis(emit, value, axis, direction), x.dtype)
            return broadcast_to(emit, emit.constant(0, x.dtype), shape)

        biases = select_direction(bias, 2 * gate_width)
        # The peepholes of an LSTM, or the recurrent bias of a GRU's hidden gate.
        vector = select_direction(peepholes, 3 * hidden_size if op.name == "LSTM" else hidden_size)
        recurrent_bias = slice_axis(emit, biases, 0, gate_width, gate_width)
        if op.name == "GRU":
            gate_bias = pad_axes(emit, slice_axis(emit, recurrent_bias, 0, 0, 2 * hidden_size), {0: (0, hidden_size)})
            recurrent_bias, vector = gate_bias, slice_axis(emit, recurrent_bias, 0, 2 * hidden_size, hidden_size)
        gates = emit(MatMul(), x, move_axis(emit, select_direction(weights), 0, 1))
        gates += slice_axis(emit, biases, 0, 0, gate_width) + recurrent_bias
        states = [
            select_direction(value, batch_size, hidden_size, axis=batch_first) for value in initial_states[:state_count]
        ]
        state = concat_values(emit, states, 1)
        if may_be_empty and any(initial_states):
            state = zero_empty_sequences(emit, state, align_to_axis(emit, lengths, 0, 2))
        functions, parameters = zip(*get_activations(op, direction), strict=True)
        recurrence = Recurrent(
            op.name,
            functions,
            is_reverse,
            op.get("clip"),
            resets_after=bool(op.get("linear_before_reset")),
            activation_parameters=parameters if any(parameters) else None,
            couples_gates=bool(op.get("input_forget")),
        )
        hidden_weights = move_axis(emit, select_direction(recurrent_weights), 0, 1)
        results.append(_emit_recurrence(emit, recurrence, gates, hidden_weights, state, lengths, vector))

    def gather_directions(start: dims.Dim, count: dims.Dim, state_index: int) -> Value:
        slices = (
            slice_axis(emit, slice_axis(emit, result, 0, start, count), 2, state_index * hidden_size, hidden_size)
            for result in results
        )
        return emit.cast(concat_values(emit, [unsqueeze_axes(emit, result, [1]) for result in slices], 1), dtype)

    all_hidden = permute_axes(emit, gather_directions(0, step_count, 0), (2, 0, 1, 3) if batch_first else range(4))
    final_states = (
        index_axis(emit, gather_directions(step_count, 1, state_index), 0, 0) for state_index in range(state_count)
    )
    return [all_hidden, *(move_axis(emit, state, 0, batch_first) for state in final_states)]
