"""How each plugin's runtime-graph layers are read: execution, constants, multiple outputs and unknown sizes."""

import json
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import onnx
import pytest

from reports.samples import record_model
from stridescope.errors import InputError
from stridescope.reports import diff, load
from stridescope.reports.comparison.differences import DocumentComparison, RegressionLimits
from stridescope.reports.comparison.formatting import format_terminal_diff
from stridescope.reports.exporters.registry import export_report
from stridescope.reports.exporters.terminal import format_terminal_report
from stridescope_inspector.cli.main import main
from stridescope_inspector.models.comparison import align_policies
from stridescope_inspector.worker.job import Job
from support import import_openvino

STATIC, DYNAMIC = (1, 8, 4, 4), (-1, 8, 4, 4)
NO_TIME = "not_executed"
DEFAULT_FORMATS = {"CPU": "abcd", "GPU": "bfyx", "other": "NCHW"}


class LayerSpec(NamedTuple):
    type: str
    name: str
    inputs: tuple = ()
    """Each is a layer index, or a (layer index, output index) pair."""
    kernel: str = "unknown_f32"
    time: object = NO_TIME
    shapes: tuple = (STATIC,)
    format: str | None = None
    dtype: str = "f32"


def write_graph(path, plugin, specs):
    net = Element("net", name="runtime_gpu_graph" if plugin == "GPU" else "model", version="11")
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")
    for index, spec in enumerate(specs):
        layer = SubElement(layers, "layer", id=str(index), name=spec.name, type=spec.type)
        SubElement(
            layer, "data", execOrder=str(index), execTimeMcs=str(spec.time), originalLayersNames=spec.name,
            outputLayouts=spec.format or DEFAULT_FORMATS[plugin], outputPrecisions=spec.dtype,
            primitiveType=spec.kernel,
        )  # fmt: skip
        outputs = SubElement(layer, "output")
        for port_id, shape in enumerate(spec.shapes, len(spec.inputs)):
            port = SubElement(outputs, "port", id=str(port_id))
            for size in shape:
                SubElement(port, "dim").text = str(size)
        for slot, edge in enumerate(spec.inputs):
            source, output_index = edge if isinstance(edge, tuple) else (edge, 0)
            ends = {"from-layer": source, "from-port": len(specs[source].inputs) + output_index}
            ends |= {"to-layer": index, "to-port": slot}
            SubElement(edges, "edge", {key: str(value) for key, value in ends.items()})
    ElementTree(net).write(path)
    return path


def read_report(directory, plugin, specs):
    report = load(write_graph(directory / "run.xml", plugin, specs)).report()
    return report, {node["name"]: node for node in report["nodes"]}


INPUT, CONSTANT = LayerSpec("Input", "x"), LayerSpec("Const", "weights")
EXECUTION_CASES = {
    # plugin, layer, has_counters, expected verdict, expected rule id
    "CPU dynamic Reshape has a time": ("CPU", LayerSpec("Reshape", "n", (0, 1), time=1), True, "yes", "inferred-view"),
    "CPU Reshape of a constant": ("CPU", LayerSpec("Reshape", "n", (1, 0), time=1), True, "no", "inferred-copy"),
    "CPU dynamic in-place Split": ("CPU", LayerSpec("Split", "n", (0, 1), time=2), True, "yes", "inferred-view"),
    "CPU dynamic in-place Concat": ("CPU", LayerSpec("Concatenation", "n", (0,), time=2), True, "yes", "inferred-view"),
    "CPU Concat below 1 µs": ("CPU", LayerSpec("Concatenation", "n", (0,), "ref_f32"), True, "no", "inferred-copy"),
    "CPU Transpose": ("CPU", LayerSpec("Transpose", "n", (0, 1), time=9), True, "no", "executed"),
    "CPU Transpose, counters off": ("CPU", LayerSpec("Transpose", "n", (0, 1)), False, "no", "inferred-copy"),
    "CPU merged Reorder": ("CPU", LayerSpec("Reorder", "n_fake", (0,), "reorder_f32", 1), True, "yes", "inferred-view"),
    "CPU Reorder of the same bytes": (
        "CPU", LayerSpec("Reorder", "n", (0,), "reorder_f32", format="bacd"), True, "yes", "inferred-view",
    ),
    "CPU Reorder without evidence": (
        "CPU", LayerSpec("Reorder", "n", (0,), "reorder_f32", format="acdb"), False, "unknown", "not-recorded",
    ),
    "GPU Reshape with a time": ("GPU", LayerSpec("Reshape", "n", (0,), "undef", 1), True, "yes", "inferred-view"),
    "GPU Reshape with a kernel": ("GPU", LayerSpec("Reshape", "n", (0,), "reshape_ref", 4), True, "no", "executed"),
    "GPU skipped Permute": (
        "GPU", LayerSpec("Permute", "n", (0,), "permute_ref", shapes=(DYNAMIC,)), True, "yes", "not-executed",
    ),
    "GPU dynamic Permute, counters off": (
        "GPU", LayerSpec("Permute", "n", (0,), "permute_ref", shapes=(DYNAMIC,)), False, "unknown", "not-recorded",
    ),
    "GPU static Permute, counters off": ("GPU", LayerSpec("Permute", "n", (0,), "ref"), False, "no", "inferred-copy"),
    "other plugin, no kernel": ("other", LayerSpec("Reshape", "n", (0,), time=1), True, "unknown", "not-recorded"),
    "other plugin with a kernel": ("other", LayerSpec("Concat", "n", (0,), "dma", 3), True, "no", "executed"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("plugin", "layer", "has_counters", "verdict", "rule_id"), EXECUTION_CASES.values(), ids=EXECUTION_CASES.keys()
)
def test_verdict_names_its_evidence(plugin, layer, has_counters, verdict, rule_id, tmp_path):
    consumer = LayerSpec("Eltwise", "consumer", (2,), "jit_f32", 5 if has_counters else NO_TIME)
    report, nodes = read_report(tmp_path, plugin, [INPUT, CONSTANT, layer, consumer])
    record, summary = nodes[layer.name]["in_place"], report["summary"]
    assert (record["planned"], record["rule"]) == (verdict, rule_id)
    assert record["reason"].startswith("Inferred") == rule_id.startswith("inferred")
    expected_totals = {"yes": (0, 0), "no": (1, 512), "unknown": (None, None)}[verdict]
    assert (summary["copy_kernels"], summary["bytes_copied"]) == expected_totals
    assert ("copies unknown" in format_terminal_report(report, 200)) == (verdict == "unknown")
    export_report(report, tmp_path / "run.json")
    assert load(tmp_path / "run.json").report() == report


def test_constant_subgraph_has_no_verdict(tmp_path):
    specs = [
        INPUT,
        CONSTANT,
        LayerSpec("Convert", "decompress", (1,), "ref_f16"),
        LayerSpec("Transpose", "transpose", (2, 1)),
        LayerSpec("Reshape", "reshape", (3, 1)),
        LayerSpec("RandomUniform", "random", (1,), "ref_f32"),
        LayerSpec("Eltwise", "sum", (0, 4, 5), "jit_f32"),
        LayerSpec("Output", "y", (4,), shapes=()),
    ]
    report, nodes = read_report(tmp_path, "CPU", specs)
    constants = {name for name, node in nodes.items() if node["category"] == "constant"}
    assert constants == {"weights", "decompress", "transpose", "reshape"}
    assert not any(node["in_place"] for node in nodes.values())
    assert (report["summary"]["kernel_launches"], report["summary"]["copy_kernels"]) == (2, 0)


def test_every_output_of_a_layer_is_read(tmp_path):
    specs = [
        INPUT,
        LayerSpec("Split", "split", (0,), "ref_f32", 3, ((1, 3, 4, 4), (1, 5, 4, 4))),
        LayerSpec("TopK", "top", ((1, 1),), "ref_f32", 2, ((1, 2, 4, 4),) * 2, "acdb,abcd", "bf16,i32"),
        LayerSpec("Eltwise", "sum", ((2, 1), (1, 0)), "jit_f32", 1, dtype="boolean"),
    ]
    report, nodes = read_report(tmp_path, "CPU", specs)
    assert [tensor["shape"] for tensor in nodes["split"]["outputs"]] == [[1, 3, 4, 4], [1, 5, 4, 4]]
    top_outputs = [(tensor["dtype"], tensor["format"], tensor["bytes"]) for tensor in nodes["top"]["outputs"]]
    assert top_outputs == [("bf16", "acdb", 64), ("i32", "abcd", 128)]
    assert (nodes["top"]["ports"], nodes["sum"]["ports"], nodes["sum"]["outputs"][0]["bytes"]) == ([1], [1, 0], 128)
    assert report["summary"]["bytes_copied"] == 512


@pytest.mark.parametrize("fields", [{"shapes": (DYNAMIC,)}, {"dtype": "dynamic"}])
@pytest.mark.parametrize("plugin", ["CPU", "GPU"])
def test_unknown_size_is_not_a_figure(plugin, fields, tmp_path):
    copy = LayerSpec("Reorder", "known", (0,), "jit_f32", 2)
    report, _ = read_report(tmp_path, plugin, [INPUT, copy, copy._replace(name="unknown", time=7, **fields)])
    assert [finding["bytes"] for finding in report["findings"]] == [None, 512]
    assert (report["summary"]["copy_kernels"], report["summary"]["bytes_copied"]) == (2, None)
    assert "2 copies, size unknown" in format_terminal_report(report, 200)


def test_copy_limit_requires_a_known_count(tmp_path):
    layer = LayerSpec("Reorder", "n", (0,), "reorder_f32", format="acdb")
    document = load(write_graph(tmp_path / "run.xml", "CPU", [INPUT, layer])).document
    with pytest.raises(InputError, match="which A does not have"):
        DocumentComparison(document, document).build_diff(RegressionLimits(new_copies=0))


@pytest.fixture
def split_model_path(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1, 8, 4, 4] x) => (float[1, 4, 4, 4] y)'
        "{ [split] low, high = Split<axis=1>(x) [sum] y = Add(low, high) }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def write_split_run(directory, plugin):
    split = LayerSpec("Split", "split", (0,), "ref_f32", 3, ((1, 4, 4, 4),) * 2)
    total = LayerSpec("Eltwise", "sum", ((1, 0), (1, 1)), "jit_f32", 1, ((1, 4, 4, 4),))
    return write_graph(directory / "run.xml", plugin, [INPUT, split, total, LayerSpec("Output", "y", (2,), shapes=())])


@pytest.mark.parametrize(("plugin", "expected_policy"), [("GPU", "openvino"), ("CPU", "best"), ("other", "best")])
def test_only_a_gpu_run_selects_the_openvino_policy(plugin, expected_policy, split_model_path, tmp_path):
    _, model_job = align_policies(Job(str(write_split_run(tmp_path, plugin))), Job(str(split_model_path)))
    assert model_job.options.policy == expected_policy


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("policy", ["best", "openvino"])
def test_cpu_run_is_not_explained_by_gpu_rules(policy, is_reversed, split_model_path, tmp_path):
    recordings = [load(write_split_run(tmp_path, "CPU")), record_model(split_model_path, policy=policy)]
    record = diff(*(recordings[::-1] if is_reversed else recordings))
    [verdict] = record["verdicts"]
    assert (verdict["openvino"], verdict["ours"], verdict["rule"], verdict["reason"]) == ("no", "yes", None, None)
    assert "No rule is shown" in format_terminal_diff(record, 300)
    # Both crops belong to the one Split layer, and `abcd` is `bfyx`.
    assert record["added"] == record["removed"] == []
    assert {name for entry in record["changed"] for name in entry["fields"]} == {"in place"}


@pytest.mark.slow
@pytest.mark.parametrize("has_counters", [True, False])
def test_runtime_graph_of_the_cpu_plugin(has_counters, tmp_path, capsys):
    openvino = import_openvino()
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 8, 64] x) => (float[n, 8, 24] y, float[n, 320] z)'
        "<int64[2] lengths = {24, 40}, int64[2] target = {0, 320}>"
        "{ [split] low, high = Split<axis=2>(x, lengths) y = Softmax(low) scores = Softmax(high)"
        "  [reshape] flat = Reshape(scores, target) z = Softmax(flat) }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "model.onnx", "CPU", {"PERF_COUNT": has_counters})
    compiled([np.ones((16, 8, 64), np.float32)])
    openvino.serialize(compiled.get_runtime_model(), tmp_path / "run.xml")
    nodes = {node["name"]: node for node in load(tmp_path / "run.xml").report()["nodes"]}
    assert [tensor["shape"] for tensor in nodes["split"]["outputs"]] == [[16, 8, 24], [16, 8, 40]]
    assert (nodes["split"]["copies"], nodes["reshape"]["in_place"]["rule"]) == (True, "inferred-view")
    assert main(["diff", str(tmp_path / "run.xml"), str(tmp_path / "model.onnx"), "--no-run", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["b"]["options"]["policy"], {verdict["rule"] for verdict in record["verdicts"]}) == ("best", {None})
