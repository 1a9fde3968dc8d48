"""Stateful IR: an omitted state input takes its initial value, and `NAME.next` feeds the next step."""

import numpy as np
import pytest

import stridescope
from models.model_factories import generate_floats
from models.networks import Network
from stridescope.errors import InputError, ModelError
from stridescope.options import InputSpec, Options
from stridescope.session.session import Session
from support import assert_outputs_equal, import_openvino

X, INITIAL, PROJECTION = generate_floats(2, 3), generate_floats(2, 3, seed=1) + 5, generate_floats(4, 4)
MASK_NAMES = {False: "attention_mask", True: "encoder_attention_mask"}


def read_state(net, name, shape, *initializer):
    return net.add_layer(
        "ReadValue", *initializer, opset=6, variable_id=name, variable_type="f32", variable_shape=shape
    )


def get_next_state(outputs):
    return {name.removesuffix(".next"): array for name, array in outputs.items() if name.endswith(".next")}


def build_accumulator(create_initializer, name="total", shape="2,3"):
    net = Network()
    x = net.add_input("x", "2,3")
    total = net.add_layer("Add", read_state(net, name, shape, *create_initializer(net, x)), x)
    net.add_layer("Assign", total, opset=6, variable_id=name)
    net.add_result(net.add_layer("Negative", total, name="y"))
    return net


def build_decoder(has_encoder):
    """One attention layer with its state laid out as optimum-intel exports it, for an LLM or for a T5 decoder."""
    net = Network()
    ids, beams = net.add_input("input_ids", "?,?", "i64"), net.add_input("beam_idx", "?", "i32")
    mask = net.add_layer("Convert", net.add_input(MASK_NAMES[has_encoder], "?,?", "i64"), destination_type="boolean")
    mask = net.add_layer("Unsqueeze", mask, [1, 2])
    queries = net.add_layer("Unsqueeze", net.add_layer("Gather", generate_floats(10, 4), ids, 0), [1])
    batch = net.add_layer("Gather", net.add_layer("ShapeOf", ids, output_type="i64"), [0], 0)
    # The CPU plugin fixes a constant length of 0 for every step, unless it fuses the cache into its attention.
    length = net.add_layer("Subtract", batch, batch)
    empty = net.add_layer("Broadcast", np.float32(0), net.add_layer("Concat", batch, [1], length, [4], axis=0))
    past = net.add_layer("Gather", read_state(net, "past", "?,1,?,4", empty), beams, 0)
    keys = net.add_layer("Concat", past, queries, axis=2)
    net.add_layer("Assign", keys, opset=6, variable_id="past")
    attend = {"opset": 13, "causal": False, "name": "logits"}
    if has_encoder:
        queries = net.add_layer("ScaledDotProductAttention", queries, keys, keys, **attend | {"name": "self"})
        encoded = read_state(net, "encoder_hidden_states", "?,?,4", net.add_input("encoder_hidden_states", "?,?,4"))
        net.add_layer("Assign", encoded, opset=6, variable_id="encoder_hidden_states")
        keys = read_state(
            net, "cross", "?,1,?,4", net.add_layer("Unsqueeze", net.add_layer("MatMul", encoded, PROJECTION), [1])
        )
        net.add_layer("Assign", keys, opset=6, variable_id="cross")
    net.add_result(net.add_layer("ScaledDotProductAttention", queries, keys, keys, mask, **attend))
    return net


def iterate_decoder_inputs(has_encoder):
    total_length = 0
    for length, beams in ((3, [0, 1]), (1, [1, 0]), (1, [1, 1])):
        total_length += length
        inputs = {"input_ids": np.arange(2 * length).reshape(2, -1) + total_length % 4, "beam_idx": np.int32(beams)}
        mask = np.arange(5 if has_encoder else total_length) != 1
        inputs[MASK_NAMES[has_encoder]] = np.tile(mask, (2, 1)).astype(np.int64)
        yield inputs | ({"encoder_hidden_states": generate_floats(2, 5, 4)} if has_encoder else {})


INITIALIZERS = {
    "constant": (lambda net, x: [INITIAL], INITIAL),
    "none": (lambda net, x: [], 0),
    "input": (lambda net, x: [x], X),
    "computed": (lambda net, x: [net.add_layer("Multiply", x, x)], X * X),
    "another state": (lambda net, x: [net.add_layer("Negative", read_state(net, "other", "2,3", INITIAL))], -INITIAL),
}


@pytest.mark.parametrize("device", ["reference", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("create_initializer", "initial"), INITIALIZERS.values(), ids=INITIALIZERS)
def test_omitted_state_takes_its_initial_value(create_initializer, initial, device, tmp_path):
    model = stridescope.compile(build_accumulator(create_initializer).save(tmp_path / "net.xml"), device)
    first = model.run({"x": X})
    assert_outputs_equal(first, {"total.next": initial + X, "y": -(initial + X)})
    assert_outputs_equal(
        model.run({"x": X} | get_next_state(first)), {"total.next": initial + 2 * X, "y": -(initial + 2 * X)}
    )
    assert_outputs_equal(model.run({"x": X}), first)


def test_initializer_reads_a_given_state(tmp_path):
    path = build_accumulator(INITIALIZERS["another state"][0]).save(tmp_path / "net.xml")
    np.testing.assert_array_equal(stridescope.compile(path, "reference").run({"x": X, "other": 3 * X})["y"], 3 * X - X)


def test_state_named_like_an_input_with_other_consumers_is_separate(tmp_path):
    path = build_accumulator(INITIALIZERS["constant"][0], name="x").save(tmp_path / "net.xml")
    model = stridescope.compile(path, "reference")
    assert_outputs_equal(model.run({"x": X}), {"x.state.next": INITIAL + X, "y": -(INITIAL + X)})
    assert_outputs_equal(model.run({"x": X, "x.state": X}), {"x.state.next": 2 * X, "y": -2 * X})


def test_missing_input_is_named_instead_of_the_state(tmp_path):
    path = build_accumulator(INITIALIZERS["computed"][0]).save(tmp_path / "net.xml")
    with pytest.raises(InputError, match="input 'x' is missing"):
        stridescope.compile(path, "reference").run({})


def test_cyclic_initializer_is_rejected(tmp_path):
    net = build_accumulator(lambda net, x: [("1", "1")])
    with pytest.raises(ModelError, match="cycle through 'total'"):
        stridescope.compile(net.save(tmp_path / "net.xml"), "reference").run({"x": X})


FEEDS = {
    "defaults": (InputSpec(), (1, 128), (1, 1, 0, 4)),
    "input shape": (InputSpec(shapes={"input_ids": (3, 2)}), (3, 2), (3, 1, 0, 4)),
    "beam count": (InputSpec(dims={"beam_idx:0": 2, "input_ids:1": 6, "past:2": 0}), (2, 6), (2, 1, 0, 4)),
    "later step": (InputSpec(shapes={"input_ids": (2, 1), "past": (2, 1, 9, 4)}), (2, 1), (2, 1, 9, 4)),
}


@pytest.mark.parametrize("has_encoder", [False, True])
@pytest.mark.parametrize(("feed", "ids_shape", "past_shape"), FEEDS.values(), ids=FEEDS)
def test_generated_inputs_fit_the_state(feed, ids_shape, past_shape, has_encoder, tmp_path):
    path = build_decoder(has_encoder).save(tmp_path / "net.xml")
    plan, inputs = Session.from_source(path, Options("reference"), feed).prepare_run()
    assert (inputs["input_ids"].shape, inputs["past"].shape) == (ids_shape, past_shape)
    assert plan.run(inputs)["logits"].shape == (ids_shape[0], 1, ids_shape[1], 4)
    key_count = inputs["encoder_hidden_states"].shape[1] if has_encoder else past_shape[2] + ids_shape[1]
    assert inputs[MASK_NAMES[has_encoder]].shape == (ids_shape[0], key_count)
    if has_encoder and not inputs["past"].size:
        assert_outputs_equal(
            {"cross": inputs["cross"]}, {"cross": (inputs["encoder_hidden_states"] @ PROJECTION)[:, None]}
        )


def test_encoder_length_follows_its_mask(tmp_path):
    feed = InputSpec(shapes={"encoder_attention_mask": (2, 9)})
    _, inputs = Session.from_source(
        build_decoder(True).save(tmp_path / "net.xml"), Options("reference"), feed
    ).prepare_run()
    assert (inputs["encoder_hidden_states"].shape, inputs["input_ids"].shape) == ((2, 9, 4), (2, 128))


def test_every_step_runs_one_plan(tmp_path):
    model, state = stridescope.compile(build_decoder(True).save(tmp_path / "net.xml"), "reference"), {}
    for inputs in iterate_decoder_inputs(True):
        state = get_next_state(model.run(state | inputs))
    assert state["past"].shape == (2, 1, 5, 4) and len(model.compiler.plans) == 1


@pytest.mark.slow
@pytest.mark.parametrize("device", ["reference", None])
@pytest.mark.parametrize("has_encoder", [False, True])
def test_decoder_steps_match_openvino(has_encoder, device, tmp_path):
    path = build_decoder(has_encoder).save(tmp_path / "net.xml")
    compiled = import_openvino().Core().compile_model(path, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    request, model, state = compiled.create_infer_request(), stridescope.compile(path, device), {}
    for inputs in iterate_decoder_inputs(has_encoder):
        outputs = model.run(state | inputs)
        [expected] = request.infer([inputs[port.node.friendly_name] for port in compiled.inputs]).values()
        assert_outputs_equal({"logits": outputs["logits"]}, {"logits": expected})
        state = get_next_state(outputs)


def test_generated_positions_match_a_single_token(tmp_path):
    """A single token broadcasts against any number of positions, so no requirement ties the two lengths."""
    net = Network()
    tokens = net.add_layer("Add", *(net.add_input(name, "?,?", "i64") for name in ("input_ids", "position_ids")))
    state = read_state(net, "past", "1")
    net.add_layer("Assign", state, opset=6, variable_id="past")
    net.add_result(tokens)
    feed = InputSpec(shapes={"input_ids": (1, 1)})
    _, inputs = Session.from_source(net.save(tmp_path / "net.xml"), Options("reference"), feed).prepare_run()
    assert inputs["position_ids"].shape == (1, 1)
