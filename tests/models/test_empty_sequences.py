"""A recurrent op gives zeros for a sequence of length 0, whatever its initial state is."""

import numpy as np
import pytest

from models.model_factories import ModelRunner, build_single_op_model, generate_floats

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH_SIZE, HIDDEN_SIZE = 3, 2


def run_recurrent_op(device, op_type, direction, step_count, lengths, layout=0, dynamic=()):
    """The outputs, each with the batch as its first axis."""
    direction_count, row_count = 1 + (direction == "bidirectional"), GATE_COUNTS[op_type] * HIDDEN_SIZE
    weights = [generate_floats(direction_count, row_count, size) for size in (5, HIDDEN_SIZE)]
    states = [
        generate_floats(direction_count, BATCH_SIZE, HIDDEN_SIZE, seed=seed) for seed in range(1 + (op_type == "LSTM"))
    ]
    x, *states = (value.swapaxes(0, layout) for value in (generate_floats(step_count, BATCH_SIZE, 5), *states))
    inputs = [x, *weights, None, lengths and np.int32(lengths), *states]
    model, feed = build_single_op_model(
        op_type, inputs, 1 + len(states), dynamic=dynamic, direction=direction, layout=layout
    )
    return [np.moveaxis(y, 0 if layout else -2, 0) for y in ModelRunner(model, device).run(**feed).values()]


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("direction", "layout"), [("forward", 0), ("reverse", 1), ("bidirectional", 0)])
@pytest.mark.parametrize("op_type", GATE_COUNTS)
def test_only_the_empty_sequence_gives_zeros(op_type, direction, layout, device):
    outputs = run_recurrent_op(device, op_type, direction, 4, [4, 0, 2], layout)
    nonempty_outputs = run_recurrent_op("reference", op_type, direction, 4, [4, 1, 2], layout)
    for output, expected in zip(outputs, nonempty_outputs, strict=True):
        assert expected[1].any() and not output[1].any()
        np.testing.assert_allclose(output[::2], expected[::2], atol=1e-5)


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [(), (0,)], ids=["static", "dynamic"])
@pytest.mark.parametrize("op_type", GATE_COUNTS)
def test_input_without_steps_gives_zero_states(op_type, dynamic, device):
    sequence, *states = run_recurrent_op(device, op_type, "bidirectional", 0, None, dynamic=dynamic)
    assert sequence.shape == (BATCH_SIZE, 0, 2, HIDDEN_SIZE)
    for state in states:
        np.testing.assert_array_equal(state, np.zeros((BATCH_SIZE, 2, HIDDEN_SIZE), np.float32), strict=True)
