import struct
from xml.etree import ElementTree

import pytest

from reports.runtime_samples import write_runtime_graph
from reports.samples import CAPTURE, HOSTILE, VERSION_1_DIRECTORY, ParsedMarkup
from stridescope.reports import formatting, load
from stridescope.reports.recording import ReportFilter
from stridescope_inspector.exports import image
from stridescope_inspector.exports.registry import write_report

SVG = "{http://www.w3.org/2000/svg}"


def write_export(recording, path, *selection):
    assert write_report(recording, path, ReportFilter(*selection)) == []
    return path


def test_svg_contains_every_card_within_bounds_and_escapes_names(hostile, tmp_path):
    root = ElementTree.parse(write_export(hostile, tmp_path / "g.svg")).getroot()
    assert {element.tag.removeprefix(SVG) for element in root.iter()} == {
        "svg",
        "title",
        "style",
        "g",
        "rect",
        "path",
        "text",
    }
    assert any(element.text.startswith(HOSTILE.partition("/")[2][:12]) for element in root.iter(f"{SVG}text"))
    [column] = root.findall("*[@class='column']")
    cards = [element for element in column if "data-box" in element.attrib]
    assert len(cards) == sum(node["category"] != "constant" for node in hostile.report()["nodes"])
    for card in cards:
        corners = (map(float, element.get("transform")[10:-1].split()) for element in (column, card))
        for side, *offsets in zip(("width", "height"), *corners, strict=True):
            assert 0 <= sum(offsets) <= float(root.get(side)) - float(card[0].get(side))


def test_oversized_png_is_scaled_not_cropped(tmp_path, monkeypatch):
    def read_png_size():
        return struct.unpack(">II", (tmp_path / "g.png").read_bytes()[16:24])

    write_export(load(CAPTURE), tmp_path / "g.png")
    width, height = read_png_size()
    monkeypatch.setattr(image, "_MAX_SIDE_LENGTH", 300)
    [notice] = write_report(load(CAPTURE), tmp_path / "g.png", ReportFilter())
    assert "too small for text" in notice
    assert read_png_size() == pytest.approx((width * 300 / height, 300), abs=1)


def test_tall_png_keeps_text_and_each_card_is_complete_in_one_column(tmp_path, monkeypatch):
    recording = load(CAPTURE)
    graph_image = image.GraphImage(recording.document, recording.report())
    monkeypatch.setattr(image, "_MAX_SIDE_LENGTH", graph_image.scene.height * 0.99)
    width, height = struct.unpack(">II", write_export(recording, tmp_path / "g.png").read_bytes()[16:24])
    assert width > height
    complete_boxes = set()
    root = ElementTree.fromstring(graph_image.render_svg(column_count=3))
    _, top_mask, bottom_mask = root.findall(f"{SVG}rect")
    for column in root.findall("*[@class='column']"):
        shift = float(column.get("transform")[10:-1].split()[1])
        top, bottom = float(top_mask.get("height")) - shift, float(bottom_mask.get("y")) - shift
        boxes = (int(element.get("data-box")) for element in column if "data-box" in element.attrib)
        complete_boxes |= {
            box
            for box in boxes
            if top <= graph_image.scene.get_rect(box)[1] and graph_image.scene.get_rect(box)[3] <= bottom
        }
    assert complete_boxes == set(graph_image.scene.box_by_node.values())


def test_node_names_inject_no_html_elements(hostile, tmp_path):
    pages = [
        ParsedMarkup(write_export(element, tmp_path / "r.html").read_text()) for element in (load(CAPTURE), hostile)
    ]
    assert pages[0].tags == pages[1].tags
    assert any(formatting.escape_control_characters(HOSTILE) in text for text in pages[1].words)


@pytest.mark.parametrize("suffix", [".html", ".svg", ".md", ".csv"])
def test_export_supports_every_pass_and_recording_kind(suffix, tmp_path):
    path, recording = tmp_path / f"r{suffix}", load(CAPTURE)
    for stage in recording.document["stages"]:
        assert "Conv" in write_export(recording, path, stage["name"], "conv").read_text()
    for source in (VERSION_1_DIRECTORY / "detector-block.json", write_runtime_graph(tmp_path / "run.xml")):
        assert "Conv" in write_export(load(source), path).read_text()
