"""Selecting several nodes."""

from PySide6.QtCore import Qt

CONTROL, SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier


def get_highlighted_ids(panel):
    return {panel.table.rows[index.row()]["id"] for index in panel.view.selectionModel().selectedRows()}


def test_table_rows_and_selection_follow_each_other(detector):
    panel, selection = detector.window.tabs["Nodes"], detector.selection
    row_ids = [row["id"] for row in panel.table.rows]
    detector.click_cell(panel, 1)
    detector.click_cell(panel, 3, SHIFT)
    detector.click_cell(panel, 5, CONTROL)
    assert (selection.selected_ids, selection.selected_id) == ({*row_ids[1:4], row_ids[5]}, row_ids[5])
    selection.toggle_nodes([row_ids[2]])
    assert get_highlighted_ids(panel) == selection.selected_ids == {row_ids[1], row_ids[3], row_ids[5]}
    detector.click_cell(panel, 5)
    assert get_highlighted_ids(panel) == selection.selected_ids == {row_ids[5]}


def test_selection_follows_origins_across_passes(detector):
    selection = detector.selection
    fused_nodes = [node for node in selection.snapshot.nodes.values() if node["fused"] and node["op"] == "Conv"][:2]
    selection.select_nodes(node["id"] for node in fused_nodes)
    selection.set_stage(0)
    assert selection.selected_ids == {origin_id for node in fused_nodes for origin_id in node["origin"]}
    assert len(selection.selected_ids) > 2
    selection.set_stage(selection.last_index)
    assert selection.selected_ids == {node["id"] for node in fused_nodes}
