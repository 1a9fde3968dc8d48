"""Model files as they occur in practice: external data, text forms, unusual names, and files of other formats."""
# ruff: noqa: E501

import csv
import json
import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import stridescope
from models.model_factories import ModelRunner, build_single_op_model, generate_floats, parse_model
from models.networks import WEIGHTS, build_dense_network
from models.test_control_flow import NESTED_MODEL
from stridescope.errors import InputError, ModelError, StridescopeError
from stridescope.messages import StageMessage, run_to_completion
from stridescope.options import InputSpec, Options
from stridescope.reports.exporters.registry import FORMATS
from stridescope.session.session import Session
from stridescope.session.streaming import compute_outputs, stream_inspection
from stridescope_inspector.cli.main import main
from support import assert_outputs_equal

X, W = generate_floats(2, 4), WEIGHTS.astype(np.float32)
EXPECTED = {"y": np.maximum(X @ W, 0)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def build_dense_model(inputs="float[n, 4] x", outputs="y"):
    model = parse_model(f"g ({inputs}) => ({outputs}) {{ p = MatMul(x, w)  y = Relu(p) }}")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def save_model(model, directory, name="model.onnx"):
    (directory / name).write_bytes(model.SerializeToString())
    return directory / name


def save_external_model(directory, location="weights.data"):
    model = build_dense_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (directory / "weights.data").write_bytes(W.tobytes())
    return save_model(model, directory)


def assert_model_runs(path, x=X):
    assert_outputs_equal(stridescope.compile(path, "reference").run({"x": x}), EXPECTED)


def collect_stages(path):
    """Return the stage records that were streamed, and the message of the error that ended the stream, if any."""
    stages = []
    try:
        stages.extend(
            message.stage
            for message in stream_inspection(Session.from_source(path, Options("reference"), InputSpec()), False)
            if isinstance(message, StageMessage)
        )
    except StridescopeError as error:
        return stages, str(error)
    return stages, None


def test_external_weights_are_read_only_when_needed(tmp_path):
    model = build_dense_model("float[n, 30000] x")
    tensor = TensorProto(
        name="w", data_type=TensorProto.FLOAT, dims=[30_000, 25_000], data_location=TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value="three gigabytes, not here")
    model.graph.initializer[0].CopyFrom(tensor)
    stages, error = collect_stages(save_model(model, tmp_path))
    assert (stages[-1]["name"], error) == ("plan-memory", None)
    assert_model_runs(save_external_model(tmp_path))


@pytest.mark.parametrize(
    "make",
    [save_external_model, lambda directory: build_dense_network().save(directory / "weights.xml")],
    ids=["onnx", "ir"],
)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"weights\.\w+ is missing; tensor '\w+' needs (1280|640) bytes"),
        (b"1" * 100, r"weights\.\w+ has 100 bytes, but tensor '\w+' needs it to have (1280|640)"),
        (LFS_POINTER, r"weights\.\w+ is a Git LFS pointer.*git lfs pull"),
    ],
    ids=["missing", "short", "pointer"],
)
def test_model_without_weights_is_still_inspected(make, content, message, tmp_path):
    path = make(tmp_path)
    [weights] = set(tmp_path.iterdir()) - {path}
    weights.unlink() if content is None else weights.write_bytes(content)
    stages, error = collect_stages(path)
    assert (stages[-1]["name"], error) == ("plan-memory", None)
    with pytest.raises(ModelError, match=message):
        assert_model_runs(path)


@pytest.mark.parametrize(
    "location", ["../weights.data", "/weights.data", "a/../../weights.data", "..\\weights.data", "C:weights.data"]
)
def test_external_path_outside_the_model_directory_is_rejected(location, tmp_path):
    with pytest.raises(ModelError, match="leaves the model's directory") as caught:
        assert_model_runs(save_external_model(tmp_path, location))
    assert repr(location) in str(caught.value)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_symlinked_download_cache_opens(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    save_external_model(blobs)
    for index, path in enumerate(list(blobs.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(blobs / str(index)))
    assert_model_runs(snapshot / "model.onnx")


def test_stale_shapes_are_not_trusted(tmp_path):
    model = build_dense_model(outputs="float[7, 7, 7] y")
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.INT8, [1]))
    assert_model_runs(save_model(model, tmp_path))


def test_nodes_are_sorted_and_a_cycle_is_rejected(tmp_path):
    model = build_dense_model()
    model.graph.node.reverse()
    assert_model_runs(save_model(model, tmp_path))
    with pytest.raises(ModelError, match="cycle through '(first|second)', '(first|second)'"):  # noqa: RUF043
        assert_model_runs(
            save_model(parse_model("g (float[1] x) => (y) { [first] a = Add(x, y)  [second] y = Neg(a) }"), tmp_path)
        )


@pytest.mark.parametrize("names", [("", ""), ("same", "same"), ("y", "p")])
def test_names_are_only_labels(names, tmp_path):
    model = build_dense_model()
    model.graph.node[0].name, model.graph.node[1].name = names
    assert_model_runs(path := save_model(model, tmp_path))
    assert [node["id"] for node in collect_stages(path)[0][0]["added"]] == [
        "input_0",
        "weight_0",
        "matmul_0",
        "relu_1",
        "output_0",
    ]


@pytest.mark.parametrize("skipped", [None, np.zeros(0, np.float32)], ids=["empty name", "empty tensor"])
def test_omitted_input_keeps_the_input_indices(skipped):
    model, inputs = build_single_op_model(
        "Resize", [generate_floats(1, 1, 2, 2), skipped, skipped, [1, 1, 4, 6]], opset=13
    )
    assert ModelRunner(model, "reference").assert_matches_oracle(**inputs)["y0"].shape == (1, 1, 4, 6)


@pytest.mark.parametrize(("opset", "axes"), [(7, (1, 2)), (12, (1, 2)), (13, (2,))])
def test_each_op_has_the_meaning_of_its_opset(opset, axes):
    model, inputs = build_single_op_model("Softmax", [generate_floats(2, 3, 4)], opset=opset)
    np.testing.assert_allclose(
        ModelRunner(model, "reference").assert_matches_oracle(**inputs)["y0"].sum(axes), 1, rtol=1e-6
    )


def test_an_initializer_among_the_inputs_is_a_weight(tmp_path):
    assert_model_runs(save_model(build_dense_model("float[n, 4] x, float[4, 80] w"), tmp_path))


@pytest.mark.parametrize("dim", [{"dim_value": -1}, {"dim_param": "?"}, {}], ids=str)
def test_dims_without_a_name_are_dynamic(dim, tmp_path):
    model = build_dense_model()
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.CopyFrom(onnx.TensorShapeProto.Dimension(**dim))
    assert_model_runs(save_model(model, tmp_path))


def test_one_name_may_be_fed_two_sizes():
    runner = ModelRunner(parse_model("g (float[n] a, float[n] b) => (y) { y = Concat <axis = 0> (a, b) }"), "reference")
    assert runner.assert_matches_oracle(a=generate_floats(2), b=generate_floats(3))["y"].shape == (5,)
    with pytest.raises(InputError, match="do not broadcast"):
        ModelRunner(parse_model("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }"), "reference").run(
            a=generate_floats(2), b=generate_floats(3)
        )


@pytest.mark.parametrize(("suffix", "format"), [(".onnxtxt", "onnxtxt"), (".TEXTPROTO", "textproto")])
def test_text_forms_with_nested_bodies(suffix, format, tmp_path):
    path = (tmp_path / "model").with_suffix(suffix)
    onnx.save(NESTED_MODEL, path, format)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    inputs = {"x": X, "trip_count": 2}
    assert_outputs_equal(
        stridescope.compile(path, "reference").run(inputs),
        ModelRunner(NESTED_MODEL, "reference").assert_matches_oracle(**inputs),
    )


def test_f16_weights_in_int32_data_are_bit_patterns(tmp_path):
    model = parse_model("g (float[n, 4] x) => (y) { w = Cast <to = 1> (half)  p = MatMul(x, w)  y = Relu(p) }")
    bits = WEIGHTS.view(np.uint16).ravel().tolist()
    model.graph.initializer.add(name="half", data_type=TensorProto.FLOAT16, dims=WEIGHTS.shape, int32_data=bits)
    assert_model_runs(save_model(model, tmp_path))


def test_single_scale_is_per_tensor():
    model, inputs = build_single_op_model(
        "DequantizeLinear", [np.int8([[1, 2, 3]]), np.float32([0.5]), np.int8([1])], axis=1
    )
    np.testing.assert_array_equal(ModelRunner(model, "reference").run(**inputs)["y0"], [[0, 0.5, 1]])


@pytest.mark.parametrize(
    ("line", "named"),
    [("odd = Magic(x)", "Magic"), ("odd = local.Relu(x)", "local.Relu"), ("odd = Cast <to = 14> (x)", "COMPLEX64"), ("odd = Cast <to = 99> (x)", "99")],
)  # fmt: skip
def test_unsupported_node_is_marked_and_other_nodes_are_inferred(line, named, tmp_path):
    stages, error = collect_stages(
        save_model(parse_model(f"g (float[2] x) => (y, z) {{ {line}  y = Neg(odd)  z = Abs(x) }}"), tmp_path)
    )
    nodes = {node["id"]: node for stage in stages for node in stage["added"] + stage["changed"]}
    assert [node["id"][-2:] for node in nodes.values() if node["problem"]] == ["_0"]
    assert nodes["abs_2"]["outputs"][0]["shape"] == [2] and "neg_1" in nodes and named in error


def test_an_unknown_op_is_named_in_one_line(tmp_path):
    model = build_dense_model()
    model.graph.node[1].op_type = "Two\nlines"
    with pytest.raises(ModelError, match=r"^'Two\\nlines' node .* is not supported$"):
        assert_model_runs(save_model(model, tmp_path))


@pytest.mark.parametrize("name", ["my model.onnx", "modèle.ONNX", "модель.onnx", "模型.Onnx"])
def test_any_path_opens_and_exports(name, tmp_path):
    (directory := tmp_path / name.split(".")[0]).mkdir()
    assert_model_runs(path := save_external_model(directory).rename(directory / name))
    assert main(["report", str(path), "--no-run", "--device", "reference", "-o", str(path.with_suffix(".JSON"))]) == 0
    assert json.loads(path.with_suffix(".JSON").read_text("utf-8"))["model"]["name"] == path.stem


def save_model_with_special_characters(directory):
    name, model = "=1+1 <b>*/ \"'\nbreak", build_dense_model()
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    return save_model(model, directory)


def test_special_characters_stay_out_of_kernel_source(tmp_path):
    compiled = stridescope.compile(save_model_with_special_characters(tmp_path))
    assert_outputs_equal(compiled.run({"x": X}), EXPECTED)
    assert "break" not in compiled.compiler.get_plan({}).generate_kernel_source("matmul_0")


@pytest.mark.parametrize("suffix", [suffix for suffix in (".csv", ".md", ".html", ".svg") if suffix in FORMATS])
def test_special_characters_are_escaped_in_reports(suffix, tmp_path):
    report = tmp_path / f"report{suffix}"
    assert main(["report", str(save_model_with_special_characters(tmp_path)), "--no-run", "-o", str(report)]) == 0
    with report.open(encoding="utf-8-sig", newline="") as file:
        if suffix == ".csv":
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
        else:
            assert "<b>*/" not in file.read()


@pytest.mark.parametrize("name", ["model.onnx", "model.xml", "model.onnxtxt"])
def test_lfs_pointer_is_reported(name, tmp_path):
    (tmp_path / name).write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match="git lfs pull"):
        assert_model_runs(tmp_path / name)


def test_bin_file_opens_its_xml_file(tmp_path):
    assert_model_runs(build_dense_network().save(tmp_path / "net.xml").with_suffix(".bin"))
    for suffix in (".xml", ".bin"):
        shutil.copy(tmp_path / f"net{suffix}", tmp_path / f"LOUD{suffix.upper()}")
    assert_model_runs(tmp_path / "LOUD.BIN")


@pytest.mark.parametrize("name", ["model", "model.pb", "model.onnx.backup"])
def test_onnx_file_with_an_unknown_suffix_opens(name, tmp_path):
    assert_model_runs(save_model(build_dense_model(), tmp_path, name))


def test_ir_with_a_byte_order_mark_and_crlf(tmp_path):
    path = build_dense_network().save(tmp_path / "net.xml")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"><", b">\r\n<"))
    assert_model_runs(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.onnx", b""),
        ("empty.xml", b""),
        ("cut.onnx", build_dense_model().SerializeToString()[:700]),
        ("cut.xml", b'<net version="11"><layers><layer'),
        ("page.xml", b"<html/>"),
        ("model.pt", b"PK\x03\x04" + bytes(60)),
        ("pytorch_model.bin", b"PK\x03\x04" + bytes(60)),
        ("model.tflite", bytes(60)),
        ("image.png", b"\x89PNG\r\n\x1a\n" + bytes(60)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unrecognized_file_is_rejected_in_one_line(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=rf"^[^\n]*{name}[^\n]*opens ONNX [^\n]* OpenVINO IR[^\n]*$"):
        assert_model_runs(tmp_path / name)


def test_inputs_are_converted_where_their_values_fit(tmp_path):
    path = save_model(build_dense_model(), tmp_path)
    for x in (X.astype(np.float64), np.asfortranarray(X), X.tolist(), X.astype(">f4")):
        assert_model_runs(path, x)
    with pytest.raises(InputError, match=r"input 'x' has float64 values that do not fit; expected f32 \[n, 4\]"):
        assert_model_runs(path, X * np.float64(1e300))
    np.save(tmp_path / "x.npy", X)
    assert_outputs_equal(
        run_to_completion(
            compute_outputs(Session.from_source(path, Options("reference"), InputSpec(str(tmp_path / "x.npy"))))
        ),
        EXPECTED,
    )
    integer_model = stridescope.compile(
        save_model(parse_model("g (int64[2] x) => (y) { y = Neg(x) }"), tmp_path), "reference"
    )
    assert integer_model.run({"x": np.int32([1, -2])})["y"].tolist() == [-1, 2]
