import csv
import io
import json

import numpy as np
import onnx
import pytest
from rich.cells import cell_len

import stridescope
from stridescope.document import create_document
from stridescope.errors import InputError
from stridescope.files import open_atomic
from stridescope.messages import apply_message
from stridescope.options import InputSpec, Options
from stridescope.reports import build_layout_report, formatting
from stridescope.reports.exporters.csv import format_csv_report
from stridescope.reports.exporters.registry import export_report
from stridescope.reports.exporters.terminal import format_terminal_report
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection
from stridescope_resources import EXAMPLES

NAME = '=1+1,"<b>卷积卷积卷积卷积卷积卷积"\n\x1b[31m'


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    model, path = onnx.load(EXAMPLES[0].path), tmp_path_factory.mktemp("model") / "named.onnx"
    next(node for node in model.graph.node if node.op_type == "Concat").name = NAME
    onnx.save(model, path)
    document = create_document()
    for message in stream_inspection(Session.from_source(str(path), Options(), InputSpec())):
        apply_message(document, message)
    return document


def test_the_json_report_merges_the_last_stage_with_the_run(document, tmp_path):
    export_report(build_layout_report(document), tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 1
    assert report["passes"][-1]["node_count"] == len(report["nodes"])
    assert sum(node["launches"] for node in report["nodes"]) == report["summary"]["kernel_launches"]
    assert all(node["time_us"] > 0 for node in report["nodes"] if node["launches"])
    crop = next(node for node in report["nodes"] if node["op"] == "Crop")
    assert (crop["in_place"]["actual"], crop["runs_on"], crop["outputs"][0]["shape"]) == (
        True,
        "nothing",
        [1, 16, 40, 40],
    )


def test_a_model_that_was_only_imported_still_has_a_report(document):
    report = build_layout_report(document | {"stages": document["stages"][:1], "outcome": None})
    assert report["summary"]["kernel_launches"] is None
    assert "Split" in format_terminal_report(report, 100)


def test_csv_keeps_a_name_in_one_cell_and_out_of_formulas(document):
    report = build_layout_report(document)
    rows = list(csv.DictReader(io.StringIO(format_csv_report(report), newline="")))
    assert len(rows) == len(report["nodes"])
    assert [row["name"] for row in rows if "1+1" in row["name"]] == [f"'{NAME}"]


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_the_table_fits_the_terminal_and_holds_no_control_codes(document, width):
    lines = format_terminal_report(build_layout_report(document), width).split("\n")
    assert max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)
    assert any(line.startswith("name") and line.endswith(("time", "kernel")) for line in lines)


def test_an_interrupted_export_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(candidate, candidate.read_text()) for candidate in tmp_path.iterdir()] == [(path, "old")]


def test_an_export_never_overwrites_its_input_by_another_name(document, tmp_path):
    (tmp_path / "model.onnx").write_text("model")
    (tmp_path / "alias.json").hardlink_to(tmp_path / "model.onnx")
    with pytest.raises(InputError, match="it is an input"):
        export_report(build_layout_report(document), tmp_path / "alias.json", [str(tmp_path / "model.onnx")])


FORMATTING_CASES = [
    (formatting.format_shape, [1, "n + 1", "2*n"], "1×(n + 1)×(2*n)"),
    (formatting.format_shape, ["batch*sequence", 768], "(batch*sequence)×768"),
    (formatting.format_shape, ["max(n - 1, 0)", "n//2", "past_length"], "max(n - 1, 0)×(n//2)×past_length"),
    (formatting.format_shape, [], "scalar"),
    (formatting.format_microseconds, 1234.5, "1.23 ms"),
    (formatting.format_microseconds, 0.0, "0.00 µs"),
    (formatting.format_bytes, 3_276_800, "3.28 MB"),
    (formatting.format_padding, {"pad_lower": [0, 16, 1, 0], "pad_upper": [0, 0, 1, 0]}, "f 16|0, y 1|1"),
    (formatting.format_padding, {"pad_lower": None, "pad_upper": None, "strides": [2]}, "strided"),
    (formatting.format_verdict, {"planned": "at-run-time", "actual": False}, "no (at run time)"),
]


@pytest.mark.parametrize(("format_value", "value", "expected"), FORMATTING_CASES)
def test_formatting(format_value, value, expected):
    assert format_value(value) == expected


def test_a_reason_has_the_numbers_of_the_run():
    builder = stridescope.Builder()
    x = builder.input("x", ["rows", 3, 4])
    flat = builder.reshape(builder.permute(x, [0, 2, 1]), [0, 12])
    model = stridescope.compile(builder.graph(y=builder.softmax(flat, [1])), device="reference")
    model.run({"x": np.zeros((5, 3, 4), np.float32)})
    [finding] = (
        candidate
        for candidate in model.report(run=False)["findings"]
        if candidate["node"] == flat.id and candidate["blamed"]
    )
    assert "[5, 4, 3]" in finding["cause"] and "[5, 12]" in finding["cause"] and "rows" not in finding["cause"]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(["batch", 192, 7], "batch×192×7"), (["batch", 192, "max(length[0], 0)"], "batch×192×…"), ([], "scalar")],
)
def test_long_symbolic_sizes_are_elided(shape, expected):
    assert formatting.format_abbreviated_shape(shape, 16) == expected
