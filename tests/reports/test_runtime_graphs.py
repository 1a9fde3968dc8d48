import onnx
import pytest

from reports.runtime_samples import write_runtime_graph
from reports.samples import DETECTOR, record_model
from stridescope.errors import InputError
from stridescope.reports import diff, load
from stridescope.reports.exporters.registry import export_report
from stridescope.reports.exporters.terminal import format_terminal_report


@pytest.mark.parametrize(("counters", "kernel_time"), [(True, 0.043), (False, None)])
def test_each_kernel_counts_once_and_what_is_missing_is_unknown(counters, kernel_time, tmp_path):
    report = load(write_runtime_graph(tmp_path / "run.xml", counters)).report()
    summary = report["summary"]
    assert (summary["kernel_launches"], summary["copy_kernels"], summary["kernel_time_ms"]) == (4, 3, kernel_time)
    assert (summary["bytes_copied"], summary["arena_bytes"]) == (64 * 40 * 40 * 4, None)
    lines = format_terminal_report(report, 200).splitlines()
    assert "unknown" in next(line for line in lines if "crop_2" in line.split())
    assert "arena unknown" in lines[-1]
    export_report(report, tmp_path / "run.json")
    assert load(tmp_path / "run.json").report() == report


@pytest.mark.parametrize("sides", ["ab", "ba"])
def test_openvino_copies_are_listed_with_the_rejecting_rules(sides, tmp_path):
    recordings = load(write_runtime_graph(tmp_path / "run.xml")), record_model(DETECTOR, policy="openvino")
    difference = diff(*(recordings if sides == "ab" else recordings[::-1]))
    assert [(verdict[sides[1]], verdict["openvino"], verdict["ours"]) for verdict in difference["verdicts"]] == [
        ("split_3.1", "no", "no"),
        ("split_3.0", "no", "no"),
        ("concat_11", "yes", "no"),
        (None, "no", None),
    ]
    assert difference["verdicts"][1]["rule"] == "crop-concat-user"
    assert {name for entry in difference["changed"] for name in entry["fields"]} == {"format", "in place"}


@pytest.mark.parametrize(
    ("old", "new"), [("</net>", ""), ('from-layer="0"', 'from-layer="99"'), ('from-layer="0"', 'from-layer="4"')]
)
def test_corrupt_runtime_graph_is_rejected(old, new, tmp_path):
    path = write_runtime_graph(tmp_path / "run.xml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="corrupt, or is not a runtime graph"):
        load(path)


@pytest.mark.parametrize(
    ("consumer", "rule"), [("Sigmoid(low)", "crop-fused-ops"), ("Add(low, x0)", "crop-along-feature")]
)
def test_the_policy_copies_a_crop_that_openvino_fuses_an_activation_into(consumer, rule, tmp_path):
    heading = '<ir_version: 8, opset_import: ["": 17]> g (float[1, 8, 4, 4] x, float[1, 4, 4, 4] x0)'
    body = f"low, high = Split<axis=1>(x) read = {consumer} y = MatMul(read, high)"
    onnx.save(onnx.parser.parse_model(f"{heading} => (float[1, 4, 4, 4] y) {{ {body} }}"), tmp_path / "m.onnx")
    nodes = record_model(tmp_path / "m.onnx", policy="openvino").report()["nodes"]
    assert next(node for node in nodes if node["id"] == "split_0.0")["in_place"]["rule"] == rule
