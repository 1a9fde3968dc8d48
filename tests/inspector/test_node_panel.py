from PySide6.QtCore import QPoint, QPointF
from PySide6.QtTest import QTest

from stridescope.options import POLICIES


def test_the_verdict_lists_its_rules_and_links_to_other_nodes(detector):
    crop = detector.find_node("Crop")
    detector.click_node(crop["id"])
    assert all(rule in detector.details_text for rule in crop["in_place"]["checked"])
    detector.click_link(detector.window.tabs["Details"].page, detector.inspection.layer_names[crop["inputs"][0]])
    assert detector.selection.selected_id == crop["inputs"][0]


def test_policy_comparison_toggles(detector):
    detector.click_node(detector.find_node("Crop")["id"])
    assert "Not in place" not in detector.details_text
    detector.click_link(detector.window.tabs["Details"].page, "Compare policies")
    assert all(f"\n{policy}\n" in detector.details_text for policy in POLICIES)
    assert "\ncopy\nNot in place" in detector.details_text
    detector.press_keys("Ctrl+P")
    assert "Not in place" not in detector.details_text


def test_buffer_hover_shows_address_and_index(detector):
    crop = detector.find_node("Crop")
    detector.click_node(crop["id"])
    view, offset = detector.window.tabs["Details"].buffer_view, crop["outputs"][0]["offset"]
    positions = (QPoint(x, y) for y in range(view.cells.height()) for x in range(view.cells.width()))
    QTest.mouseMove(
        view.cells, next(position for position in positions if view.cells.find_address(QPointF(position)) == offset)
    )
    assert view.readout.text() == f"address {offset:,}: [0, 0, 0, 0]"
    detector.click_widget(view.cells, QPoint(view.cells.width() - 1, 5))
    assert view.cells.find_address(QPointF(1, view.cells.height() - 24)) > view.cells.buffer_map.element_count * 0.98


def test_history_lists_source_ops_through_kernel(detector):
    conv = next(node for node in detector.selection.snapshot.nodes.values() if node["fused"])
    detector.click_node(conv["id"])
    detector.click_tab("History")
    page = detector.window.tabs["History"].page
    history_text = page.toPlainText()
    assert history_text.index("import") < history_text.index("/c2f/enter/Sigmoid") < history_text.rindex(conv["kernel"])
    detector.click_link(page, "import")
    assert (detector.selection.stage_index, detector.selection.selected_node["op"]) == (0, "Conv")


def test_kernel_tab_shows_selection_decisions_and_highlighted_source(detector):
    conv = next(node for node in detector.selection.snapshot.nodes.values() if node["category"] == "convolution")
    detector.click_node(conv["id"])
    detector.click_tab("Kernel")
    tab = detector.window.tabs["Kernel"]
    [selection_stage] = [stage for stage in detector.selection.stages if stage["name"] == "select-kernels"]
    decisions = [decision for decision in selection_stage["decisions"] if decision["node"] == conv["id"]]
    assert {decision["verdict"] for decision in decisions} == {"yes", "no"}
    assert all(decision["reason"] in tab.page.toPlainText() for decision in decisions)
    assert tab.editor.document().find("kernel ").block().layout().formats()
