import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest

from debug.faults import save_onnx_text
from inspector.window_driver import DETECTOR, LEFT_BUTTON, NO_MODIFIER
from stridescope.reports import formatting
from stridescope_inspector.models.coloring import COLOR_MODES


def get_card(driver, node):
    return driver.canvas.scene_painter.appearance.get_card(driver.graph.find_box(node["id"]))


def test_double_click_on_imported_if_node_opens_its_body(launch, tmp_path):
    text = """branch (float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = a () => (float[4] t) { t = Tanh(x) }, else_branch = b () => (float[4] n) { n = Neg(x) }> }"""
    driver = launch(save_onnx_text(tmp_path / "branch.onnx", text), run=False).wait_until_idle()
    driver.press_keys("{")
    driver.click_node("if_0")
    assert "nodes in lower" in driver.details_text
    driver.double_click(driver.locate_node("if_0"))
    assert driver.selection.snapshot.stage["name"] == "lower"
    assert driver.find_node("Tanh")["scope"] == driver.selection.selected_node["scope"] == ["if_0 then"]


def test_cards_show_layout_and_inline_weights(detector):
    crop = detector.find_node("Crop")
    card, tensor = get_card(detector, crop), crop["outputs"][0]
    assert (card.badge, card.is_view) == ("in place", True)
    assert card.layout.startswith(f"1×16×40×40  f32  {tensor['format']}")
    assert (card.title, card.subtitle, card.tag) == (crop["name"].lstrip("/"), "Crop", crop["id"])
    assert formatting.format_padding(tensor) in card.note
    detector.press_keys("{")
    assert "32×16×1×1" in get_card(detector, detector.find_node("Conv")).note
    assert detector.find_node("Constant")["id"] not in detector.graph.scene.box_by_node


def test_click_selects_in_every_panel_and_highlights_buffer_aliases(detector):
    crop = detector.find_node("Crop")
    detector.click_node(crop["id"])
    table = detector.window.tabs["Nodes"]
    assert table.table.rows[table.view.currentIndex().row()]["id"] == crop["id"]
    assert detector.inspection.layer_names.expand_ids(crop["in_place"]["reason"]) in detector.details_text
    assert detector.graph.find_box(crop["inputs"][0]) in detector.canvas.highlights.outlines["shared"]
    detector.click_widget(detector.canvas, QPoint(2, 200))
    assert detector.selection.selected_id is None


def test_arrow_keys_jump_between_producers_and_consumers(detector):
    crop = detector.find_node("Crop")
    detector.click_node(crop["id"])
    detector.press_keys("Up")
    assert detector.selection.selected_id == crop["inputs"][0]
    consumers = detector.selection.snapshot.get_consumers(crop["inputs"][0])
    for keys, consumer in zip(("Down", "Right"), consumers, strict=True):
        detector.press_keys(keys)
        assert detector.selection.selected_id == consumer


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(detector):
    node, canvas = detector.find_node("Crop")["id"], detector.canvas
    start = detector.locate_node(node)
    QTest.mousePress(canvas, LEFT_BUTTON, NO_MODIFIER, start)
    QTest.mouseMove(canvas, start - QPoint(30, 50))
    QTest.mouseRelease(canvas, LEFT_BUTTON, NO_MODIFIER, start - QPoint(30, 50))
    panned_position, scale = detector.locate_node(node), detector.graph.camera.scale
    assert (panned_position, detector.selection.selected_id) == (start - QPoint(30, 50), None)
    detector.scroll_wheel(canvas, 2, Qt.KeyboardModifier.ControlModifier, panned_position)
    assert detector.graph.camera.scale > scale
    assert (detector.locate_node(node) - panned_position).manhattanLength() <= 1


@pytest.mark.parametrize("scale", [2, 0.4, 0.15, 0.03])
def test_a_card_is_visible_at_every_level_of_detail(detector, scale):
    node = detector.find_node("Concat")["id"]
    detector.graph.camera.scale = scale
    detector.graph.center_on(*detector.graph.scene.get_center(detector.graph.find_box(node)))
    image, position = detector.canvas.grab().toImage(), detector.locate_node(node)
    colors = {image.pixelColor(position + QPoint(0, offset_y)).name() for offset_y in (-1, 0, 1)}
    assert colors != {detector.window.theme["canvas"].name()}


def test_fit_shows_everything_and_the_minimap_goes_to_the_end(detector):
    detector.press_keys("Ctrl+0")
    scene, camera, minimap = detector.graph.scene, detector.graph.camera, detector.window.graph_panel.minimap
    assert not minimap.isVisible()
    assert camera.contains_rect((0, 0, scene.width, scene.height))
    detector.graph.zoom_by(3)
    assert minimap.isVisible()
    detector.click_widget(minimap, QPoint(minimap.width() // 2, minimap.mask().boundingRect().bottom() - 2))
    assert camera.y == pytest.approx(scene.height)


def test_collapsed_group_sums_time_and_expands_on_search(detector):
    detector.press_keys("Ctrl+Shift+C")
    crop, scene = detector.find_node("Crop"), detector.graph.scene
    members = scene.get_members(scene.box_by_node[crop["id"]])
    total_time_us = sum(detector.selection.snapshot.nodes[member]["time_us"] or 0 for member in members)
    assert (get_card(detector, crop).title, get_card(detector, crop).time) == (
        "c2f",
        formatting.format_microseconds(total_time_us),
    )
    detector.double_click(detector.locate_node(crop["id"]))
    assert get_card(detector, crop).subtitle == "Crop"

    detector.press_keys("Ctrl+Shift+C")
    detector.press_keys("Ctrl+F")
    QTest.keyClicks(detector.window.focusWidget(), "^cr.p$\r")
    detector.wait_until_idle()
    assert (detector.selection.selected_id, get_card(detector, crop).subtitle) == (crop["id"], "Crop")
    assert detector.window.toolbar.info_label.text() == "1 of 2"
    detector.press_keys("F3")
    assert detector.window.toolbar.info_label.text() == "2 of 2"


def test_blamed_node_scrolls_into_view_with_the_selection(launch):
    driver = launch(DETECTOR, run=False, policy="openvino").wait_until_idle()
    driver.window.resize(1500, 940)
    driver.wait_until_idle().selection.select_node("concat_11")
    graph = driver.graph
    assert graph.find_blamed_boxes() == [graph.find_box("split_3.1")]
    assert all(
        graph.camera.contains_rect(graph.scene.get_rect(graph.find_box(node))) for node in ("concat_11", "split_3.1")
    )


@pytest.mark.parametrize(("query", "op"), [("c2f/kept$", "Split"), ("sigmoid_?$", "Sigmoid"), ("conv(", None)])
def test_search_matches_tensors_names_and_ops_and_tolerates_invalid_regex(detector, query, op):
    detector.press_keys("{")
    QTest.keyClicks(detector.window.toolbar.search_box, query)
    nodes = detector.selection.snapshot.nodes
    assert {nodes[match]["op"] for match in detector.explorer.search.matches} == ({op} if op else set())


@pytest.mark.parametrize("name", list(COLOR_MODES)[::-1])
def test_every_card_color_is_in_the_legend(detector, name):
    detector.select_item(detector.window.graph_panel.coloring_box, name)
    used_colors, _ = detector.canvas.scene_painter.appearance.palette
    assert detector.explorer.color_mode == name
    assert set(used_colors) <= {color for color, _ in detector.window.graph_panel.legend.entries}
