"""The kernels for NVIDIA tensor cores: on such a GPU if there is one, and otherwise emulated."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from engine.tensor_core_emulation import EmulatedDevice
from engine.test_copy_elimination import roll
from engine.test_kernels import create_non_finite_input, create_weights
from stridescope import Builder, compile
from stridescope.codegen import attention, gemm
from stridescope.codegen.attention import AttentionTile
from stridescope.codegen.tensor_cores import WarpTile
from stridescope.codegen.vector_tiles import VectorTile
from stridescope.codegen.warpgroups import StagedTile
from stridescope.ir.types import DTYPES
from stridescope.ops.rows import Normalize
from stridescope.runtime import device_selection
from stridescope.runtime.opencl.device import OpenclDevice
from stridescope.runtime.opencl.program_cache import retarget_ptx
from stridescope.target import Target, Tuning
from support import CompiledModel, assert_outputs_equal, get_device, run_under_oclgrind


def get_tensor_core_device(has_warpgroups):
    """The new `Tuning` keeps kernels that were generated with another tile out of the cache."""
    device = get_device()
    if device.target.has_tensor_cores and device.target.has_warpgroups >= has_warpgroups:
        return replace(device, target=replace(device.target, has_warpgroups=has_warpgroups, tuning=Tuning()))
    target = Target("gpu", units=2, group_size=1024, has_tensor_cores=True, has_warpgroups=has_warpgroups)
    return EmulatedDevice("gpu:0", replace(target, tuning=Tuning()), device.handle)


def assert_kernel_matches(builder, results, kernel, tile=None, **inputs):
    """`tile` replaces the tile that the cost model would select. Return the compiled model."""
    with (
        patch.object(gemm, "rank_tiles", lambda *_: [tile]),
        patch.object(attention, "_select_tile", lambda _: (tile or AttentionTile(1, 8), False)),
    ):
        device = get_tensor_core_device(isinstance(tile, StagedTile) or getattr(tile, "staged_key_count", 0) > 0)
        model = CompiledModel(builder.graph(**results), target_device=device, isolate_buffers=True)
        assert kernel in {node.kernel for node in model.graph}
        model.assert_outputs_match(inputs)
    return model


def check_matmul(dtype, tile, rows, columns, depth, kernel="matmul_matrix_units"):
    builder = Builder()
    y = builder.matmul(builder.input("x", [rows, depth], dtype), create_weights(columns, depth, dtype=dtype).T)
    y = builder.elementwise("max", y, builder.input("floor", [rows, columns], dtype), activation="relu")
    assert_kernel_matches(builder, {"y": y}, kernel, tile, x=create_non_finite_input(rows, depth).astype(DTYPES[dtype]))


def check_transposed_result(dtype, tile):
    builder = Builder()
    y = builder.matmul(builder.input("x", [2, 36, 64], dtype), create_weights(64, 27, dtype=dtype))
    y = builder.elementwise("max", builder.permute(y, (0, 2, 1)), builder.input("floor", [2, 27, 36], dtype))
    x = create_non_finite_input(2, 36, 64).astype(DTYPES[dtype])
    model = assert_kernel_matches(builder, {"y": builder.elementwise("neg", y)}, "matmul_matrix_units", tile, x=x)
    assert [node.layout.inner_axis for node in model.graph if node.kernel == "matmul_matrix_units"] == [1]


def check_normalized_matmul(dtype, tile, rows, columns, depth):
    builder = Builder()
    normalized = builder.add(Normalize((1,), 1e-2, centres=False), builder.input("x", [rows, depth], dtype))
    y = builder.matmul(normalized, create_weights(depth, columns, dtype=dtype), activation="relu")
    x = np.random.default_rng(0).normal(np.arange(rows)[:, None] % 5 * 10 + 1, 2, (rows, depth)).astype(DTYPES[dtype])
    x[2:3], x[3:4, 5] = 0, np.inf
    model = assert_kernel_matches(builder, {"y": y}, "matmul_matrix_units", tile, x=x)
    assert [node.op.title for node in model.graph if node.kernel] == ["RMSNormMatMul"]


def check_conv(dtype, tile, input_shape, weight_shape, format="byxf", kernel="conv_matrix_units", **window):
    builder = Builder()
    x = builder.input("x", input_shape, dtype, format=format)
    y = builder.conv(x, create_weights(*weight_shape, dtype=dtype), format="byxf", **window)
    assert_kernel_matches(builder, {"y": y}, kernel, tile)


def check_indexed_rows(dtype, tile):
    builder = Builder()
    rolled = roll(builder, builder.normalize(builder.input("x", [2, 9, 128], dtype), [-1]), 1, 4)
    y = builder.matmul(rolled, create_weights(128, 8, dtype=dtype))
    assert_kernel_matches(builder, {"y": y}, "matmul_matrix_units", tile)


def check_attention(dtype, tile, query_count, key_count, depth, width):
    builder = Builder()
    shapes = {"q": (query_count, depth), "k": (key_count, depth), "v": (key_count, width)}
    q, k, v = (builder.input(name, [2, *shape], dtype) for name, shape in shapes.items())
    mask = np.tril(create_weights(query_count, key_count, dtype=dtype))
    y = builder.attention(q, builder.permute(k, (0, 2, 1)), v, mask, scale=0.01)
    values = create_non_finite_input(2, key_count, width).astype(DTYPES[dtype])
    assert_kernel_matches(builder, {"y": y}, "attention_matrix_units", tile, v=values)


def check_segmented_attention():
    """Each of the 8 warps takes two blocks of keys in the first segment, and one in the second."""
    builder = Builder()
    keys, values = (builder.input(name, [1, "count", 32]) for name in ("k", "v"))
    y = builder.attention(builder.input("q", [1, 11, 32]), builder.permute(keys, (0, 2, 1)), values, scale=0.02)
    with patch.object(attention, "SEGMENT_ITERATION_COUNT", 2):
        for key_count in (384, 0):
            assert_kernel_matches(
                builder, {"y": y}, "attention_matrix_units", k=(1, key_count, 32), v=(1, key_count, 32)
            )


def run_sample():
    assert EmulatedDevice("gpu:0", Target("gpu", has_tensor_cores=True), get_device().handle).tensor_core_error is None
    for dtype, chunk in (("f32", 16), ("f16", 32)):
        for tile in (WarpTile(16, 16, 2, 1, 2), WarpTile(32, 24, 1, 1, 4)):
            check_matmul(dtype, tile, 35, 27, 4 * chunk - 8)
        check_conv(dtype, WarpTile(16, 16, 4, 1, 1), [1, 16, 5, 4], (2, 12, 8, 3, 3), pad=1)
        check_attention(dtype, AttentionTile(1, 2), 19, 27, 32, 32)
        check_matmul(dtype, StagedTile(64, 8, 3 if dtype == "f16" else 2), 35, 7, 8 * chunk - 8)
    check_normalized_matmul("f16", VectorTile(2, 1), 1, 12, 264)
    check_attention("f32", None, 1, 19, 12, 8)
    check_segmented_attention()
    check_indexed_rows("f32", WarpTile(16, 16, 2, 1, 2))
    builder = Builder()
    assert_kernel_matches(
        builder,
        {
            "y": builder.normalize(builder.input("x", [3, 200]), [1]),
            "z": builder.softmax(builder.input("s", [9, 20]), [1]),
        },
        "softmax",
    )


GATHERING_CONV = {"format": "bfyx", "kernel": "conv_gathering_matrix_units"}
CASES = {
    "one stage": lambda dtype: check_matmul(dtype, StagedTile(64, 24, 1), 70, 27, 24),
    "partial stage": lambda dtype: check_matmul(dtype, StagedTile(128, 40, 3), 131, 44, 328),
    "deep ring": lambda dtype: check_matmul(dtype, StagedTile(64, 72, 4), 197, 148, 712),
    "wide tile": lambda dtype: check_matmul(
        dtype, StagedTile(128, *((256, 4) if dtype == "f16" else (128, 1))), 129, 260, 400
    ),
    "padded convolution": lambda dtype: check_conv(
        dtype, StagedTile(128, 16, 3), [2, 24, 9, 11], (20, 24, 3, 3), pad=1
    ),
    "grouped convolution": lambda dtype: check_conv(
        dtype, StagedTile(64, 16, 3), [1, 16, 13, 8], (2, 12, 8, 3, 2), pad=2, stride=2, dilation=2
    ),
    "image": lambda dtype: check_conv(
        dtype, WarpTile(32, 16, 2, 2, 1), [2, 3, 19, 23], (20, 3, 7, 7), pad=3, stride=2, **GATHERING_CONV
    ),
    "patches": lambda dtype: check_conv(
        dtype, WarpTile(16, 16, 4, 1, 1), [2, 3, 17, 24], (20, 3, 4, 8), stride=4, pad=4, **GATHERING_CONV
    ),
    "unaligned depth": lambda dtype: check_matmul(
        dtype, WarpTile(16, 16, 4, 1, 1), 67, 19, 101, "matmul_gathering_matrix_units"
    ),
    "planar channels": lambda dtype: check_conv(
        dtype, WarpTile(16, 16, 4, 1, 1), [1, 22, 6, 7], (2, 9, 11, 3, 3), pad=1, **GATHERING_CONV
    ),
    "indexed rows": lambda dtype: check_indexed_rows(dtype, StagedTile(64, 8, 2)),
    "direct loads": lambda dtype: check_matmul(dtype, WarpTile(32, 40, 1, 2, 2), 45, 92, 120),
    "transposed result": lambda dtype: check_transposed_result(dtype, WarpTile(16, 16, 2, 1, 2)),
    "transposed result in warpgroups": lambda dtype: check_transposed_result(dtype, StagedTile(64, 24, 1)),
    "one row": lambda dtype: check_matmul(dtype, VectorTile(3, 2), 1, 53, 1096),
    "one position": lambda dtype: check_conv(
        dtype, VectorTile(1, 3), [1, 48, 2, 2], (2, 12, 24, 3, 3), pad=1, stride=2
    ),
    "normalized row": lambda dtype: check_normalized_matmul(dtype, VectorTile(2, 1), 1, 20, 328),
    "normalized rows": lambda dtype: check_normalized_matmul(dtype, WarpTile(16, 16, 1, 2, 2), 21, 37, 120),
    "normalized rows in warpgroups": lambda dtype: check_normalized_matmul(dtype, StagedTile(128, 16, 3), 131, 20, 328),
    "attention with one query": lambda dtype: check_attention(dtype, None, 1, 171, 36, 44),
    "attention in windows": lambda dtype: check_attention(dtype, AttentionTile(4, 1), 49, 49, 32, 32),
    "attention with split keys": lambda dtype: check_attention(dtype, AttentionTile(2, 2), 37, 59, 64, 64),
    "attention with odd head sizes": lambda dtype: check_attention(dtype, AttentionTile(1, 3), 5, 81, 36, 44),
    "attention with large heads": lambda dtype: check_attention(dtype, AttentionTile(2, 1), 20, 33, 128, 128),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("check", CASES.values(), ids=CASES)
def test_tiles_match_the_reference_on_awkward_sizes(check, dtype):
    if check is CASES["attention with large heads"] and not get_device().target.has_tensor_cores:
        pytest.skip("its emulation takes half a minute to compile")
    check(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "head_size"), [(AttentionTile(2, 2, 64), 64), (AttentionTile(7, 1, 48), 32)])
def test_attention_on_keys_in_local_memory(tile, head_size):
    check_attention("f16", tile, 37, 91, head_size, head_size)


@pytest.mark.slow
def test_an_edited_warpgroup_kernel_replaces_the_generated_one():
    builder, weights, x = Builder(), create_weights(64, 8, dtype="f16"), create_weights(5, 64, dtype="f16")
    y = builder.matmul(builder.input("x", x.shape, "f16"), weights)
    graph, device = builder.graph(y=y), get_tensor_core_device(has_warpgroups=True)
    with patch.object(gemm, "rank_tiles", lambda *_: [StagedTile(64, 8, 1)]):
        source = compile(graph, device).compiler.get_plan({}).generate_kernel_source(y.id)
        edited = source.replace("= (float2)(sums[", "= -(float2)(sums[")
        actual = compile(graph, device, kernels={y.id: edited}).run({"x": x})
    assert_outputs_equal(actual, {"y": -(x.astype(np.float32) @ weights).astype(np.float16)})


def test_retargeting_activates_the_marked_instructions_and_limits():
    entry = ".entry {}()\n.reqntid 256, 1, 1\n{}{{\n{}\n}}\n"
    ptx = entry.format("a", "", "//sm_90a wgmma.fence;") + entry.format("b", "", "//groups_per_unit 2")
    expected = entry.format("a", "", "wgmma.fence;") + entry.format("b", ".minnctapersm 2\n", "//groups_per_unit 2")
    assert retarget_ptx(f".target sm_90, debug\n{ptx}") == f".target sm_90a, debug\n{expected}"


def test_a_failing_warpgroup_probe_keeps_the_other_tensor_core_kernels():
    target = Target("gpu", has_tensor_cores=True, has_warpgroups=True)
    with patch.object(OpenclDevice, "tensor_core_error", None), patch.object(OpenclDevice, "warpgroup_error", "no"):
        selected, [notice] = OpenclDevice("gpu:0", target, get_device().handle).disable_failing_features()
    assert (selected.target, "warpgroup" in notice) == (replace(target, has_warpgroups=False), True)


def test_a_driver_that_rejects_the_instructions_gets_the_portable_kernels(monkeypatch):
    class RejectingDevice(OpenclDevice):
        def build_program(self, source):
            return super().build_program(source.replace("asm volatile", "no_such_thing"))

    claimed = RejectingDevice("gpu:0", Target("gpu", has_tensor_cores=True), get_device().handle)
    monkeypatch.setattr(device_selection, "list_devices", lambda: (claimed,))
    selected, [notice] = device_selection.choose_device(None)
    assert (selected.target.has_tensor_cores, "tensor cores" in notice) == (False, True)


@pytest.mark.slow
def test_right_and_clean_under_oclgrind(tmp_path):
    assert run_under_oclgrind("engine.test_tensor_cores", tmp_path) == ""
