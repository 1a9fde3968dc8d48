"""Decoding with the cache on the device, against runs that pass the cache through the host."""

from unittest.mock import patch

import numpy as np
import pytest

import stridescope
from engine.test_kernels import create_weights
from stridescope import Builder
from stridescope.errors import InputError, ModelError
from stridescope.ir import dims
from stridescope.ir.affine import is_affine_between
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.runtime import memory_planner
from stridescope.runtime.opencl import memory
from stridescope.runtime.opencl.arguments import StepTable
from stridescope.runtime.opencl.launch_builder import LaunchBuilder
from support import assert_outputs_equal, get_device

CACHE_NAMES = ("keys", "values")


def build_decoder_graph():
    """The keys grow along their last axis. `shift` has a length of its own, as an attention mask does."""
    b = Builder()
    x = b.gather(b.constant(create_weights(10, 16)), b.input("tokens", ["batch", "new"], "i64"))
    heads = b.permute(b.reshape(x, [0, 0, 2, 8]), (0, 2, 1, 3))
    keys = b.concat([b.input("keys", ["batch", 2, 8, "past"]), b.permute(heads, (0, 1, 3, 2))], 3)
    values = b.concat([b.input("values", ["batch", 2, "past", 8]), b.elementwise("tanh", heads)], 2)
    mask = b.elementwise("neg", b.input("shift", ["total"]))
    y = b.attention(heads, keys, b.elementwise("relu", values), mask)
    return b.graph(y=y, next_keys=keys, next_values=values)


def create_step(batch_size, past_count, new_count):
    rng = np.random.default_rng(past_count)
    shift = rng.standard_normal(past_count + new_count, np.float32)
    return {"tokens": rng.integers(10, size=(batch_size, new_count)), "shift": shift}


@pytest.fixture(scope="module")
def model():
    return stridescope.compile(build_decoder_graph(), get_device())


def check_steps(model, decoder, batch_size, new_counts):
    cache = {"keys": np.zeros((batch_size, 2, 8, 0)), "values": np.zeros((batch_size, 2, 0, 8))}
    for new_count in new_counts:
        step = create_step(batch_size, cache["keys"].shape[3], new_count)
        expected = model.run(step | cache)
        cache = {name: expected.pop(f"next_{name}") for name in CACHE_NAMES}
        assert_outputs_equal(decoder.run(step), expected)
    assert_outputs_equal(decoder.read_cache(), cache)
    return cache


def test_decoding_matches_runs_through_the_host_as_the_cache_grows(model, monkeypatch):
    monkeypatch.setattr(memory, "_MIN_CACHE_HEADROOM_BYTES", 0)
    monkeypatch.setattr(memory_planner, "_MIN_HEADROOM_BYTES", 0)
    decoder = model.create_decoder()
    assert (decoder.cache_names, decoder.read_cache()) == (list(CACHE_NAMES), {})
    check_steps(model, decoder, 2, [3, *[1] * 20, 0, 40, 1])
    decoder.reset()
    check_steps(model, decoder, 3, [1, 2])


def test_a_saved_cache_can_be_restored_and_survives_a_rejected_step(model):
    decoder = model.create_decoder()
    cache = check_steps(model, decoder, 2, [5, 1])
    step = create_step(2, 6, 1)
    for invalid_step in (step | {"tokens": step["tokens"] + 10}, create_step(3, 6, 1), create_step(2, 9, 1)):
        with pytest.raises(InputError):
            decoder.run(invalid_step)
    with pytest.raises(InputError, match="'values' is missing"):
        decoder.run(step | {"keys": cache["keys"]})
    expected = decoder.run(step)
    decoder.run(create_step(2, 7, 30))
    assert_outputs_equal(decoder.run(step | cache), expected)


def test_a_step_of_one_more_token_reuses_the_launches(model):
    decoder = model.create_decoder()
    check_steps(model, decoder, 1, [30, 1])
    with patch.object(LaunchBuilder, "build_launches", side_effect=AssertionError):
        assert np.isfinite(decoder.run(create_step(1, 31, 1))["y"]).all()


def test_repeated_steps_extrapolate_the_arguments_across_interruptions(model):
    decoder = model.create_decoder()
    with patch.object(StepTable, "bind_arguments", autospec=True, side_effect=StepTable.bind_arguments) as bind:
        check_steps(model, decoder, 1, [3, *[1] * 70, 2, 2, *[1] * 9])
    assert sum(call.args[1].graph is decoder._executable.graph for call in bind.call_args_list) < 50


N = dims.create_symbol("n")
AFFINE_CASES = {
    "linear": (3 * N + 1, True),
    "square": (N * N, False),
    "constant quotient": (N // 32 * N, True),
    "stepping quotient": (N // 16, False),
    "minimum on one branch": (dims.minimum(N, 40), True),
    "minimum on both branches": (dims.minimum(N, 15), False),
    "equality between the ends": (dims.equal(N, 15), False),
}


@pytest.mark.parametrize(("size", "expected"), AFFINE_CASES.values(), ids=AFFINE_CASES)
def test_affine_sizes_are_recognized_from_both_ends(size, expected):
    last = SymbolBindings({"n": 20})
    last(size)
    assert is_affine_between(SymbolBindings({"n": 10}), last) == expected


def test_a_model_without_a_cache_is_rejected():
    b = Builder()
    with pytest.raises(ModelError, match="no cache"):
        stridescope.compile(b.graph(y=b.softmax(b.input("x", ["n"]), [0])), get_device()).create_decoder()
