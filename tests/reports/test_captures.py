import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stridescope
from reports.runtime_samples import write_runtime_graph
from reports.samples import CAPTURE, DETECTOR, VERSION_1_DIRECTORY, get_changed_ops
from stridescope.capture_builder import save_capture
from stridescope.document import Finding, create_document
from stridescope.errors import InputError
from stridescope.messages import apply_message
from stridescope.options import InputSpec, Options
from stridescope.reports import diff, load
from stridescope.reports.recording import CaptureOptions
from stridescope.reports.storage import capture as capture_file
from stridescope.reports.storage.schema import generate_schema_json
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection

SCHEMA_PATH = Path(__file__).parents[2] / "docs" / "report.schema.json"


@pytest.fixture(scope="module")
def live():
    session, document = Session.from_source(DETECTOR, Options(), InputSpec()), create_document()
    for message in stream_inspection(session, run=False):
        apply_message(document, message)
    return session, document


def test_capture_round_trips_the_document_kernels_and_tensors(live, tmp_path):
    session, document = live
    save_capture(session, document, tmp_path / "c.stridescope", CaptureOptions(tensors=True, weights=True))
    recording = load(tmp_path / "c.stridescope")
    assert recording.document == document
    nodes = recording.report()["nodes"]
    assert recording.kernels == {node["id"]: session.get_kernel_source(node["id"]) for node in nodes if node["kernel"]}
    assert set(recording.tensors) == {node["id"] for node in nodes if node["outputs"]}
    [expected] = ReferenceEvaluator(DETECTOR).run(None, {"features": recording.tensors["input_0"]})
    np.testing.assert_allclose(recording.tensors[nodes[-1]["inputs"][0]], expected, atol=1e-4)


def test_a_model_whose_file_name_is_not_unicode_is_captured(live, tmp_path):
    session, document = live
    model = document["model"] | {"name": "caf\udce9", "path": "caf\udce9.onnx"}
    save_capture(session, document | {"model": model}, tmp_path / "c.stridescope", CaptureOptions())
    assert load(tmp_path / "c.stridescope").document["model"]["name"] == r"caf\udce9"


def test_capture_holds_no_weights_unless_requested(live, tmp_path):
    smallest = min(map(onnx.numpy_helper.to_array, onnx.load(DETECTOR).graph.initializer), key=_count_float_elements)
    digits = f"{abs(smallest.flat[0]):.8f}"[:8].encode()
    for options in (CaptureOptions(), CaptureOptions(weights=True)):
        save_capture(*live, tmp_path / "c.stridescope", options)
        with zipfile.ZipFile(tmp_path / "c.stridescope") as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert (digits in content, smallest.tobytes() in content) == (options.weights, options.weights)


def test_the_python_api_captures_compares_and_gives_a_graph(tmp_path):
    model = stridescope.compile(DETECTOR, device="reference")
    [expected] = model.run({"features": np.ones((1, 16, 40, 40), np.float32)}).values()
    model.capture(tmp_path / "c.stridescope", tensors=True)
    recording, graph = load(tmp_path / "c.stridescope"), model.to_networkx()
    [last] = graph.predecessors("output_0")
    np.testing.assert_array_equal(recording.tensors[last], expected)
    assert get_changed_ops(diff(recording, model.record(run=False))) == [[], [], []]


def _count_float_elements(array):
    return array.size if array.dtype.kind == "f" and array.size > 1 else np.inf


def test_the_version_1_capture_opens_whole():
    recording = load(CAPTURE)
    with zipfile.ZipFile(CAPTURE) as archive:
        assert recording.document == json.loads(archive.read("document.json"))
    assert [len(recording.document["stages"]), len(recording.kernels)] == [23, 7]
    assert all("kernel" in source for source in recording.kernels.values())
    assert {node: array.shape for node, array in recording.tensors.items()} == {"conv_15": (1, 4, 40, 40)}
    assert recording.document["ceilings"]["gflops"] > 0


def test_the_version_1_report_opens_whole_and_fits_the_schema():
    stored = json.loads((VERSION_1_DIRECTORY / "detector-block.json").read_text())
    assert stored.items() <= load(VERSION_1_DIRECTORY / "detector-block.json").report().items()
    jsonschema.validate(stored, json.loads(SCHEMA_PATH.read_text()))


def test_the_published_schema_is_current_and_fits_new_reports(hostile):
    schema = json.loads(SCHEMA_PATH.read_text())
    fields = [
        {name: set(record["properties"]) for name, record in candidate["$defs"].items()}
        for candidate in (schema, json.loads(generate_schema_json()))
    ]
    assert fields[0] == fields[1], "run: python -m stridescope.reports.storage.schema > docs/report.schema.json"
    for report in (hostile.report(), hostile.report("import", "Conv")):
        jsonschema.validate(json.loads(json.dumps(report)), schema)
        assert report.keys() == fields[0]["Report"] - {"accuracy", "missing_outputs"}


def test_published_schema_names_do_not_depend_on_class_names():
    expected, class_name = generate_schema_json(), Finding.__name__
    Finding.__name__ = "RenamedFinding"
    try:
        assert generate_schema_json() == expected
    finally:
        Finding.__name__ = class_name


def test_opening_a_capture_or_a_runtime_graph_does_not_import_numpy(tmp_path):
    script = (
        "import sys; from stridescope import reports; reports.diff(*map(reports.load, sys.argv[1:]));"
        " sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, CAPTURE, write_runtime_graph(tmp_path / "run.xml")], check=True)


def rewrite_capture(path, member, change):
    with zipfile.ZipFile(CAPTURE) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if (content := change(old.read(name)) if name == member else old.read(name)) is not None:
                new.writestr(name, content)
    return path


def make_json_editor(change):
    def edit_json(content):
        change(decoded := json.loads(content))
        return json.dumps(decoded)

    return edit_json


CORRUPTION_CASES = {
    "newer": ("capture.json", lambda _: '{"format_version": 2}', r"newer Stridescope \(format 2"),
    "no manifest": ("capture.json", lambda _: None, "no item named 'capture.json'"),
    "truncated": ("document.json", lambda content: content[:999], "corrupt"),
    "wrong type": ("document.json", make_json_editor(lambda d: d["stages"][0].update(added=3)), r"stages\[0\].added"),
    "no graph": ("document.json", make_json_editor(lambda d: d.update(stages=[])), "holds no graph"),
    "missing node": ("document.json", make_json_editor(lambda d: d["stages"][1].update(removed=["x"])), "node 'x'"),
    "cycle": (
        "document.json",
        make_json_editor(lambda d: d["stages"][-2]["changed"][0]["inputs"].append("output_0")),
        "after",
    ),
    "missing kernel": ("kernels.json", lambda _: "[]", "corrupt"),
    "missing tensor": ("tensors/0.npy", lambda _: None, "tensors/0.npy"),
}


@pytest.mark.parametrize(("member", "change", "message"), CORRUPTION_CASES.values(), ids=CORRUPTION_CASES.keys())
def test_corruption_is_reported(member, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(rewrite_capture(tmp_path / "c.stridescope", member, change))


def test_flipped_byte_or_truncation_is_rejected_or_harmless(tmp_path):
    content, path, expected = CAPTURE.read_bytes(), tmp_path / "c.stridescope", load(CAPTURE).document
    for offset in [*range(0, len(content), 997), *range(len(content) - 260, len(content), 3)]:
        for corrupted in (content[:offset], content[:offset] + bytes([content[offset] ^ 0x4A]) + content[offset + 1 :]):
            path.write_bytes(corrupted)
            try:
                recording = load(path)
                dict(recording.tensors)
            except InputError as error:
                assert str(path) in str(error)
            else:
                assert recording.document == expected


def test_a_pickled_tensor_is_not_unpickled(tmp_path):
    np.save(pickled := io.BytesIO(), np.array([{}], object), allow_pickle=True)
    recording = load(rewrite_capture(tmp_path / "c.stridescope", "tensors/0.npy", lambda _: pickled.getvalue()))
    with pytest.raises(InputError, match="allow_pickle"):
        recording.tensors["conv_15"]


def test_an_oversized_member_is_not_unpacked(monkeypatch):
    monkeypatch.setattr(capture_file, "MAX_MEMBER_BYTES", 10_000)
    with pytest.raises(InputError, match="too large"):
        load(CAPTURE)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 7}', "newer"), ('{"format_version": 1}', "missing"), ('{"format_version"', "corrupt")],
)
def test_invalid_json_report_is_rejected(content, message, tmp_path):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "r.json")
