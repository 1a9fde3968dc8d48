import json
import statistics

import pytest

from reports.onnxruntime_samples import save_onnxruntime_run
from reports.samples import ATTENTION, CAPTURE, DETECTOR
from stridescope.errors import InputError
from stridescope.reports import load


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    return save_onnxruntime_run(DETECTOR, tmp_path_factory.mktemp("run"), sizes=[1] * 4)


def write_events(path, events):
    path.write_text(json.dumps(events))
    return path


def test_nodes_have_shapes_categories_and_median_times(saved_run):
    report, events = load(*saved_run).report(), json.loads(saved_run[1].read_text())
    nodes = [node for node in report["nodes"] if node["category"] not in ("io", "constant")]
    assert (report["engine"]["name"], report["device"]["kind"]) == ("onnxruntime", "cpu")
    for node in nodes:
        durations = [event["dur"] for event in events if event["name"] == f"{node['name']}_kernel_time"]
        assert node["time_us"] is not None
        assert not durations or node["time_us"] == statistics.median(durations[1:])
        assert node["outputs"][0]["shape"]
        assert node["category"] != "unknown"
    assert {"Split", "Concat"} <= {node["op"] for node in nodes if node["copies"]}


def test_reorders_that_another_session_numbered_differently_keep_their_times(saved_run, tmp_path):
    events = json.loads(saved_run[1].read_text())
    for event in events:
        if event["name"].startswith("Reorder"):
            event["name"] = f"Other{event['name']}"
    renamed_report = load(saved_run[0], write_events(tmp_path / "p.json", events)).report()
    assert renamed_report["nodes"] == load(*saved_run).report()["nodes"]


def test_only_runs_at_the_last_shapes_are_timed(tmp_path):
    report = load(*save_onnxruntime_run(ATTENTION, tmp_path, sizes=[2, 2, 3])).report()
    assert report["inputs"][0]["shape"][:2] == [3, 3]
    assert [notice.split(";")[0] for notice in report["notices"]] == [
        "the profile has runs at several shapes",
        "times are of one run, which includes the warm-up",
    ]


def test_files_that_do_not_belong_together_get_one_line(saved_run, tmp_path):
    model, profile = saved_run
    (tmp_path / "cut.json").write_bytes(profile.read_bytes()[:3000])
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:300])
    for paths, message in [
        ((DETECTOR, profile), "is not the profile of .* optimized_model_filepath"),
        ((profile,), "open the optimized model"),
        ((profile, model), "is a profile itself"),
        ((model, tmp_path / "absent.json"), "cannot read"),
        ((model, tmp_path / "cut.json"), "corrupt, or is not a profile from ONNX Runtime"),
        ((model, write_events(tmp_path / "empty.json", [])), "has no complete run"),
        ((tmp_path / "cut.onnx", profile), "corrupt, or is not an ONNX model"),
        ((CAPTURE, profile), "takes no profile"),
    ]:
        with pytest.raises(InputError, match=message) as raised:
            load(*paths)
        assert "\n" not in str(raised.value)
