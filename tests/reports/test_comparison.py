from copy import deepcopy
from itertools import product

import onnx
import pytest
from rich.cells import cell_len

import support
from reports.samples import (
    ATTENTION,
    CAPTURE,
    CNN,
    DETECTOR,
    VERSION_1_DIRECTORY,
    get_changed_ops,
    insert_relu,
    record_model,
    shuffle_node_names,
)
from stridescope.errors import InputError
from stridescope.reports import diff, load
from stridescope.reports.comparison.differences import DocumentComparison, RegressionLimits
from stridescope.reports.comparison.formatting import format_markdown_diff, format_terminal_diff, summarize_diff


def record_edited_model(model, path, add, relu):
    model.graph.node[add].op_type = "Sub"
    insert_relu(model, relu)
    onnx.save(shuffle_node_names(model), path)
    return record_model(path)


def find_node_indices(model, op):
    return [index for index, node in enumerate(model.graph.node) if node.op_type == op]


def save_residual_chain(path, blocks=5):
    """Every block looks like every other, so a match that slips by one block still fits locally."""
    lines = [f"m{n} = Mul(x{n}, x{n}) t{n} = Tanh(m{n}) x{n + 1} = Add(x{n}, t{n})" for n in range(blocks)]
    heading = f'<ir_version: 8, opset_import: ["": 17]> chain (float[2, 8] x0) => (float[2, 8] x{blocks})'
    onnx.save(onnx.parser.parse_model(f"{heading} {{ {' '.join(lines)} }}"), path)
    return path


@pytest.mark.parametrize("path", [DETECTOR, ATTENTION, CNN])
def test_renaming_changes_nothing(path, tmp_path):
    onnx.save(shuffle_node_names(onnx.load(path)), tmp_path / "renamed.onnx")
    difference = diff(record_model(path), record_model(tmp_path / "renamed.onnx"))
    assert (get_changed_ops(difference), difference["consequences"]) == ([[], [], []], [])
    assert summarize_diff(difference) == "No change in structure."


def test_two_edits_are_found_wherever_they_are_in_a_repetitive_model(tmp_path):
    path = save_residual_chain(tmp_path / "chain.onnx")
    before, model = record_model(path), onnx.load(path)
    for add, relu in product(find_node_indices(model, "Add"), range(len(model.graph.node))):
        difference = diff(before, record_edited_model(deepcopy(model), tmp_path / "edited.onnx", add, relu))
        assert get_changed_ops(difference) == [["Relu"], [], ["Sub"]], (add, relu)
        assert (difference["changed"][0]["a"], difference["changed"][0]["fields"]) == (
            f"add_{add}",
            {"op": ["Add", "Sub"]},
        )


def test_an_edit_that_undoes_a_fusion_is_listed_once_with_its_consequences(tmp_path):
    model = onnx.load(ATTENTION)
    insert_relu(model, find_node_indices(model, "Mul")[0])
    onnx.save(model, tmp_path / "edited.onnx")
    difference = diff(record_model(ATTENTION), record_model(tmp_path / "edited.onnx"))
    assert get_changed_ops(difference) == [["Relu"], [], []]
    assert ("added", "Softmax") in [(entry["change"], entry["op"]) for entry in difference["consequences"]]
    difference = diff(record_model(ATTENTION), record_model(tmp_path / "edited.onnx", policy="copy"))
    assert "Crop" in get_changed_ops(difference)[2]


def test_removal_attribute_change_and_rewiring_are_distinguished(tmp_path):
    model = onnx.load(ATTENTION)
    nodes = {node.name: node for node in model.graph.node}
    nodes["/attn/Softmax"].attribute[0].i = 2
    nodes["/attn/Softmax"].input[0] = nodes["/attn/Mul"].input[0]
    nodes["/residual/Add"].input[0] = nodes["/norm/LayerNormalization"].output[0]
    model.graph.node.remove(nodes["/attn/Mul"])
    onnx.save(shuffle_node_names(model), tmp_path / "edited.onnx")
    difference = diff(record_model(ATTENTION), record_model(tmp_path / "edited.onnx"))
    assert [entry["name"] for entry in difference["removed"] if entry["level"] == "model"] == ["/attn/Mul"]
    changed = {entry["op"]: list(entry["fields"]) for entry in difference["changed"] if entry["level"] == "model"}
    assert changed == {"Softmax": ["attr axis"], "Add": ["inputs"]}


def test_another_policy_changes_the_plan_and_exceeds_the_copy_limit():
    best, copying = record_model(DETECTOR).document, record_model(DETECTOR, policy="copy").document
    difference = DocumentComparison(best, copying).build_diff(RegressionLimits(new_copies=0))
    assert {entry["level"] for entry in difference["changed"]} == {"plan"}
    crop = next(entry for entry in difference["changed"] if entry["op"] == "Crop")
    assert crop["fields"]["in place"] == ["yes", "no"]
    assert {"padding", "kernel"} <= crop["fields"].keys()
    assert crop["b"] in difference["new_copies"]
    assert "new copies" in difference["failures"][0]
    assert not DocumentComparison(best, copying).build_diff(RegressionLimits(new_copies=len(difference["new_copies"])))[
        "failures"
    ]
    assert not DocumentComparison(copying, best).build_diff(RegressionLimits(new_copies=0))["failures"]


def test_larger_shapes_exceed_the_memory_limit():
    comparison = DocumentComparison(*(record_model(ATTENTION, dims={"sequence": size}).document for size in (16, 32)))
    assert comparison.build_diff()["changed"][0]["fields"]["shape"] == ["1×16×64", "1×32×64"]
    assert "arena grew" in comparison.build_diff(RegressionLimits(memory_percent=50))["failures"][0]
    assert not comparison.build_diff(RegressionLimits(memory_percent=500))["failures"]
    with pytest.raises(InputError, match="needs a timed run, which A does not have"):
        comparison.build_diff(RegressionLimits(slowdown_percent=5))


@pytest.mark.parametrize(("spread", "counts"), [(0.1, True), (0.6, False)])
def test_time_difference_counts_only_beyond_the_iqr(spread, counts):
    documents = load(CAPTURE).document, load(CAPTURE).document
    for document, time in zip(documents, (1, 2), strict=True):
        document["outcome"]["timing"].update(latency_ms=time, latency_spread_ms=spread)
        timed = next(node for node in document["outcome"]["nodes"].values() if node["time_us"])
        timed.update(time_us=time, spread_us=spread)
    difference = DocumentComparison(*documents).build_diff(RegressionLimits(slowdown_percent=10))
    assert (len(difference["times"]), len(difference["failures"])) == (counts, counts)


def test_a_json_report_compares_with_a_capture():
    assert get_changed_ops(diff(load(VERSION_1_DIRECTORY / "detector-block.json"), load(CAPTURE))) == [[], [], []]


def test_the_terminal_and_markdown_keep_names_as_text(hostile):
    difference = diff(record_model(DETECTOR), hostile)
    lines = format_terminal_diff(difference, 70).split("\n")
    assert all(line.isprintable() and cell_len(line) <= 70 for line in lines)
    assert "planted" in format_markdown_diff(difference)
    assert "<b id" not in format_markdown_diff(difference).replace("\\<", "")


@pytest.mark.slow
def test_two_edits_are_found_in_bert_with_every_node_renamed(tmp_path):
    path = support.get_data_directory("STRIDESCOPE_ZOO") / "bert-base.onnx"
    before, model = record_model(path), onnx.load(path)
    assert get_changed_ops(diff(before, before)) == [[], [], []]
    residuals = [
        index for index in find_node_indices(model, "Add") if model.graph.node[index].name.endswith("/output/Add")
    ]
    difference = diff(before, record_edited_model(model, tmp_path / "edited.onnx", residuals[6], residuals[15]))
    assert get_changed_ops(difference) == [["Relu"], [], ["Sub"]]
