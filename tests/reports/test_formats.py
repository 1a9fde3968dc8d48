import json
from itertools import pairwise

import networkx as nx
import pytest
from markdown_it import MarkdownIt

from reports.samples import CAPTURE, HOSTILE, ParsedMarkup
from stridescope.errors import InputError
from stridescope.reports import formatting, load, to_networkx
from stridescope.reports.exporters.markdown import format_markdown_report
from stridescope.reports.exporters.registry import export_report


def test_markdown_renders_names_as_they_are(hostile):
    report = hostile.report()
    page = ParsedMarkup(
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(format_markdown_report(report))
    )
    assert page.tags <= {"h2", "h3", "ul", "li", "details", "summary", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {
        formatting.escape_control_characters(node["name"]) for node in report["nodes"] if node["op"] == "Conv"
    } <= set(page.words)


def test_a_trace_has_each_timed_node_and_no_overlap_on_a_track(hostile, tmp_path):
    report = hostile.report()
    timed = [node for node in report["nodes"] if node["time_us"]]
    timed[1]["start_us"] = timed[0]["start_us"] + timed[0]["time_us"] / 2
    export_report(report, tmp_path / "run.trace.json")
    slices = [event for event in json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"] if "dur" in event]
    assert {event["args"]["node"]: event["dur"] for event in slices} == {node["id"]: node["time_us"] for node in timed}
    assert any(HOSTILE in event["args"]["name"] for event in slices)
    for previous, following in pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert previous["tid"] != following["tid"] or previous["ts"] + previous["dur"] <= following["ts"]
    with pytest.raises(InputError, match="needs start times"):
        export_report(hostile.report("lower"), tmp_path / "run.trace")


def test_networkx_gets_every_edge_with_its_port():
    report = load(CAPTURE).report("import")
    graph = to_networkx(report)
    assert nx.is_directed_acyclic_graph(graph)
    assert graph.number_of_edges() == sum(len(node["inputs"]) for node in report["nodes"])
    assert graph.nodes["split_3"]["op"] == "Split"
    assert {port for *_, port in graph.out_edges("split_3", data="port")} == {0, 1}


def test_a_report_can_be_of_one_pass_and_of_some_nodes():
    recording = load(CAPTURE)
    early = recording.report("lower", "^crop$")
    assert [(node["op"], node["time_us"], node["in_place"]) for node in early["nodes"]] == [("Crop", None, None)] * 2
    assert early["passes"][-1]["name"] == "lower"
    crops = recording.report(matching="^crop$")
    assert [buffer["owner"] for buffer in crops["buffers"]] == [crops["nodes"][0]["outputs"][0]["buffer"]]
    assert (crops["findings"], crops["summary"]) == ([], recording.report()["summary"])
    for selection, message in ((("nope",), "choose from import, "), ((None, "nope("), "no node matches")):
        with pytest.raises(InputError, match=message):
            recording.report(*selection)
