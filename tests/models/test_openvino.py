"""OpenVINO IR: files built by the tests, and files that OpenVINO's converter writes."""
# ruff: noqa: E501

import subprocess
import sys

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import generate_floats, run_onnxruntime
from models.networks import WEIGHTS, Network, build_dense_network, build_running_sum_network
from models.test_control_flow import NESTED_MODEL
from models.test_ops import KERNEL_CASES, LOWERING_CASES
from stridescope.errors import InputError, ModelError
from support import assert_outputs_equal, get_data_directory, import_openvino

X = generate_floats(2, 3, 4)


def run_network(net, directory, device="reference", **inputs):
    return stridescope.compile(net.save(directory / "net.xml"), device=device).run(inputs)


def test_compressed_weights_and_interval_dims(tmp_path):
    model = stridescope.compile(build_dense_network().save(tmp_path / "net.xml"))
    for rows in (1, 8):
        assert_outputs_equal(
            model.run({"x": generate_floats(rows, 4)}), {"y": np.maximum(generate_floats(rows, 4) @ WEIGHTS, 0)}
        )
    with pytest.raises(InputError, match=r"x:0 in 1\.\.8"):
        model.run({"x": generate_floats(9, 4)})


def test_opening_needs_no_openvino(tmp_path):
    code = "import sys, stridescope; stridescope.compile(sys.argv[1], 'reference'); sys.exit('openvino' in sys.modules)"
    assert (
        subprocess.run(
            [sys.executable, "-c", code, build_dense_network().save(tmp_path / "net.xml")], timeout=60
        ).returncode
        == 0
    )


@pytest.mark.parametrize("device", ["reference", None])
def test_a_loop_with_a_branch(device, tmp_path):
    x = generate_floats(2, 5)
    sums = (x * np.sign(x.sum(0)))[:, ::-1].cumsum(1)[:, ::-1]
    assert_outputs_equal(
        run_network(build_running_sum_network(), tmp_path, device, x=x), {"sums.0": sums[:, :1], "sums.1": sums}
    )


F = np.float32
LAYER_CASES = {
    "fake quantize": ("FakeQuantize", [F(-1), F(1), F(0), F(8)], {"levels": 5}, np.rint((X.clip(-1, 1) + 1) * 2) * 2),
    "strided slice": (
        "StridedSlice",
        [[-1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, -2]],
        {"begin_mask": "0,0,0,1", "end_mask": "0,0,0,1", "shrink_axis_mask": "1", "new_axis_mask": "0,1", "ellipsis_mask": "0,0,1"},
        X[-1, None, ..., ::-2],
    ),
    "batched gather": ("Gather", [[[0, 2], [1, 1]], 1], {"batch_dims": 1}, np.stack([X[0, [0, 2]], X[1, [1, 1]]])),
    "symmetric pad": ("Pad", [[0, 1, 2], [0, 0, 3]], {"pad_mode": "symmetric"}, np.pad(X, [(0, 0), (1, 0), (2, 3)], "symmetric")),
    "average past the edge": ("AvgPool", [], {"kernel": 3, "strides": 3, "rounding_type": "ceil", "pads_begin": 1, "pads_end": 0, "exclude-pad": False}, np.stack([X[..., :2].sum(2), X[..., 2:].sum(2)], 2) / 3),
    "real dft": ("RDFT", [[1, 2], [-1, 6]], {}, np.fft.rfft2(X, (3, 6)).astype(np.complex64)[..., None].view(F)),
    "roll": ("Roll", [[1, -5], [1, 2]], {}, np.roll(X, (1, -5), (1, 2))),
    "adaptive pool": ("AdaptiveAvgPool", [[3]], {}, (X[..., :3] + X[..., 1:]) / 2),
    "squeeze of a longer axis": ("Squeeze", [[1]], {}, X),
    "slope for each channel": ("PReLU", [F([1, 2, 3])], {}, np.where(X < 0, X * F([[1], [2], [3]]), X)),
}  # fmt: skip


@pytest.mark.parametrize(("type", "constants", "attributes", "expected"), LAYER_CASES.values(), ids=LAYER_CASES)
def test_layer(type, constants, attributes, expected, tmp_path):
    net = Network()
    net.add_result(net.add_layer(type, net.add_input("x", "?,3,4"), *constants, name="y", **attributes))
    assert_outputs_equal(run_network(net, tmp_path, x=X), {"y": expected})


def test_four_bit_weights(tmp_path):
    net = Network()
    packed = net.add_constant(np.uint8([0x21, 0x8F, 0x07]), element_type="i4", shape="5")
    net.add_result(
        net.add_layer(
            "Add", net.add_input("x", "5"), net.add_layer("Convert", packed, destination_type="f32"), name="y"
        )
    )
    np.testing.assert_array_equal(run_network(net, tmp_path, x=np.zeros(5))["y"], [1, 2, -1, -8, 7])


@pytest.mark.parametrize(("type", "dtype"), [("f32", F), ("i64", np.int64)])
def test_random_numbers_fill_their_range(type, dtype, tmp_path):
    net = Network()
    shape = net.add_layer("ShapeOf", net.add_input("x", "?"))
    net.add_result(net.add_layer("RandomUniform", shape, dtype(-2), dtype(3), output_type=type, name="y"))
    y = run_network(net, tmp_path, x=np.zeros(1000))["y"]
    assert (y.shape, y.dtype) == ((1000,), dtype) and set(np.floor(y)) == {-2, -1, 0, 1, 2}


def test_out_of_range_batch_dims_are_rejected(tmp_path):
    net = Network()
    net.add_result(net.add_layer("Gather", net.add_input("x", "2,3"), [0, 1], 1, batch_dims=-(2**31)))
    with pytest.raises(ModelError, match="batch_dims=-2147483648 is out of range"):
        run_network(net, tmp_path)


def test_a_layer_that_cannot_run_is_named(tmp_path):
    net = Network()
    net.add_result(net.add_layer("Magic", net.add_input("x", "1"), name="odd one"))
    with pytest.raises(ModelError, match=r"Magic node 'odd one' .* this op is not supported"):
        run_network(net, tmp_path)


def test_state_is_an_input_and_an_output(tmp_path):
    net = Network()
    variable = {"variable_id": "seen", "variable_type": "f32", "variable_shape": "?,3,4"}
    concatenated = net.add_layer(
        "Concat", net.add_layer("ReadValue", X[:0], **variable), net.add_input("x", "2,3,4"), axis=0
    )
    net.add_layer("Assign", concatenated, variable_id="seen")
    net.add_result(net.add_layer("ReduceSum", concatenated, [0], name="y"))
    first = run_network(net, tmp_path, x=X, seen=X[:0])
    second = run_network(net, tmp_path, x=X, seen=first["seen.next"])
    assert_outputs_equal(second, {"seen.next": np.concatenate([X, X]), "y": 2 * X.sum(0)})
    assert_outputs_equal(run_network(net, tmp_path, x=X), first)


CONVERTED_CASE_NAMES = ["lstm without peepholes", "gru", "gru with linear_before_reset", "transposed conv", "cubic", "grid", "einsum", "scatter slices", "group norm", "top-k with ties", "one scale for an axis"]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONVERTED_CASE_NAMES, "nested"])
def test_converted_onnx_matches_onnxruntime(name, tmp_path):
    ov = import_openvino()
    nested_case = NESTED_MODEL, {"x": generate_floats(2, 4), "trip_count": np.array(3)}
    model, inputs = (KERNEL_CASES | LOWERING_CASES | {"nested": nested_case})[name]
    onnx.save(model, tmp_path / "model.onnx")
    ov.save_model(ov.Core().read_model(tmp_path / "model.onnx"), tmp_path / "model.xml", compress_to_fp16=False)
    assert_outputs_equal(
        stridescope.compile(tmp_path / "model.xml", "reference").run(inputs), run_onnxruntime(model, inputs)
    )


SPECTRUM, WINDOW, ROUNDED = generate_floats(2, 9, 5, 2), np.hamming(12).astype(F), np.rint(generate_floats(6, 2))
IMAGE, INDICES = generate_floats(2, 3, 9, 12), np.array([[1, 0], [1, 4], [5, 0]])
OPSET16_CASES = {
    "dft": (SPECTRUM, lambda ops, x: ops.dft(x, [-1, 1], [7, 4])),
    "inverse dft": (SPECTRUM, lambda ops, x: ops.idft(x, [0, 2])),
    "real dft": (X, lambda ops, x: ops.rdft(x, [2, 1], [3, 3])),
    "inverse real dft": (SPECTRUM, lambda ops, x: ops.irdft(x, [2, 1])),
    "inverse real dft of odd size": (SPECTRUM, lambda ops, x: ops.irdft(x, [-1], [7])),
    "spectrogram": (generate_floats(2, 50), lambda ops, x: ops.stft(x, WINDOW, 15, 4, True)),
    "spectrogram of one signal": (generate_floats(50), lambda ops, x: ops.stft(x, WINDOW, 12, 5, False)),
    "inverse spectrogram": (SPECTRUM, lambda ops, x: ops.istft(x, WINDOW, 16, 4, True, False)),
    "inverse spectrogram to a length": (SPECTRUM[0], lambda ops, x: ops.istft(x, WINDOW, 16, 4, False, True, 40)),
    "unique": (ROUNDED, lambda ops, x: ops.unique(x)),
    "unique as they come": (ROUNDED, lambda ops, x: ops.unique(x, sorted=False, index_element_type="i32")),
    "unique rows": (ROUNDED.clip(0, 1), lambda ops, x: ops.unique(x, 0)),
    "space to batch": (generate_floats(2, 3, 5, 7), lambda ops, x: ops.space_to_batch(x, [1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2])),
    "batch to space": (generate_floats(12, 3, 2, 4), lambda ops, x: ops.batch_to_space(x, [1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2])),
    "slice scatter": (X, lambda ops, x: ops.slice_scatter(x, generate_floats(2, 2, 2), [-1, 1], [-9, 9], [-2, 1], [2, 1])),
    "buckets": (ROUNDED, lambda ops, x: ops.bucketize(x, ops.constant(F([-1, 0, 0.5])))),
    "search": (ROUNDED, lambda ops, x: ops.search_sorted(np.sort(np.rint(generate_floats(6, 5))), x, True)),
    "pillow shrinks and grows": (IMAGE, lambda ops, x: ops.interpolate(x, [4, 17], "bicubic_pillow", "sizes", axes=[2, 3])),
    "pillow by scales": (IMAGE, lambda ops, x: ops.interpolate(x, F([0.7, 0.5]), "bilinear_pillow", "scales", axes=[2, 3])),
    "adaptive maximum with ties": (np.rint(IMAGE), lambda ops, x: ops.adaptive_max_pool(x, np.int32([4, 5]), "i32")),
    "fold": (generate_floats(2, 18, 12), lambda ops, x: ops.col2im(x, [5, 4], [3, 2], [2, 1], [1, 2], [1, 1], [1, 1])),
    "deformable conv": (IMAGE[..., :4, :4], lambda ops, x: ops.deformable_convolution(x, generate_floats(2, 8, 3, 3), generate_floats(2, 3, 2, 2), [1, 1], [0, 0], [0, 0], [1, 1], generate_floats(2, 4, 3, 3), bilinear_interpolation_pad=True)),
    "equal bags": (X, lambda ops, x: ops.embedding_bag_packed(x, [[0, 1, 1], [0, 0, 1]], generate_floats(2, 3))),
    "bags": (ROUNDED, lambda ops, x: ops.embedding_bag_offsets(x, [5, 0, 2, 2, 3], [0, 2, 2, 4], 1, generate_floats(5))),
    "means of bags": (ROUNDED, lambda ops, x: ops.embedding_bag_offsets(x, [5, 0, 2, 2, 3], [0, 3, 3], -1, reduction="mean")),
    "scatter means": (ROUNDED, lambda ops, x: ops.scatter_elements_update(x, INDICES, generate_floats(3, 2), 0, "mean")),
    "scatter means of updates": (ROUNDED, lambda ops, x: ops.scatter_elements_update(x, INDICES, generate_floats(3, 2), 0, "mean", False)),
    "scatter maxima of updates": (ROUNDED, lambda ops, x: ops.scatter_elements_update(x, INDICES, generate_floats(3, 2), 0, "max", False)),
    "scatter differences": (ROUNDED, lambda ops, x: ops.scatter_nd_update(x, INDICES[:, :1], generate_floats(3, 2), "sub")),
    "inverse": (generate_floats(2, 3, 3), lambda ops, x: ops.inverse(x, True)),
    "nf4 weights": (generate_floats(2, 300), lambda ops, x: x * ops.convert(ops.constant(np.linspace(-1, 1, 300, dtype=F), import_openvino().Type.nf4), "f32")),
    "shift": (np.int32([-9, 70]), lambda ops, x: ops.bitwise_right_shift(ops.bitwise_left_shift(x, np.int32(1)), np.int32(3))),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("device", ["reference", None])
@pytest.mark.parametrize("name", OPSET16_CASES)
def test_serialized_layer_matches_openvino(name, device, tmp_path):
    ov = import_openvino()
    ops = ov.opset16
    x, build_node = OPSET16_CASES[name]
    parameter = ops.parameter([-1] * (x.ndim - 1) + [x.shape[-1]], x.dtype, name="x")
    ov.save_model(
        ov.Model(build_node(ops, parameter).outputs(), [parameter]),
        path := tmp_path / "net.xml",
        compress_to_fp16=False,
    )
    expected = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([x]).values()
    outputs = stridescope.compile(path, device).run({"x": x})
    assert_outputs_equal(outputs, dict(zip(outputs, expected, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compressed"), [("resnet50", False), ("yolo", True), ("minilm", True)])
def test_the_zoo_as_ir(name, compressed, tmp_path):
    from benchmarks.models_ir import measure_error

    path = get_data_directory("STRIDESCOPE_ZOO") / f"{name}.onnx"
    error, host_node_count = measure_error(path, dict(np.load(path.with_suffix(".inputs.npz"))), compressed, tmp_path)
    assert error < (1e-3 if compressed else 1e-4) and host_node_count == 0
