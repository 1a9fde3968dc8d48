"""The summary of a model: totals that add up, and unknown values that stay unknown."""

import json

import numpy as np
import onnx
import pytest

import stridescope
from reports.decoder_model import HIDDEN_SIZE, write_decoder, write_unknown_op_model
from reports.runtime_samples import write_runtime_graph
from stridescope import Builder, reports
from stridescope.reports.exporters.markdown import format_markdown_report
from stridescope.reports.exporters.terminal import format_terminal_report
from stridescope.reports.layout_text import explain_padding, format_format_name, get_common_format_name
from stridescope.reports.summary.cache import find_cache
from stridescope.reports.summary.text import format_summary
from stridescope.reports.totals import get_total_time_us
from stridescope_resources import EXAMPLES
from support import get_device, import_onnxruntime

DETECTOR = EXAMPLES[0].path
METRICS = ("node_count", "copy_count", "time_us", "flops", "bytes_moved", "parameter_count", "weight_bytes")


@pytest.fixture(scope="module")
def recording():
    return stridescope.compile(DETECTOR, get_device(), policy="openvino").record()


def index_rows(rows):
    return {row["name"]: row for row in rows}


def test_each_grouping_adds_up_to_the_report(recording):
    summary, report = recording.summarize(), recording.report()
    for rows in (summary["by_op"], summary["by_dtype"], [*summary["blocks"], summary["outside_blocks"]]):
        for metric in METRICS:
            assert sum(row[metric] for row in rows) == pytest.approx(summary["total"][metric]), metric
    assert summary["total"]["time_us"] == pytest.approx(report["summary"]["kernel_time_ms"] * 1e3, rel=1e-3)
    assert summary["total"]["flops"] == sum(node["flops"] for node in report["nodes"])
    file_record = report["model"]["file"]
    assert [summary[key] for key in ("parameter_count", "weight_bytes", "opsets")] == [
        file_record["parameter_count"], file_record["weight_bytes"], {"ai.onnx": 18},
    ]  # fmt: skip
    assert index_rows(summary["by_op"])["Conv"]["parameter_count"] == summary["parameter_count"] - 3
    assert json.loads(json.dumps(summary)) == summary


def test_findings_are_grouped_by_their_rule(recording):
    groups, report = recording.summarize()["findings"], recording.report()
    assert {group["rule"]: group["count"] for group in groups} == {
        "crop-concat-user": 2, "concat-many-users": 1, "reshape-is-output": 1,
    }  # fmt: skip
    crops = next(group for group in groups if group["op"] == "Crop")
    times = [finding["time_us"] for finding in report["findings"] if finding["node"].startswith("split")]
    assert (crops["time_us"], crops["bytes"]) == (pytest.approx(sum(times)), 2 * 16 * 40 * 40 * 4)
    assert crops["latency_share"] == pytest.approx(sum(times) / get_total_time_us(report))
    assert [group["time_us"] for group in groups] == sorted((group["time_us"] for group in groups), reverse=True)


@pytest.mark.parametrize("format_report", [lambda report: format_terminal_report(report, 200), format_markdown_report])
def test_a_filtered_report_totals_its_nodes_and_findings(recording, format_report):
    text = format_report(recording.report(matching="^Crop$"))
    assert "2 matching nodes: " in text and "410 kB moved, 2 copies" in text
    assert "2 findings with 1 cause: " in text


def test_a_json_report_gives_the_same_totals(recording, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(recording.report()))
    expected, actual = recording.summarize(), reports.load(tmp_path / "report.json").summarize()
    for key in ("total", "memory", "findings", "producer"):
        assert actual[key] == expected[key]
    # A report has no import stage, so it cannot tell which node a folded weight went to.
    rows, expected_row = index_rows(actual["by_op"]), index_rows(expected["by_op"])["Conv"]
    assert (rows["Conv"]["time_us"], rows["Conv"]["flops"]) == (expected_row["time_us"], expected_row["flops"])
    assert rows["Conv"]["parameter_count"] + rows["unknown"]["parameter_count"] == expected["parameter_count"]


def test_a_version_1_capture_counts_its_imported_constants(request):
    summary = reports.load(request.path.parent / "v1" / "detector-block.stridescope").summarize()
    assert (summary["producer"], summary["opsets"], summary["parameter_count"]) == (None, None, 7151)


def test_what_a_profile_lacks_is_unknown(tmp_path):
    summary = reports.load(write_runtime_graph(tmp_path / "run.xml")).summarize()
    convolution = summary["by_op"][0]
    assert convolution["time_us"] == 30
    assert [convolution[key] for key in ("flops", "parameter_count", "weight_bytes")] == [None] * 3
    assert summary["total"]["flops"] is None
    assert (summary["parameter_count"], summary["memory"]["weight_bytes"]) == (None, None)
    text = format_summary(summary, 120)
    assert "parameters unknown" in text and "weights unknown, activations unknown" in text


def test_a_model_with_an_unknown_op_has_all_its_weights_and_the_other_ops_costs(tmp_path):
    summary = stridescope.summarize(write_unknown_op_model(tmp_path))
    assert (summary["producer"], summary["parameter_count"], summary["weight_bytes"]) == ("unit", 20, 72)
    rows = {name.rpartition(".")[2]: row for name, row in index_rows(summary["by_op"]).items()}
    assert {name: row["parameter_count"] for name, row in rows.items()} == {"MatMul": 16, "Mystery placeholder": 4}
    assert rows["MatMul"]["time_us"] > 0 and rows["Mystery placeholder"]["flops"] is None
    assert index_rows(summary["by_dtype"])["f16"]["weight_bytes"] == 8
    assert [problem["op"].rpartition(".")[2] for problem in summary["problems"]] == ["Mystery placeholder"]


def test_a_branch_that_has_not_run_makes_sums_lower_bounds(tmp_path):
    branch = "g () => (float[1, 2] z) <float[2, 2] {0} = {{1, 2, 3, {1}}}> {{ z = MatMul(negated, {0}) }}"
    text = f"""<ir_version: 8, opset_import: ["": 18]> g (float[1, 2] x, bool c) => (float[1, 2] y) {{
        negated = Neg(x)
        y = If<then_branch = {branch.format("a", 4)}, else_branch = {branch.format("b", 5)}>(c) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "branch.onnx")
    model = stridescope.compile(tmp_path / "branch.onnx", get_device())
    planned, timed = model.summarize(run=False), model.summarize()
    matmul = index_rows(planned["by_op"])["MatMul"]
    assert (matmul["flops"], matmul["parameter_count"]) == (None, 8)
    assert (planned["total"]["flops"], planned["total"]["lower_bounds"]) == (2, ["flops", "bytes_moved"])
    assert "≥2" in format_summary(planned, 120)
    assert (index_rows(timed["by_op"])["MatMul"]["flops"], "flops" in timed["total"]["lower_bounds"]) == (8, False)


def test_blocks_total_their_instances():
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", [1, 4, 8, 8])
    for _ in range(5):
        y = builder.elementwise("relu", builder.conv(x, rng.standard_normal((4, 4, 3, 3), np.float32), pad=1))
        x = builder.elementwise("add", x, builder.conv(y, rng.standard_normal((4, 4, 1, 1), np.float32)))
    summary = stridescope.summarize(builder.graph(y=x), run=False, device="reference")
    [block] = summary["blocks"]
    assert (block["repeat_count"], block["parameter_count"], block["time_us"]) == (5, 5 * 160, None)
    assert block["flops"] == summary["total"]["flops"] > 0
    assert f"{block['name']} ×5" in format_summary(summary, 120)


@pytest.mark.parametrize("names", [("past_key", "present_key"), ("a", "b")], ids=["conventional", "arbitrary"])
def test_memory_of_a_decoder(names, tmp_path):
    model = stridescope.compile(write_decoder(tmp_path, *names), "reference")
    inputs = {"input_ids": np.zeros((2, 3), np.int64), names[0]: np.zeros((2, 7, HIDDEN_SIZE), np.float32)}
    recording = model.record(inputs, run=False)
    cache, summary = find_cache(recording.document), recording.summarize()
    assert (cache.output_names, cache.past_dims, cache.token_input["name"]) == ([names[1]], ["old"], "input_ids")
    memory = summary["memory"]
    assert memory["cache_bytes"] == 2 * 10 * HIDDEN_SIZE * 4
    assert memory["activation_bytes"] + memory["cache_bytes"] == recording.report()["summary"]["arena_bytes"]
    # The tied embedding counts once.
    assert {row["name"]: row["parameter_count"] for row in summary["by_op"] if row["parameter_count"]} == {
        "GatherColumns": 128, "MatMul": 64,
    }  # fmt: skip


def test_another_engine_has_times_and_parameters_but_no_flops(tmp_path):
    import_onnxruntime()
    summary = stridescope.summarize(write_decoder(tmp_path), engine="onnxruntime")
    assert (summary["engine"]["name"], summary["total"]["flops"]) == ("onnxruntime", None)
    assert summary["total"]["time_us"] > 0
    assert sum(row["parameter_count"] for row in summary["by_op"] if row["node_count"]) == 192
    assert (summary["memory"]["weights_from"], summary["memory"]["cache_bytes"]) == ("file", 256 * HIDDEN_SIZE * 4)


@pytest.mark.parametrize(
    ("format_name", "rank", "expected"),
    [
        ("bfyx", 4, "NCHW"),
        ("byxf", 4, "NHWC"),
        ("bzyxf", 5, "NDHWC"),
        ("b_fs_yx_fsv16", 4, "nChw16c"),
        ("bfyx", 3, "row-major"),
        ("os_yxi_osv64", 4, ""),
        ("acdb", 4, ""),
    ],
)
def test_common_format_names(format_name, rank, expected):
    assert get_common_format_name(format_name, rank) == expected


def test_padding_is_explained_as_a_window_or_a_halo(recording):
    tensors = {node["id"]: node["outputs"][0] for node in recording.report()["nodes"] if node["outputs"]}
    assert format_format_name(tensors["conv_15"]) == "bfyx (NCHW)"
    assert explain_padding(tensors["conv_15"]) == [
        "f 0|8: on axis 1 (features), the buffer has 0 elements before this tensor and 8 after it."
        " They hold other data."
    ]
    assert [sentence.endswith("a halo of zeros.") for sentence in explain_padding(tensors["conv_4"])] == [True, True]
    assert "has 1 element before" in explain_padding(tensors["conv_4"])[0]
    assert explain_padding(tensors["conv_0"]) == []
