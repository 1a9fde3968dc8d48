from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest

from inspector.window_driver import CNN
from stridescope_inspector.models.selection import has_changes


def click_pass(driver, index, on_checkbox=False):
    tree = driver.window.pass_panel.tree
    tree.scrollToItem(tree.topLevelItem(index))
    row = tree.visualItemRect(tree.topLevelItem(index))
    driver.click_widget(tree.viewport(), QPoint(row.left() + (9 if on_checkbox else 60), row.center().y()))


def test_search_finds_removed_node_and_shows_its_provenance(launch):
    driver = launch(CNN, run=False).wait_until_idle()
    QTest.keyClicks(driver.window.toolbar.search_box, "^input_0.reorder$\r")
    driver.wait_until_idle()
    assert driver.selection.snapshot.stage["name"] == "insert-reorders"
    assert "Added by insert-reorders and removed by remove-reorders" in driver.details_text


def test_stepping_through_passes_keeps_the_selection_position(detector):
    crop = detector.find_node("Crop")["id"]
    detector.click_node(crop)
    position, selection = detector.locate_node(crop), detector.selection
    for index in range(selection.last_index - 1, -1, -1):
        detector.press_keys("[")
        assert detector.graph.snapshot.stage is selection.stages[index]
        assert selection.stages[index]["purpose"] in detector.window.pass_panel.description_page.toPlainText()
        assert len(detector.window.tabs["Nodes"].table.rows) == len(detector.graph.scene.box_by_node)
        assert (detector.locate_node(selection.selected_id) - position).manhattanLength() <= 1
    assert selection.selected_node["op"] == "Split"
    detector.press_keys("}")
    assert selection.selected_id == crop


def test_hidden_no_op_passes_are_skipped(detector):
    selection, tree, checkbox = (
        detector.selection,
        detector.window.pass_panel.tree,
        detector.window.pass_panel.hide_unchanged_box,
    )
    no_op_indices = [stage_index for stage_index, stage in enumerate(selection.stages[:-1]) if not has_changes(stage)]
    click_pass(detector, 0)
    detector.click_widget(checkbox, QPoint(6, checkbox.height() // 2))
    assert (
        no_op_indices
        == [stage_index for stage_index in range(tree.topLevelItemCount()) if tree.topLevelItem(stage_index).isHidden()]
        != []
    )
    while selection.stage_index < selection.last_index:
        detector.press_keys("]")
        assert selection.stage_index not in no_op_indices
    detector.press_keys("Ctrl+I")
    assert not checkbox.isChecked()


def test_stage_comparison_links_graphs_and_lists_differences(detector):
    detector.select_item(detector.window.pass_panel.compare_box, "import")
    secondary, other_canvas = detector.explorer.secondary, detector.window.graph_panel.other_canvas
    split = next(key for key, node in secondary.snapshot.nodes.items() if node["op"] == "Split")
    assert other_canvas.scene_painter.appearance.get_change(secondary.find_box(split)) in ("removed", "changed")

    concat = detector.find_node("Concat")["id"]
    detector.click_node(concat)
    detector.scroll_wheel(detector.canvas, -1)
    assert abs(detector.locate_node(concat, secondary).y() - detector.locate_node(concat).y()) <= 1
    assert other_canvas.highlights.selected_box == secondary.find_box(concat)

    detector.click_tab("Changes")
    rows = detector.window.tabs["Changes"].table.rows
    assert ("shape", "", "1×48×40×40") in [row[-3:] for row in rows if row.node == concat]
    detector.press_keys("Ctrl+B")
    assert not other_canvas.isVisible()


def test_required_pass_reports_why_it_cannot_be_disabled(detector):
    click_pass(detector, 1)
    stage = detector.selection.stages[1]
    assert stage["required"] in detector.window.pass_panel.description_page.toPlainText()
    detector.press_keys("Ctrl+T")
    assert stage["required"] in detector.window.error_banner.message.text()


def test_disabling_a_pass_recompiles_without_it(launch):
    driver = launch(CNN, run=False).wait_until_idle()
    index, stage = next(
        (stage_index, stage)
        for stage_index, stage in enumerate(driver.selection.stages)
        if not stage["required"] and stage["removed"]
    )
    click_pass(driver, index, on_checkbox=True)
    assert driver.inspection.document["options"]["disabled_passes"] == [stage["name"]]
    assert not has_changes(driver.selection.stages[index])
    click_pass(driver, index, on_checkbox=True)
    assert driver.selection.stages[index]["removed"] == stage["removed"]


def test_reused_row_has_either_a_lock_or_a_check_box(detector, monkeypatch):
    panel, stages = detector.window.pass_panel, detector.selection.stages
    optional_index = next(index for index, stage in enumerate(stages) if not stage["required"])
    with monkeypatch.context() as patch:
        patch.setitem(stages[0], "required", None)
        patch.setitem(stages[optional_index], "required", "A reason.")
        panel.refresh_content()
    panel.refresh_content()
    items = panel.tree.topLevelItem(0), panel.tree.topLevelItem(optional_index)
    states = [(item.icon(0).isNull(), item.data(0, Qt.ItemDataRole.CheckStateRole) is None) for item in items]
    assert states == [(False, True), (True, False)]
