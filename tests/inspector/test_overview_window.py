"""The window's first view and arrangement, on a generated transformer without scopes."""

import onnx
import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QAbstractButton

from benchmarks.large_model import write_transformer
from inspector.window_driver import LEFT_BUTTON, WindowDriver, wait_until
from stridescope_inspector.graph_layout.records import READABLE_SCALE
from stridescope_inspector.views.card_painter import CachedFont
from stridescope_inspector.views.docks import BOTTOM_DOCK
from stridescope_inspector.views.tabs import TABS
from stridescope_inspector.views.widgets import ElidedLabel

LAYER_COUNT = 6


@pytest.fixture(scope="module")
def shared_transformer(qapp, tmp_path_factory):
    path = write_transformer(tmp_path_factory.mktemp("overview") / "transformer.onnx", 28 * LAYER_COUNT)
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, path)
    driver = WindowDriver(str(path), run=False, policy="openvino").wait_until_idle()
    yield driver
    driver.close()


@pytest.fixture
def transformer(qtbot, shared_transformer):
    resize_window(shared_transformer, 1366, 768)
    shared_transformer.selection.select_node(None)
    shared_transformer.selection.set_stage(shared_transformer.selection.last_index)
    shared_transformer.explorer.show_overview()
    return shared_transformer.wait_until_idle()


def resize_window(driver, width, height):
    driver.window.resize(width, height)
    driver.wait_until_idle().window.docks.reset_layout()
    driver.wait_until_idle().wait_until_idle()


def find_block_box(driver):
    [box] = (box for box in driver.graph.scene.groups if driver.graph.scene.get_group(box).kind == "instance")
    return box


def list_frame_titles(driver):
    scene, appearance = driver.graph.scene, driver.canvas.scene_painter.appearance
    return [appearance.get_card(box).title for box in scene.groups if scene.is_frame[box]]


def record_drawn_texts(driver, monkeypatch):
    """Paint the canvas, and return each text with its size on screen and whether it was elided."""
    texts, draw_text = [], CachedFont.draw_text

    def record_text(font, painter, x, baseline, text, available_width, color):
        if text:
            is_elided = font.elide_text(text, round(available_width) + 1) != text
            texts.append((text, font.font.pixelSize() * painter.transform().m11(), is_elided))
        draw_text(font, painter, x, baseline, text, available_width, color)

    monkeypatch.setattr(CachedFont, "draw_text", record_text)
    driver.canvas.grab()
    return texts


@pytest.mark.parametrize("size", [(1366, 768), (1920, 1080)])
def test_first_view_shows_the_whole_model_legibly(transformer, size, monkeypatch):
    resize_window(transformer, *size)
    scene, camera = transformer.graph.scene, transformer.graph.camera
    assert camera.scale >= READABLE_SCALE
    assert camera.contains_rect((0, 0, scene.width, scene.height))
    texts = record_drawn_texts(transformer, monkeypatch)
    assert f"▸ transformer layer ×{LAYER_COUNT}" in [text for text, _, _ in texts]
    assert [text for text, font_size, is_elided in texts if font_size < 9 or is_elided] == []


def test_graph_has_half_of_a_full_hd_window(transformer):
    resize_window(transformer, 1920, 1080)
    assert transformer.canvas.width() * transformer.canvas.height() >= 1920 * 1080 / 2


@pytest.mark.parametrize("scale", [0.7, 0.45, 0.25, 0.1, 0.05])
def test_labels_are_legible_at_every_zoom(transformer, scale, monkeypatch):
    transformer.press_keys("Ctrl+Shift+E")
    transformer.graph.zoom_by(scale / transformer.graph.camera.scale)
    assert min(font_size for _, font_size, _ in record_drawn_texts(transformer, monkeypatch)) >= 9.5


def test_cell_list_and_keys_open_any_instance(transformer):
    left, top, right, bottom = transformer.graph.scene.get_strip_rect(find_block_box(transformer))
    cell_center = transformer.graph.camera.to_screen(left + (right - left) * 3.5 / LAYER_COUNT, (top + bottom) / 2)
    transformer.click_widget(transformer.canvas, QPointF(*cell_center).toPoint())
    assert list_frame_titles(transformer) == ["transformer layer, 4 of 6"]
    transformer.press_keys("Alt+PgDown")
    assert list_frame_titles(transformer) == ["transformer layer, 5 of 6"]
    transformer.select_item(transformer.window.graph_panel.instance_box, "#2")
    transformer.press_keys("{")
    assert list_frame_titles(transformer) == ["transformer layer, 2 of 6"]
    transformer.press_keys("Ctrl+Home")
    assert list_frame_titles(transformer) == []


def test_selecting_a_folded_node_opens_its_instance_until_collapsed(transformer):
    last_id = [key for key, node in transformer.selection.snapshot.nodes.items() if node["op"] == "Crop"][-1]
    transformer.selection.select_node(last_id)
    graph = transformer.wait_until_idle().graph
    assert list_frame_titles(transformer) == ["transformer layer, 6 of 6"]
    assert graph.camera.contains_rect(graph.scene.get_rect(graph.find_box(last_id)))
    position = graph.camera.x, graph.camera.y
    graph.ensure_visible(graph.find_box(last_id), should_center=True)
    assert (graph.camera.x, graph.camera.y) == position
    transformer.press_keys("Ctrl+G")
    assert graph.find_box(last_id) == find_block_box(transformer)
    assert graph.camera.contains_rect((0, 0, graph.scene.width, graph.scene.height))


def test_ctrl_click_and_shift_drag_select_several_nodes(transformer):
    scene, canvas, box = transformer.graph.scene, transformer.canvas, find_block_box(transformer)
    members = scene.get_members(box)
    transformer.click_widget(canvas, transformer.locate_node(members[0]), Qt.KeyboardModifier.ControlModifier)
    assert (transformer.selection.selected_ids, canvas.highlights.outlines["accent"]) == (set(members), {box})
    shift, corner = Qt.KeyboardModifier.ShiftModifier, canvas.rect().bottomRight() - QPoint(1, 1)
    QTest.mousePress(canvas, LEFT_BUTTON, shift, QPoint(1, 1))
    QTest.mouseMove(canvas, corner)
    QTest.mouseRelease(canvas, LEFT_BUTTON, shift, corner)
    assert transformer.selection.selected_ids == set(scene.box_by_node)


def test_frames_are_filled_and_have_no_outline(transformer):
    transformer.press_keys("Alt+PgDown")
    scene_painter, scene = transformer.canvas.scene_painter, transformer.graph.scene
    [frame] = (box for box in scene.groups if scene.is_frame[box])
    left, top, _, _ = scene.get_rect(frame)
    x, y = (round(value) for value in transformer.graph.camera.to_screen(left, top + 60))
    image = transformer.canvas.grab().toImage()
    colors = {image.pixelColor(x + offset, y).name() for offset in range(-3, 4)}
    assert colors == {transformer.window.theme["canvas"].name(), scene_painter.card_painter.get_frame_color(0).name()}


def test_pass_duration_is_in_the_description_and_not_in_a_column(transformer):
    panel = transformer.window.pass_panel
    assert panel.tree.columnCount() == 2
    assert "Took" in panel.description_page.toPlainText()


def test_causes_and_the_pass_description_are_not_clipped_in_a_small_window(transformer):
    assert transformer.window.pass_panel.description_page.verticalScrollBar().maximum() == 0
    panel, title = (
        transformer.window.tabs["Findings"],
        "Reorder from b_fs_yx_fsv16 to b_fs_yx_fsv32: view-lands-in-concat",
    )
    panel.table.set_rows([panel.get_rows()[0] | {"title": title}])
    panel.fit_columns()
    assert panel.view.columnWidth(0) > panel.fontMetrics().horizontalAdvance(title)


def test_rule_names_are_not_clipped_in_a_small_window(transformer):
    table = transformer.window.tabs["Nodes"]
    column = [column.title for column in table.table.columns].index("in place")
    cells = {table.table.format_cell(row, column) for row in range(len(table.table.rows))}
    assert 150 < max(map(table.fontMetrics().horizontalAdvance, cells)) <= table.view.columnWidth(column) - 8
    assert table.view.columnViewportPosition(column) + table.view.columnWidth(column) <= table.view.viewport().width()


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_dock_buttons_contrast_with_the_title_bar(transformer, theme):
    transformer.window.set_theme(theme)
    dock = transformer.wait_until_idle().window.docks["Node"]
    for name in ("qt_dockwidget_closebutton", "qt_dockwidget_floatbutton"):
        image = dock.grab(dock.findChild(QAbstractButton, name).geometry()).toImage()
        values = [image.pixelColor(x, y).lightness() for x in range(image.width()) for y in range(image.height())]
        assert max(values) - min(values) >= 90


def test_toolbar_omits_sizes_that_do_not_fit(qtbot):
    label = ElidedLabel()
    label.show_text("batch=1, sequence=128", is_optional=True)
    label.resize(300, 20)
    assert label.displayed_text == "batch=1, sequence=128"
    label.resize(80, 20)
    assert label.displayed_text == ""


def test_hidden_tabs_are_created_on_access_or_after_the_first_load(launch, transformer):
    window = launch().window
    assert set(window.tabs) == {"Nodes", "Details"}
    window.show_tab("Changes")
    assert window.tab_widgets[BOTTOM_DOCK].currentWidget() is window.tabs["Changes"]
    tab_widgets = transformer.window.tab_widgets
    wait_until(lambda: len(transformer.window.tabs) == len(TABS))
    assert all(tab_widgets[tab.dock].indexOf(transformer.window.tabs.get(tab.title)) >= 0 for tab in TABS)


def test_docks_grow_for_plots_and_source_and_the_selection_stays_visible(transformer):
    window, graph = transformer.window, transformer.graph
    transformer.selection.select_node(transformer.find_node("Output")["id"])
    for title, restored_title in (("Findings", "Nodes"), ("Kernel", "Details")):
        transformer.click_tab(title)
        transformer.click_tab(restored_title)
    assert (window.docks[BOTTOM_DOCK].height(), window.docks["Node"].width()) == (768 // 3, 1366 // 3)
    assert graph.camera.contains_rect(graph.scene.get_rect(graph.find_box(graph.selected_id)))
