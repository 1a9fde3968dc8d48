"""Reading TFLite files: the graph, the header, weights, channels-last plans, and invalid files."""

import numpy as np
import pytest
import tflite
from flatbuffers import flexbuffers

import stridescope
from models.tflite_builder import Table, TfliteBuilder, make_ints
from stridescope.errors import InputError, ModelError
from stridescope.importers import load_graph
from stridescope.passes.shapes import infer_shapes
from stridescope.reports.redaction import redact_document
from stridescope.session.file_records import build_file_record
from support import require_litert

WEIGHTS = np.random.default_rng(0).normal(size=(24, 1, 1, 16)).astype(np.float16)
INPUTS = {"image": np.random.default_rng(1).normal(size=(1, 4, 5, 16)).astype(np.float32)}
PRODUCT = INPUTS["image"] @ WEIGHTS[:, 0, 0].T.astype(np.float32)


def build_network():
    builder = TfliteBuilder()
    x = builder.add_input((1, 4, 5, 16), name="image")
    weights = builder.add_op("DEQUANTIZE", [builder.add_constant(WEIGHTS, name="kernel")], shape=WEIGHTS.shape)
    conv = builder.add_op(
        "CONV_2D", [x, weights, -1], Table("Conv2DOptions", stride_h=1, stride_w=1), name="block/conv"
    )
    joined = builder.add_op(
        "CONCATENATION",
        [conv, builder.add_op("ABS", [conv])],
        Table("ConcatenationOptions", axis=3),
        name="block/joined",
    )
    options = Table("Pool2DOptions", stride_h=1, stride_w=1, filter_height=1, filter_width=1)
    builder.add_op("MAX_POOL_2D", [joined], options, name="features", shape=(1, 4, 5, 48))
    return builder


def run_model(path, inputs):
    return stridescope.compile(path, device="reference").run(inputs)


def test_header_and_initializers(tmp_path):
    record = build_file_record(load_graph(build_network().save(tmp_path / "model.tflite")))
    assert (record["format"], record["producer"]) == ("TFLite 3", "test")
    assert record["inputs"] == [{"name": "image", "dtype": "f32", "shape": [1, 4, 5, 16]}]
    assert record["outputs"] == [{"name": "features", "dtype": "f32", "shape": [1, 4, 5, 48]}]
    assert [(x["name"], x["dtype"], x["bytes"]) for x in record["initializers"]] == [("kernel", "f16", WEIGHTS.nbytes)]


@pytest.mark.slow
def test_nhwc_is_a_format_and_no_tensor_is_transposed(tmp_path):
    model = stridescope.compile(build_network().save(tmp_path / "model.tflite"), device="reference")
    expected = np.concatenate([PRODUCT, np.abs(PRODUCT)], 3)
    np.testing.assert_allclose(model.run(INPUTS)["features"], expected, atol=1e-5)
    nodes = model.report(run=False)["nodes"]
    assert [node["copies"] for node in nodes if node["op"] in ("Permute", "Reorder")] == [False, False]
    assert [node["outputs"][0]["format"] for node in nodes if node["op"] == "Conv"] == ["byxf"]


@pytest.mark.slow
def test_tensor_is_read_by_name_with_channels_first_axes(tmp_path):
    debugger = stridescope.compile(build_network().save(tmp_path / "model.tflite"), device="reference").debug(INPUTS)
    debugger.resume()
    np.testing.assert_allclose(debugger.value("block/conv"), PRODUCT.transpose(0, 3, 1, 2), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_litert_is_the_oracle_unless_it_quantizes_activations(is_hybrid, tmp_path, capfd):
    require_litert()
    builder, levels = TfliteBuilder(), np.arange(12, dtype=np.int8).reshape(3, 4)
    weights = builder.add_constant(levels, scale=0.5) if is_hybrid else levels.astype(np.float32)
    inputs = [builder.add_input((1, 4)), weights, -1]
    builder.add_op("FULLY_CONNECTED", inputs, Table("FullyConnectedOptions"), shape=(1, 3))
    result = stridescope.compile(builder.save(tmp_path / "model.tflite"), device="reference").debug().verify()
    assert result["oracle"] == (None if is_hybrid else "LiteRT")
    assert ("rounds the float input of fullyconnected_0" in (result["oracle_note"] or "")) == is_hybrid
    assert capfd.readouterr().err == ""


def test_extraction_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot be extracted from a model in the format tflite"):
        stridescope.ModelFile(build_network().save(tmp_path / "model.tflite")).extract(tmp_path / "part.tflite")


def test_weights_stay_on_disk(tmp_path):
    path = build_network().save(tmp_path / "model.tflite")
    weight = load_graph(path)["weight_1"].op.weight
    np.testing.assert_array_equal(weight.load(), WEIGHTS)
    path.write_bytes(b"")
    with pytest.raises(ModelError, match="has changed since the model was opened"):
        weight.load()


def test_buffer_after_the_flatbuffer(tmp_path):
    builder = build_network()
    builder.buffers[1] = Table("Buffer", offset=4096, size=WEIGHTS.nbytes)
    path = builder.save(tmp_path / "model.tflite")
    with pytest.raises(ModelError, match="tensor 'kernel' needs it to have 4864"):
        run_model(path, INPUTS)
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + WEIGHTS.tobytes())
    np.testing.assert_allclose(run_model(path, INPUTS)["features"][..., :24], PRODUCT, atol=1e-5)


def save_sparse_model(path, column_indices):
    """Two blocks of 1x2 in a 3x4 matrix."""
    compressed = Table("DimensionMetadata", format=1, array_segments_type=1, array_indices_type=3)
    compressed["array_segments"] = Table("Int32Vector", values=make_ints(0, 1, 1, 2))
    compressed["array_indices"] = Table("Uint8Vector", values=np.uint8(column_indices))
    levels = [Table("DimensionMetadata", dense_size=3), compressed, Table("DimensionMetadata", dense_size=2)]
    sparsity = Table(
        "SparsityParameters", traversal_order=make_ints(0, 1, 2), block_map=make_ints(1), dim_metadata=levels
    )
    builder = TfliteBuilder()
    builder.add_op(
        "DENSIFY", [builder.add_constant(np.float32([1, 2, 3, 4]), shape=(3, 4), sparsity=sparsity)], name="y"
    )
    return builder.save(path)


def test_sparse_weight(tmp_path):
    outputs = run_model(save_sparse_model(tmp_path / "model.tflite", [1, 0]), {})
    assert outputs["y"].tolist() == [[0, 0, 1, 2], [0, 0, 0, 0], [3, 4, 0, 0]]
    with pytest.raises(ModelError, match="the indices of sparse tensor 't0' do not fit"):
        run_model(save_sparse_model(tmp_path / "invalid.tflite", [2, 0]), {})


def test_int4_weight(tmp_path):
    builder = TfliteBuilder()
    levels = builder.add_constant(np.uint8([0xF1, 0x08]), shape=(3,), dtype="int4", scale=0.5)
    builder.add_op("DEQUANTIZE", [levels], name="y")
    assert run_model(builder.save(tmp_path / "model.tflite"), {})["y"].tolist() == [0.5, -0.5, -4]


def test_capture_withholds_quantization_parameters(tmp_path):
    builder = TfliteBuilder()
    builder.add_op("DEQUANTIZE", [builder.add_input((2,), "int8", scale=1, zero_point=-77)])
    model = stridescope.compile(builder.save(tmp_path / "model.tflite"), device="reference")
    document = model.record(run=False).document
    assert "zero point -77" in str(document)
    assert "-77" not in str(redact_document(document))


def test_composite_runs_its_decomposition(tmp_path):
    builder = TfliteBuilder()
    body = TfliteBuilder(builder)
    body.add_op("NEG", [body.add_input((2,))])
    builder.add_op("STABLEHLO_COMPOSITE", [builder.add_input((2,), name="x")], name="y")
    builder.operators[0]["builtin_options2_type"] = tflite.BuiltinOptions2.StableHLOCompositeOptions
    builder.operators[0]["builtin_options2"] = Table(
        "StableHLOCompositeOptions", name="a", decomposition_subgraph_index=1
    )
    assert run_model(builder.save(tmp_path / "model.tflite"), {"x": np.float32([1, -2])})["y"].tolist() == [-1, 2]


def test_custom_op_is_drawn_and_blocks_only_its_outputs(tmp_path):
    builder = build_network()
    [features] = builder.outputs
    custom = builder.add_op("ADD", [features], custom_options=bytes(flexbuffers.Dumps({"k": 3})), shape=(1, 8))
    builder.outputs = [features, builder.add_op("RELU", [custom], name="scores")]
    path = builder.save(tmp_path / "model.tflite")
    assert load_graph(path)["add_5"].op.format_attributes() == {"k": "3"}
    with pytest.warns(UserWarning, match="'scores' is missing, because ADD node .* this custom op is not supported"):
        assert run_model(path, INPUTS).keys() == {"features"}


def test_op_and_element_type_newer_than_the_schema_are_drawn(tmp_path):
    builder = build_network()
    builder.op_codes[1].update(builtin_code=900, deprecated_builtin_code=127)
    builder.tensors[1]["type"] = 99
    graph = load_graph(builder.save(tmp_path / "model.tflite"))
    assert graph["builtinoperator900_1"].op.title == "BuiltinOperator_900"
    assert graph["weight_1"].error == "element type TensorType_99 is not supported"


def test_unread_option_rejects_the_node(tmp_path):
    builder = TfliteBuilder()
    options = Table("FullyConnectedOptions", weights_format=1)
    builder.add_op("FULLY_CONNECTED", [builder.add_input((1, 2), name="x"), np.ones((2, 2), np.float32)], options)
    with pytest.raises(ModelError, match="its option weights_format = SHUFFLED4x16INT8 is not supported"):
        run_model(builder.save(tmp_path / "model.tflite"), {"x": np.ones((1, 2))})


def test_recursive_subgraph_is_rejected(tmp_path):
    builder = TfliteBuilder()
    builder.add_op("WHILE", [builder.add_input((1,))], Table("WhileOptions"))
    with pytest.raises(ModelError, match="deeper than the limit"):
        load_graph(builder.save(tmp_path / "model.tflite"))


def test_truncated_file_is_rejected_in_one_line(tmp_path):
    path = build_network().save(tmp_path / "model.tflite")
    content = path.read_bytes()
    for size in range(8, len(content) - 8, 97):
        path.write_bytes(content[:size])
        with pytest.raises(ModelError, match=r"^[^\n]*model.tflite is a corrupt or truncated TFLite model[^\n]*$"):
            load_graph(path)


@pytest.mark.slow
def test_corrupt_file_imports_or_raises_model_error(tmp_path):
    path = build_network().save(tmp_path / "model.tflite")
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(300):
        corrupt = np.frombuffer(content, np.uint8).copy()
        corrupt[rng.integers(8, corrupt.size, 3)] = rng.integers(0, 256, 3)
        path.write_bytes(corrupt.tobytes())
        try:
            graph = load_graph(path)
        except ModelError as error:
            assert "\n" not in str(error)
        else:
            assert build_file_record(graph)["format"] == "TFLite 3"
            infer_shapes(graph)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_other_engines_reject_the_format(engine, tmp_path):
    with pytest.raises(InputError, match="cannot load TFLite"):
        stridescope.compile(build_network().save(tmp_path / "model.tflite"), engine=engine)
