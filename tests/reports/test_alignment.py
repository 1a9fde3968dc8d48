import itertools
from functools import cache

import onnx
import pytest

import stridescope
from reports.onnxruntime_samples import save_onnxruntime_run
from reports.samples import ATTENTION, DETECTOR, record_model
from reports.tensorrt_samples import SOURCE_MODEL, STEM, write_layer_info, write_profile
from stridescope.reports import diff, load
from stridescope.reports.comparison.alignment import AlignedPlan, align_plans
from stridescope.reports.comparison.formatting import format_markdown_diff, format_terminal_diff
from stridescope.reports.comparison.source_keys import SourceKeys
from stridescope.reports.exporters.registry import export_report
from support import import_onnxruntime, import_openvino

GROUPING_CASES = {
    "equal fusion": (["ab", "c"], ["ab", "c"], {"ab", "c"}),
    "one side fuses more": (["abc"], ["a", "bc"], {"abc"}),
    "overlapping fusion": (["ab", "c", "d"], ["a", "bc", "d"], {"abc", "d"}),
    "decomposed op": (["a", "a", "b"], ["a", "b"], {"a", "b"}),
    "eliminated op": (["a", "b"], ["a"], {"a", "b"}),
    "mask absorbed by two layers": (["ma", "mb"], ["m", "a", "b"], {"m", "a", "b"}),
}


@cache
def record_on_engine(path, engine):
    if engine != "opencl":
        {"onnxruntime": import_onnxruntime, "openvino": import_openvino}[engine]()
    return stridescope.compile(path, engine=engine).record()


@pytest.fixture
def tensorrt_run(tmp_path):
    return load(write_layer_info(tmp_path), write_profile(tmp_path))


@pytest.fixture(scope="module")
def source_recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "block.onnx"
    onnx.save(onnx.parser.parse_model(SOURCE_MODEL), path)
    return record_model(path)


def assert_rows_partition_both_plans(a, b):
    difference = diff(a, b)
    rows = difference["alignment"]
    for key, recording in zip("ab", (a, b), strict=True):
        node_ids = [node["id"] for row in rows for node in row[key]["nodes"]]
        assert len(node_ids) == len(set(node_ids))
        total_us = sum(node["time_us"] or 0 for node in recording.report()["nodes"])
        assert sum(row[key]["time_us"] or 0 for row in rows) == pytest.approx(total_us)
    magnitudes = [abs(row["difference_us"] or 0) for row in rows]
    assert magnitudes == sorted(magnitudes, reverse=True)
    return difference


@pytest.mark.parametrize(("a_sets", "b_sets", "expected_rows"), GROUPING_CASES.values(), ids=GROUPING_CASES.keys())
def test_row_is_the_smallest_set_that_neither_side_fuses_further(a_sets, b_sets, expected_rows, tensorrt_run):
    template = next(node for node in tensorrt_run.report()["nodes"] if node["name"] == STEM)
    keys = [{str(index): list(letters) for index, letters in enumerate(sets)} for sets in (a_sets, b_sets)]
    plans = [AlignedPlan({node_id: template | {"id": node_id} for node_id in side}) for side in keys]
    assert {"".join(sorted(row["sources"])) for row in align_plans(*plans, SourceKeys(*keys, {}))} == expected_rows


def test_source_node_that_two_nodes_claim_stays_with_the_one_that_reads_its_result(source_recording):
    model = {node["name"]: node for node in source_recording.document["stages"][0]["added"]}
    conv, side, concat, flatten = (model[name]["id"] for name in ("/stem/Conv", "/side/Conv", "/Concat", "/Flatten"))
    template = source_recording.report()["nodes"][-2]
    keys = {"early": [conv, concat], "late": [concat, flatten]}, {key: [key] for key in (conv, side, concat, flatten)}
    plans = [AlignedPlan({node_id: template | {"id": node_id} for node_id in side_keys}) for side_keys in keys]
    rows = align_plans(*plans, SourceKeys(*keys, {node["id"]: node for node in model.values()}))
    assert sorted(row["sources"] for row in rows) == [["/Concat", "/Flatten"], ["/side/Conv"], ["/stem/Conv"]]


def test_tensorrt_file_aligns_with_its_model_by_name(tensorrt_run, source_recording):
    difference = assert_rows_partition_both_plans(tensorrt_run, source_recording)
    rows = {row["name"]: row for row in difference["alignment"]}
    assert rows["/stem/Conv"]["sources"] == ["/stem/Conv", "/stem/Sigmoid", "/stem/Mul"]
    [stem] = rows["/stem/Conv"]["a"]["nodes"]
    assert (stem["source_ops"], stem["formats"]) == (["Conv", "Sigmoid", "Mul"], ["b_yx_fs_fsv8"])
    assert [rows[name]["a"]["copy_count"] for name in ("x", "/Concat", "/Flatten")] == [1, 1, 0]
    assert (rows["/Flatten"]["a"]["time_us"], rows["/Flatten"]["b"]["time_us"]) == (0, None)
    assert difference["verdicts"] == []
    for text in (format_terminal_diff(difference, 120), format_terminal_diff(difference, 200)):
        assert "CaskConvolution(Conv+Sigmoid+Mul)" in text
        assert "In the plan" not in text
    assert "Side by side" in format_markdown_diff(difference)
    assert max(map(len, format_terminal_diff(difference, 80).splitlines())) <= 80


def test_opaque_region_covers_the_nodes_between_its_ends(source_recording, tmp_path):
    region = "{ForeignNode[/stem/Sigmoid.../Concat]}"
    recording = load(write_profile(tmp_path, [("/stem/Conv", 1.0), (region, 2.0), ("plugin", 3.0)]))
    rows = assert_rows_partition_both_plans(recording, source_recording)["alignment"]
    # Our plan fuses the Conv with the Sigmoid, which joins the first two layers.
    assert sorted((len(row["sources"]), len(row["a"]["nodes"])) for row in rows if row["a"]["nodes"]) == [
        (0, 1),
        (5, 2),
    ]


def test_two_saved_runs_align_without_the_model(tensorrt_run, tmp_path):
    unfused = load(write_profile(tmp_path, [("/stem/Conv", 0.06), ("PWN(/stem/Sigmoid, /stem/Mul)", 0.04)]))
    first_row = assert_rows_partition_both_plans(tensorrt_run, unfused)["alignment"][0]
    assert (first_row["name"], len(first_row["b"]["nodes"]), first_row["difference_us"]) == ("/stem/Conv", 2, 50)


def test_unrelated_files_are_reported_as_such(tensorrt_run):
    assert "no layer name in common" in format_terminal_diff(diff(tensorrt_run, record_model(ATTENTION)), 200)


def test_own_engine_has_no_alignment(source_recording):
    assert diff(source_recording, source_recording)["alignment"] == []


@pytest.mark.parametrize(
    "engines",
    [
        pytest.param(pair, marks=[pytest.mark.slow] if "openvino" in pair else [], id="-".join(pair))
        for pair in itertools.combinations(("opencl", "onnxruntime", "openvino"), 2)
    ],
)
def test_live_engines_align_by_source_node(engines):
    difference = assert_rows_partition_both_plans(*(record_on_engine(DETECTOR, engine) for engine in engines))
    assert tuple(difference[key]["engine"]["name"] for key in "ab") == engines
    assert all(row["a"]["nodes"] and row["b"]["nodes"] for row in difference["alignment"])
    for row in difference["alignment"]:
        for key in "ab":
            assert sum("Conv" in node["source_ops"] for node in row[key]["nodes"]) <= 1


def test_saved_run_and_json_report_align_like_the_live_engine(tmp_path):
    def list_rows(a, b):
        rows = assert_rows_partition_both_plans(a, b)["alignment"]
        return sorted([[node["op"] for node in row[key]["nodes"]] for key in "ab"] for row in rows)

    own, live = record_on_engine(DETECTOR, "opencl"), record_on_engine(DETECTOR, "onnxruntime")
    export_report(live.report(), tmp_path / "live.json")
    assert list_rows(own, load(tmp_path / "live.json")) == list_rows(own, live)
    assert list_rows(own, load(*save_onnxruntime_run(DETECTOR, tmp_path))) == list_rows(own, live)
