"""Sweeping a dim, and a decoder's prefill and decode."""

import numpy as np
import pytest

import stridescope
from models.test_openvino_state import build_decoder
from reports.decoder_model import HIDDEN_SIZE, write_decoder, write_fused_decoder
from stridescope import Builder, StridescopeError
from stridescope.reports.sweep_text import format_sweep, parse_sweep_sizes
from stridescope_resources import EXAMPLES
from support import import_onnxruntime

DETECTOR, ATTENTION, _ = (example.path for example in EXAMPLES)


def list_values(series, key):
    return [point[key] for point in series["points"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8, 1,8", (1, 8)),
        ("16..100", (16, 32, 64, 100)),
        ("0..4", (0, 1, 2, 4)),
        ("100..350:100 1", (1, 100, 200, 300, 350)),
    ],
)
def test_sizes_are_parsed(text, expected):
    assert parse_sweep_sizes(text) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("", "whole numbers"), ("-1", "whole numbers"), ("8..4", "must ascend"), ("1..8:0", "step above 0"),
     ("1..999999999999:1", "limit of 256")],
)  # fmt: skip
def test_invalid_sizes_are_rejected(text, expected_message):
    with pytest.raises(StridescopeError, match=expected_message):
        parse_sweep_sizes(text)


def test_a_verdict_change_is_marked_at_its_size():
    model = stridescope.compile(ATTENTION, "reference", policy="openvino")
    result = model.sweep("sequence", [8, 1, 2], run=False)
    [series] = result["series"]
    assert list_values(series, "size") == [1, 2, 8]
    assert list_values(series, "latency_ms") == [None] * 3
    assert list_values(series, "activation_bytes") == sorted(set(list_values(series, "activation_bytes")))
    [[], [change], []] = list_values(series, "changes")
    assert (change["before"], change["after"], change["nodes"]) == ("in place", "copy", ["transpose_14"])
    assert "from 1 to 2: 1 Permute node: in place → copy (skip-permute)" in format_sweep(result, 120)


@pytest.mark.parametrize("engine", ["opencl", "onnxruntime"])
def test_prefill_and_decode(engine, tmp_path):
    if engine == "onnxruntime":
        import_onnxruntime()
    device = "reference" if engine == "opencl" else None
    prefill, decode = stridescope.compile(write_decoder(tmp_path), device, engine=engine).sweep(sizes=[8])["series"]
    assert list_values(prefill, "dims") == [{"batch": 1, "new": 8, "total": 8, "old": 0}]
    assert list_values(decode, "dims") == [{"batch": 1, "new": 1, "total": 8, "old": 7}]
    for series, token_count in ((prefill, 8), (decode, 1)):
        [point] = series["points"]
        assert point["tokens_per_second"] == pytest.approx(token_count * 1e3 / point["latency_ms"])
        assert point["cache_bytes"] == 8 * HIDDEN_SIZE * 4


def test_the_mask_of_a_fused_decoder_covers_the_context(tmp_path):
    model = stridescope.compile(write_fused_decoder(tmp_path), "reference")
    for series in model.sweep(sizes=[8], run=False)["series"]:
        [point] = series["points"]
        assert (point["dims"]["total"], point["cache_bytes"]) == (8, 2 * 2 * 8 * 16 * 4)
    [series] = model.sweep("new", run=False)["series"]
    assert list_values(series, "size") == [1, 16, 32, 64, 128, 256]
    assert all(dims["total"] == dims["old"] + dims["new"] for dims in list_values(series, "dims"))


def test_a_decoder_of_one_token_has_no_prefill(tmp_path):
    result = stridescope.compile(write_decoder(tmp_path, token_count=1), "reference").sweep(sizes=[4, 8], run=False)
    [series] = result["series"]
    assert (series["name"], list_values(series, "cache_bytes")) == ("decode", [128, 256])


@pytest.mark.parametrize("has_encoder", [False, True])
def test_a_stateful_ir_is_a_decoder(has_encoder, tmp_path):
    model = stridescope.compile(build_decoder(has_encoder).save(tmp_path / "net.xml"), "reference")
    prefill, decode = model.sweep(sizes=[4, 8], run=False)["series"]
    assert list_values(prefill, "error") == list_values(decode, "error") == [None, None]
    small, large = list_values(decode, "cache_bytes")
    assert list_values(prefill, "cache_bytes") == [small, large]
    assert large - small == 4 * 4 * 4


def test_other_dims_keep_their_sizes_and_a_mask_follows(tmp_path):
    model = stridescope.compile(write_decoder(tmp_path), "reference")
    model.record({"input_ids": np.zeros((2, 5), np.int64), "past_key": np.zeros((2, 5, 8), np.float32)}, run=False)
    [series] = model.sweep("new", [1, 3], run=False)["series"]
    assert list_values(series, "dims") == [{"batch": 2, "new": size, "total": 5 + size, "old": 5} for size in (1, 3)]


def test_a_rejected_size_has_its_reason():
    builder = Builder()
    model = stridescope.compile(builder.graph(y=builder.reshape(builder.input("x", ["n"]), [-1, 2])), "reference")
    [series] = model.sweep("n", [2, 3, 4], run=False)["series"]
    assert [error is None for error in list_values(series, "error")] == [True, False, True]
    with pytest.raises(StridescopeError):
        model.sweep("n", [3], run=False)


@pytest.mark.parametrize(
    ("path", "arguments", "expected_message"),
    [
        (DETECTOR, (), "no dynamic dims"),
        (ATTENTION, (), "no cache that grows, so name a dim to sweep: batch, sequence"),
        (ATTENTION, ("length",), "dynamic dim"),
        (ATTENTION, ("sequence", [-1]), "none negative"),
    ],
)
def test_an_invalid_sweep_is_rejected(path, arguments, expected_message):
    with pytest.raises(StridescopeError, match=expected_message):
        stridescope.compile(path, "reference").sweep(*arguments)
