import json

import pytest

from reports.tensorrt_samples import (
    INPUT_COPY,
    STEM,
    TIMES_MS,
    build_layer_info,
    make_layer,
    make_tensor,
    write_layer_info,
    write_profile,
)
from stridescope.backends.tensorrt.files import Layer, Tensor
from stridescope.backends.tensorrt.provenance import find_source_names
from stridescope.backends.tensorrt.tensors import decode_tensor
from stridescope.errors import InputError
from stridescope.reports import load
from stridescope.reports.exporters.terminal import format_terminal_report
from stridescope.reports.recording import ReportFilter
from stridescope.reports.storage.capture import copy_capture
from stridescope_inspector.exports.registry import write_report

FORMAT_CASES = {
    "Row major linear FP32": (4, "f32", "bfyx"),
    "Row major Int8 format": (4, "i8", "bfyx"),
    "Row major linear UInt8 format": (2, "u8", "bfyx"),
    "Row major linear BOOL": (4, "bool", "bfyx"),
    "Channel major FP32 format": (4, "f32", "byxf"),
    "Channel major BFloat16 format where channel % 8 == 0": (4, "bf16", "b_yx_fs_fsv8"),
    "Channel major FP16 format where channel % 8 == 0 with 3 spatial dimensions": (5, "f16", "b_zyx_fs_fsv8"),
    "Two wide channel vectorized row major FP16 format": (4, "f16", "b_fs_yx_fsv2"),
    "Thirty-two wide channel vectorized row major Int8 format.": (4, "i8", "b_fs_yx_fsv32"),
    "Thirty-two wide channel vectorized row major Int8 format with 3 spatial dimensions": (5, "i8", "b_fs_zyx_fsv32"),
    "Half (NHWC) Channel major format": (4, "f16", "byxf"),
    "Four wide channel vectorized row major Int8 format": (2, "i8", None),
    "Half": (4, "f16", None),
    "N/A due to dynamic shapes": (4, None, None),
}
PROVENANCE_CASES = {
    "a.weight + Quantize_8 + Conv_12 + PWN(Clip_16)": ["a.weight", "Quantize_8", "Conv_12", "Clip_16"],
    "PWN(PWN(/act/Sigmoid), /act/Mul)": ["/act/Sigmoid", "/act/Mul"],
    "Conv_1 + Relu_2 || Conv(3)": ["Conv_1", "Relu_2", "Conv(3)"],
    "Gemm_4 + (Unnamed Layer* 849) [Shuffle]": ["Gemm_4"],
    "{ForeignNode[/head/Split.../head/Concat]}": ["/head/Split", "/head/Concat"],
    "/stem/Conv_myl0_2": ["/stem/Conv"],
    "reshape_after_Gemm_48": ["Gemm_48"],
    "__myl_AddMul_myl0_9": [],
    INPUT_COPY: [],
}


def index_nodes(report):
    return {node["name"]: node for node in report["nodes"]}


@pytest.mark.parametrize(("description", "expected"), FORMAT_CASES.items())
def test_format_phrase_is_decoded(description, expected):
    tensor = decode_tensor(Tensor("t", [2] * expected[0], description), "t")
    assert (tensor.dtype, tensor.format and tensor.format.name) == expected[1:]


@pytest.mark.parametrize(
    ("description", "strides", "expected"),
    [
        ("Half", [60, 1, 15, 3], ("byxf", True)),
        ("Row major linear FP32", [60, 20, 5, 1], ("bfyx", True)),
        ("Row major linear FP32", [120, 20, 5, 1], ("bfyx", False)),
        ("Row major FP16 format where column stride % 64 == 0", None, ("bfyx", False)),
    ],
)
def test_strides_give_the_axis_order_and_show_padding(description, strides, expected):
    tensor = decode_tensor(Tensor("t", [2, 3, 4, 5], description, strides=strides), "t")
    assert (tensor.format.name, tensor.is_dense) == expected


@pytest.mark.parametrize(("name", "expected_names"), PROVENANCE_CASES.items())
def test_source_names_are_parsed_from_the_layer_name(name, expected_names):
    assert find_source_names(Layer(name)) == expected_names


@pytest.mark.parametrize("separator", ["\x1f", "\x1e", ""])
def test_metadata_takes_precedence_over_the_layer_name(separator):
    metadata = separator.join(["[ONNX Layer: a + b]", "[ONNX Layer: x[0]]"])
    assert find_source_names(Layer("other", metadata=metadata)) == ["a + b", "x[0]"]


@pytest.mark.parametrize("version", [10, 11])
def test_layers_have_formats_times_origins_and_findings(version, tmp_path):
    report = load(write_layer_info(tmp_path, build_layer_info(version)), write_profile(tmp_path)).report()
    nodes = index_nodes(report)
    assert report["engine"] == {"name": "tensorrt", "version": None}
    assert report["inputs"] == [{"name": "x", "dtype": "f32", "shape": [1, 3, 4, 4]}]
    assert report["model"]["outputs"] == ["y"]
    assert {name: nodes[name]["time_us"] or 0 for name in TIMES_MS} == {name: 1e3 * ms for name, ms in TIMES_MS.items()}
    assert (nodes[STEM]["origin"], nodes[STEM]["scope"]) == (["/stem/Conv", "/stem/Sigmoid", "/stem/Mul"], ["stem"])
    assert (nodes[STEM]["kernel"], nodes[STEM]["bytes_moved"]) == ("sm80_xmma_fprop", 2 * (48 + 24 + 128))
    [copy] = nodes[INPUT_COPY]["outputs"]
    assert (copy["dtype"], copy["pad_upper"], copy["strides"][2:]) == ("f16", [0, 5, 0, 0], [32, 8])
    assert nodes[INPUT_COPY]["origin"] == ["x"]
    assert nodes["stem copy"]["in_place"]["rule"] == "reformat-concat"
    assert nodes["/Flatten"]["in_place"]["actual"] is True
    assert [(finding["kind"], finding["node"]) for finding in report["findings"][:2]] == [
        ("reorder", nodes[INPUT_COPY]["id"]),
        ("copy", nodes["stem copy"]["id"]),
    ]
    assert (report["summary"]["kernel_launches"], report["summary"]["copy_kernels"]) == (5, 2)


def test_reader_of_a_concatenation_depends_on_every_writer(tmp_path):
    report = load(write_layer_info(tmp_path)).report()
    nodes = index_nodes(report)
    assert nodes["/Flatten"]["inputs"] == [nodes["/side/Conv"]["id"], nodes["stem copy"]["id"]]
    assert nodes["/side/Conv"]["outputs"][0]["strides"] is None
    assert any("inferred" in notice for notice in report["notices"])


def test_reused_scratch_name_connects_to_its_last_writer(tmp_path):
    x, scratch, y = ([make_tensor(name, [4], ("Half",))] for name in ("x", "__myln_k_arg", "y"))
    edges = [(x, scratch), (scratch, scratch), (scratch, y)]
    layers = [
        make_layer(f"__myl_{op}_myl0_0", "kgen", *edge) for op, edge in zip(("Add", "Tran", "Mul"), edges, strict=True)
    ]
    report = load(write_layer_info(tmp_path, layers)).report()
    nodes = report["nodes"]
    assert [node["inputs"] for node in nodes[1:]] == [[node["id"]] for node in nodes[:-1]]
    assert [node["in_place"]["rule"] for node in nodes if node["copies"]] == ["inferred-copy"]
    assert "unknown" in next(line for line in format_terminal_report(report, 200).splitlines() if "Add" in line)


def test_file_without_details_has_only_names_and_times(tmp_path):
    path = write_layer_info(tmp_path, {"Layers": list(TIMES_MS), "Bindings": ["x", "y"]})
    untimed, timed = load(path).report(), load(path, write_profile(tmp_path)).report()
    assert set(untimed["summary"].values()) == {None}
    assert [node["name"] for node in timed["nodes"]] == list(TIMES_MS)
    assert not any(node["inputs"] or node["outputs"] for node in timed["nodes"])
    assert (timed["summary"]["copy_kernels"], timed["summary"]["kernel_time_ms"]) == (None, pytest.approx(0.114))
    assert [finding["time_us"] for finding in timed["findings"]] == [10]
    assert "--profilingVerbosity=detailed" in timed["notices"][0]
    assert load(tmp_path / "profile.json").report()["nodes"] == timed["nodes"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unescaped_and_repeated_names_are_matched(encoding, tmp_path):
    times_ms = [('a "quoted", "name" : \\n', 1.0), ("dir\\卷\t", 2.0), ("same", 3.0), ("same", 4.0)]
    paths = write_layer_info(tmp_path, {"Layers": [name for name, _ in times_ms]}), write_profile(tmp_path, times_ms)
    for path in paths:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert [(node["name"], node["time_us"] / 1e3) for node in load(*paths).report()["nodes"]] == times_ms


def test_timed_optimization_profile_is_selected(tmp_path):
    path = write_layer_info(tmp_path, {"Layers": ["conv", "conv [profile 1]"]})
    report = load(path, write_profile(tmp_path, [("conv [profile 1]", 1.0)])).report()
    assert [(node["name"], node["origin"]) for node in report["nodes"]] == [("conv [profile 1]", ["conv"])]
    assert [node["name"] for node in load(path).report()["nodes"]] == ["conv"]


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (None, "cannot read .*profile.json"),
        ('[{"name": "other", "averageMs": 1}]', "is not the profile of .*1 of its 1 layers .*'other'"),
        ('[{"count": 0}]', "times no layer"),
        (json.dumps([{"name": STEM, "averageMs": -1}]), "corrupt, or is not a profile from trtexec"),
        ('[{"count": 1}, {"na', "corrupt, or is not a profile from trtexec"),
    ],
)
def test_missing_or_mismatched_profile_is_one_line(profile, message, tmp_path):
    if profile:
        (tmp_path / "profile.json").write_text(profile)
    with pytest.raises(InputError, match=message) as raised:
        load(write_layer_info(tmp_path), tmp_path / "profile.json")
    assert "\n" not in str(raised.value)


def test_swapped_files_and_partial_profile_are_reported(tmp_path):
    layers, profile = write_layer_info(tmp_path), write_profile(tmp_path, [(STEM, 1.0)])
    with pytest.raises(InputError, match="is a profile itself"):
        load(profile, layers)
    assert "has no time for 5 of 6 layers" in load(layers, profile).report()["notices"][0]


@pytest.mark.parametrize(
    "content", ['{"Layers": []}', '{"Layers": [3]}', '{"Layers": [{"Name": "a", "Inputs": [{}]}]}', '{"Layers": ["a']
)
def test_corrupt_layer_file_is_rejected(content, tmp_path):
    (tmp_path / "layers.json").write_text(content)
    with pytest.raises(InputError, match="corrupt, or is not TensorRT's layer information"):
        load(tmp_path / "layers.json")


@pytest.mark.parametrize("has_details", [True, False])
@pytest.mark.parametrize("has_times", [True, False])
def test_every_export_accepts_unknown_fields(has_details, has_times, tmp_path):
    path = write_layer_info(tmp_path, None if has_details else {"Layers": list(TIMES_MS)})
    recording = load(path, write_profile(tmp_path) if has_times else None)
    for suffix in (".html", ".md", ".csv", ".svg", ".json"):
        write_report(recording, tmp_path / f"out{suffix}", ReportFilter())
        text = (tmp_path / f"out{suffix}").read_text("utf-8")
        assert "/side/Conv" in text or suffix == ".svg"
        assert "None" not in text or suffix == ".html"
    with pytest.raises(InputError, match="a trace needs start times"):
        write_report(recording, tmp_path / "out.trace", ReportFilter())
    copy_capture(recording, tmp_path / "out.stridescope", include_weights=False)
    for name in ("out.json", "out.stridescope"):
        assert load(tmp_path / name).report() == recording.report()
