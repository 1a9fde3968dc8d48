"""Models that ONNX Runtime has saved after its NCHWc layout optimization."""

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import ModelRunner, generate_floats, parse_model, run_onnxruntime
from stridescope.backends.onnxruntime.sessions import measure_block_size
from stridescope.errors import ModelError
from support import assert_outputs_equal, get_device, import_onnxruntime

NETWORK = """g (float[N, 3, 12, 12] x) => (float[] y, float[] z) <float[4] scales = {1, 1, 2, 2}> {
    stem = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
    active = Relu(stem)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    depthwise = Conv<group = 20, pads = [1, 1, 1, 1]>(pooled, w1)
    residual = Add(depthwise, pooled)
    wide = Conv(residual, w2)
    means = GlobalAveragePool(wide)
    gate = Sigmoid(means)
    shifted = Add(wide, gate)
    grouped = Conv<group = 2>(shifted, w3)
    both = Concat<axis = 1>(grouped, wide)
    large = Resize<mode = "linear">(both, "", scales)
    y = AveragePool<kernel_shape = [3, 3]>(large)
    z = Transpose<perm = [0, 2, 3, 1]>(residual)
}"""
WEIGHT_SHAPES = {"w0": (20, 3, 3, 3), "b0": (20,), "w1": (20, 1, 3, 3), "w2": (32, 20, 1, 1), "w3": (32, 16, 1, 1)}


def add_weights(model, weights):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


@pytest.mark.slow
def test_saved_model_matches_its_source(tmp_path):
    onnxruntime = import_onnxruntime()
    model = add_weights(parse_model(NETWORK), {name: generate_floats(*x) for name, x in WEIGHT_SHAPES.items()})
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path := tmp_path / "saved.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    if not any(node.domain == "com.microsoft.nchwc" for node in onnx.load(path).graph.node):
        pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    inputs = {"x": generate_floats(2, 3, 12, 12)}
    assert_outputs_equal(stridescope.compile(path, get_device()).run(inputs), run_onnxruntime(model, inputs))


def build_blocked_model(weights, block_size, body="b = com.microsoft.nchwc.Conv(a, w)"):
    """The model declares no intermediate shapes, so its nodes and weights are the only evidence."""
    output_count, input_count = weights.shape
    padded = np.pad(weights, ((0, -output_count % block_size), (0, -input_count % block_size)))
    blocks = padded.reshape(-1, block_size, padded.shape[1] // block_size, block_size).transpose(0, 2, 3, 1)
    model = parse_model(f"""g (float[1, {input_count}, 2, 2] x) => (float[] y, float[] z) {{
        a = com.microsoft.nchwc.ReorderInput(x)
        {body}
        y = com.microsoft.nchwc.ReorderOutput<channels = {output_count}>(b)
        z = Neg(x)
    }}""")
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    return add_weights(model, {"w": blocks.reshape(*padded.shape, 1, 1)})


def assert_matches_product(model, weights):
    x = generate_floats(1, weights.shape[1], 2, 2)
    expected = {"y": np.einsum("oi,nihw->nohw", weights, x), "z": -x}
    assert_outputs_equal(ModelRunner(model, "reference").run(x=x), expected)


DETERMINED_SHAPES = {
    "output padding": (20, 32),
    "input padding": (32, 20),
    "zeros of the output padding": (29, 32),
    "zeros of the input padding": (32, 28),
}


@pytest.mark.parametrize("block_size", [8, 16])
@pytest.mark.parametrize("shape", DETERMINED_SHAPES.values(), ids=DETERMINED_SHAPES.keys())
def test_block_size_is_derived_from_the_file(block_size, shape, monkeypatch):
    monkeypatch.setenv("STRIDESCOPE_NCHWC_BLOCK_SIZE", str(24 - block_size))
    weights = generate_floats(*shape)
    assert_matches_product(build_blocked_model(weights, block_size), weights)


@pytest.mark.parametrize("block_size", [8, 16])
def test_block_size_is_derived_from_a_reshape(block_size):
    body = """product = com.microsoft.nchwc.Conv(a, w)
        split = Reshape(product, split_shape)
        total = Add(split, split)
        b = Reshape(total, merged_shape)"""
    weights = generate_floats(32, 32)
    shapes = {"split_shape": np.array([0, -1, 0, 0, block_size]), "merged_shape": np.array([0, -1, 0, 0])}
    assert_matches_product(add_weights(build_blocked_model(weights, block_size, body), shapes), 2 * weights)


def test_per_channel_scale_needs_no_block_size():
    scales = generate_floats(32, 1, 1, 1)
    model = build_blocked_model(np.eye(32, dtype=np.float32), 8, "b = com.microsoft.nchwc.Conv<group = 32>(a, scales)")
    assert_matches_product(add_weights(model, {"scales": scales}), np.diag(scales.ravel()))


@pytest.mark.parametrize("block_size", [8, 16])
def test_ambiguous_block_size_is_never_guessed(block_size, monkeypatch, tmp_path):
    weights = generate_floats(32, 32)
    onnx.save(model := build_blocked_model(weights, block_size), path := tmp_path / "saved.onnx")
    compiled = stridescope.compile(path, "reference")
    assert list(compiled.missing_outputs) == ["y"]
    assert "set STRIDESCOPE_NCHWC_BLOCK_SIZE to 16 if" in compiled.missing_outputs["y"]
    monkeypatch.setenv("STRIDESCOPE_NCHWC_BLOCK_SIZE", str(block_size))
    assert_matches_product(model, weights)


@pytest.mark.slow
def test_onnxruntime_does_not_run_a_model_of_the_other_block_size(tmp_path):
    import_onnxruntime()
    native_size = measure_block_size() or pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    onnx.save(build_blocked_model(generate_floats(29, 32), 24 - native_size), path := tmp_path / "saved.onnx")
    conflict = f"ONNX Runtime uses {native_size} on this CPU"
    verification = stridescope.compile(path, "reference").debug().verify()
    assert verification["ok"] and conflict in verification["oracle_note"]
    with pytest.raises(ModelError, match=conflict):
        stridescope.compile(path, engine="onnxruntime")
