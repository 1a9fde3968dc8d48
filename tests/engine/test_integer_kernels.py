"""Every kernel for 8-bit products and packed weights gives exactly the reference's result."""

import re
from dataclasses import replace

import numpy as np
import pytest

from engine import integer_cases
from engine.tensor_core_emulation import EmulatedDevice
from stridescope.importers.onnx.file import OnnxFile
from stridescope.importers.onnx.graph import import_graph
from stridescope.runtime import device_selection
from stridescope.runtime.opencl.device import OpenclDevice
from stridescope.runtime.opencl.discovery import select_integer_instructions
from stridescope.target import Target, Tuning
from support import CompiledModel, get_device, run_under_oclgrind

SLOW = pytest.mark.slow


class EmulatedVnniDevice(OpenclDevice):
    """Replaces the one VNNI instruction with its definition, so that the code around it runs on any processor."""

    def build_program(self, source):
        def emulate_instruction(match):
            lanes = self.target.lanes
            return "sum += " + " + ".join(
                f"(unsigned_bytes >> {shift} & 255) * as_uint{lanes}(as_int{lanes}(signed_bytes << {24 - shift}) >> 24)"
                for shift in (0, 8, 16, 24)
            )

        source, count = re.subn(r"__asm__.*vpdpbusd.*", emulate_instruction, source)
        assert count
        return super().build_program(re.sub(r"#define FREE_REGISTERS.*", "#define FREE_REGISTERS()", source))


def get_test_device(name):
    device = get_device()
    if name == "detected":
        return device
    if name == "reference":
        return name
    if name == "vpmaddubsw":
        if device.target.integer_instructions != "vpdpbusd":
            pytest.skip("it is the detected path, or the processor lacks it")
        return replace(device, target=replace(device.target, integer_instructions=name))
    if name.startswith("emulated VNNI"):
        target = Target("cpu", int(name.split()[-1]), units=3, integer_instructions="vpdpbusd")
        return EmulatedVnniDevice("cpu:0", target, device.handle)
    return get_device(name)


def run_cases(cases, device, **options):
    model, inputs = integer_cases.build_model(cases)
    compiled = CompiledModel(import_graph(OnnxFile(model)), target_device=device, **options)
    return compiled, inputs, compiled.plan.run(inputs)


def check_integer_cases(cases, device, **options):
    compiled, _, outputs = run_cases(cases, device, **options)
    for name, case in cases.items():
        np.testing.assert_array_equal(outputs[name], integer_cases.compute_integer_product(case), name, strict=True)
    return {node.kernel for node in compiled.graph}


def check_packed_cases(device, **options):
    compiled, inputs, outputs = run_cases(cases := integer_cases.build_packed_cases(), device, **options)
    for name, expected in compiled.compute_expected_outputs(inputs).items():
        np.testing.assert_array_equal(outputs[name], expected, name, strict=True)
    assert [node.op.title for node in compiled.graph].count("PackedMatMul") == len(cases)


DEVICE_NAMES = ("detected", "gpu", "vpmaddubsw", "emulated VNNI 8")


@pytest.mark.parametrize("name", ["reference", *(pytest.param(x, marks=SLOW) for x in DEVICE_NAMES)])
def test_integer_products_are_exact(name):
    kernels = check_integer_cases(integer_cases.build_integer_cases(), get_test_device(name))
    assert "matmul_integer_naive" not in kernels


@pytest.mark.parametrize(
    "name", ["reference", *(pytest.param(x, marks=SLOW) for x in ("detected", "emulated VNNI 16"))]
)
def test_unusual_integer_products_are_exact(name):
    check_integer_cases(integer_cases.build_more_integer_cases(), get_test_device(name))


def get_avx2_device():
    device = get_device()
    if not device.target.has_x86_assembly:
        pytest.skip("the device lacks AVX2")
    return replace(device, target=replace(device.target, lanes=8, integer_instructions="vpmaddubsw"))


@SLOW
def test_sums_in_16_bits_are_exact():
    check_integer_cases(integer_cases.build_chunk_cases(), get_avx2_device())


@SLOW
def test_integer_winograd_is_exact():
    kernels = check_integer_cases(integer_cases.build_winograd_cases(), get_avx2_device())
    assert kernels - {None, "copy"} == {"conv_integer_winograd_cpu"}


@SLOW
def test_integer_products_are_exact_without_constant_folding():
    disabled_passes = ("fold-constants", "fuse-requantization")
    cases = {"convolution": integer_cases.build_integer_cases()["padded convolution"]}
    check_integer_cases(cases, get_device(), disabled_passes=disabled_passes)


@pytest.mark.parametrize("name", ["reference", *(pytest.param(x, marks=SLOW) for x in ("detected", "gpu"))])
def test_packed_weights_are_dequantized_exactly(name):
    check_packed_cases(get_test_device(name))


INTEGER_MMA_EMULATION = """
int4 multiply_bytes(local uint* shared, bool is_signed, uint2 upper, uint2 lower, uint2 right, int4 sum) {
    const int lane = get_local_id(0) % 32;
    local uint2* warp = (local uint2*)shared + get_local_id(0) / 32 * 96;
    warp[lane] = upper, warp[32 + lane] = lower, warp[64 + lane] = right;
    barrier(CLK_LOCAL_MEM_FENCE);
    int c[4] = {sum.x, sum.y, sum.z, sum.w};
    for (int i = 0; i < 4; i++) for (int j = 0; j < 4; j++) {
        const uint2 a = warp[i / 2 * 32 + lane / 4 * 4 + j], b = warp[64 + 4 * (lane % 4 * 2 + i % 2) + j];
        const int8 p = (is_signed ? convert_int8(as_char8(a)) : convert_int8(as_uchar8(a))) * convert_int8(as_char8(b));
        c[i] += p.s0 + p.s1 + p.s2 + p.s3 + p.s4 + p.s5 + p.s6 + p.s7;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return vload4(0, c);
}
#define mma_u8(a, b, c, d) multiply_bytes(warps, false, a, b, c, d)
#define mma_i8(a, b, c, d) multiply_bytes(warps, true, a, b, c, d)
"""


class EmulatedTensorCoreDevice(EmulatedDevice):
    def build_program(self, source):
        source = re.sub(r"INLINE int4 mma_[ui]8\(.*?\n}\n", "", source, flags=re.DOTALL)
        return super().build_program(INTEGER_MMA_EMULATION + source)


def check_tensor_core_cases(device):
    assert device.integer_instruction_error is None
    kernels = check_integer_cases(integer_cases.build_tensor_core_cases(), device, isolate_buffers=True)
    assert kernels - {None, "copy"} == {"conv_integer_matrix_units", "matmul_integer_matrix_units"}


def test_tensor_cores_are_exact():
    if not (device := get_device()).target.has_tensor_cores:
        pytest.skip("the device has no tensor cores")
    check_tensor_core_cases(replace(device, target=replace(device.target, integer_instructions="mma.sync")))


def run_sample():
    tiles = {f"matmul_integer_matrix_units {dtype} 1 35 27 240 1": (16, 16, 2, 1, 2) for dtype in ("u8", "i8")}
    tuning = Tuning(tiles | {"conv_integer_matrix_units u8 2 20 12 16 9": (16, 16, 4, 1, 1)})
    target = Target("gpu", units=2, has_tensor_cores=True, integer_instructions="mma.sync", tuning=tuning)
    check_tensor_core_cases(EmulatedTensorCoreDevice("gpu:0", target, get_device().handle))
    cases = integer_cases.build_integer_cases()
    cases = {name: cases[name] for name in ("odd sizes", "padded convolution", "depthwise")}
    for kind in ("cpu", "gpu"):
        check_integer_cases(cases, get_device(kind), isolate_buffers=True)
    check_packed_cases(get_device("cpu"), isolate_buffers=True)


@SLOW
def test_portable_kernels_and_emulated_tensor_cores_are_exact_and_in_bounds(tmp_path):
    assert run_under_oclgrind("engine.test_integer_kernels", tmp_path) == ""


@pytest.mark.parametrize(
    ("flags", "lanes", "expected"),
    [
        ("avx2", 8, "vpmaddubsw"),
        ("avx2 avx_vnni", 8, "vpdpbusd"),
        ("avx2 avx512bw", 16, "vpmaddubsw"),
        ("avx2 avx512bw avx512_vnni", 16, "vpdpbusd"),
        ("avx2 avx512bw avx512_vnni", 8, "vpmaddubsw"),
        ("avx2 avx512f", 16, "portable"),
        ("avx", 8, "portable"),
        ("avx2", 4, "portable"),
    ],
)
def test_instructions_follow_the_cpu_flags(flags, lanes, expected):
    assert select_integer_instructions(flags.split(), lanes) == expected


@SLOW
@pytest.mark.parametrize("replacement", ["no_such_function()", "sum += 1"])
def test_failing_self_test_selects_the_portable_kernels(replacement, monkeypatch):
    class FaultyDevice(OpenclDevice):
        def build_program(self, source):
            return super().build_program(re.sub(r"__asm__.*vpdpbusd.*", replacement, source))

    device = FaultyDevice("cpu:0", Target("cpu", 8, integer_instructions="vpdpbusd"), get_device().handle)
    monkeypatch.setattr(device_selection, "list_devices", lambda: (device,))
    selected, [notice] = device_selection.choose_device(None)
    assert selected.target.integer_instructions == "portable" and "does not use vpdpbusd" in notice
