import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from inspector.window_driver import DETECTOR, wait_until
from stridescope.reports import formatting
from stridescope_inspector.worker.requests import PeakPerformanceRequest


def open_plot(driver, name):
    driver.click_tab(name)
    wait_until(lambda: driver.window.tabs[name].plot)
    driver.wait_until_idle()
    plot = driver.window.tabs[name].plot
    plot.grab()
    return plot


def test_header_clicks_sort_then_restore_order(detector):
    panel = detector.window.tabs["Nodes"]
    header, original_order = panel.view.horizontalHeader(), [row["id"] for row in panel.table.rows]
    position = QPoint(
        header.sectionViewportPosition([column.title for column in panel.table.columns].index("time")) + 20, 8
    )
    for descending in (True, False):
        detector.click_widget(header.viewport(), position)
        times = [row["time_us"] or 0 for row in panel.table.rows]
        assert times == sorted(times, reverse=descending)
    detector.click_widget(header.viewport(), position)
    assert [row["id"] for row in panel.table.rows] == original_order


def test_filtered_rows_select_their_nodes_and_can_be_copied(detector):
    panel = detector.window.tabs["Nodes"]
    QTest.keyClicks(panel.filter_field, "^concat$")
    first, second = panel.table.rows
    detector.click_cell(panel, 0)
    detector.click_cell(panel, 1, Qt.KeyboardModifier.ShiftModifier)
    assert detector.selection.selected_id == second["id"]
    assert detector.canvas.rect().contains(detector.locate_node(second["id"]))
    detector.press_keys("Ctrl+C", widget=panel.view)
    copied = [line.split("\t")[1:3] for line in QApplication.clipboard().text().splitlines()]
    assert copied == [["node", "op"], [first["id"], "Concat"], [second["id"], "Concat"]]


@pytest.mark.parametrize("name", ["Timeline", "Memory", "Roofline"])
def test_plot_and_selection_are_synchronized(detector, name):
    plot = open_plot(detector, name)
    mark = max(plot.marks, key=lambda mark: (mark.color != "gray", mark.right - mark.left, mark.left))
    data_point = QPointF(mark.left + (mark.right - mark.left) * 0.3, mark.bottom + (mark.top - mark.bottom) * 0.2)
    position = plot.widget.mapFromScene(plot.plot.getViewBox().mapViewToScene(data_point))
    QTest.mouseMove(plot.widget.viewport(), position)
    detector.click_widget(plot.widget.viewport(), position)
    clicked = next(
        candidate
        for candidate in plot.marks
        if candidate.node == detector.selection.selected_id and candidate.color != "gray"
    )
    assert clicked.left == pytest.approx(mark.left, abs=0.02)

    other = next(candidate for candidate in plot.marks if candidate.node != clicked.node)
    detector.click_node(other.node)
    assert plot.readout.text().startswith(detector.inspection.layer_names.format_label(other.node))
    assert plot.outline.isVisible() != plot.point_marker.isVisible()


def test_plot_captions_show_measured_totals(detector):
    run_record = detector.inspection.document["outcome"]
    assert (
        formatting.format_milliseconds(run_record["timing"]["latency_ms"])
        in open_plot(detector, "Timeline").caption.text()
    )
    assert (
        formatting.format_bytes(run_record["summary"]["live_bytes_peak"])
        in open_plot(detector, "Memory").caption.text()
    )
    roofline = open_plot(detector, "Roofline").caption.text()
    peak = detector.inspection.requests.query_model(PeakPerformanceRequest(detector.inspection.job)).value
    assert f"{peak['gflops']:,.0f} GFLOP/s" in roofline


def test_findings_are_sorted_by_cost_and_select_their_node(launch):
    driver = launch(DETECTOR, policy="copy").wait_until_idle()
    driver.press_keys("{")
    driver.click_tab("Findings")
    panel = driver.window.tabs["Findings"]
    driver.click_widget(panel.group_box, QPoint(8, 8))
    times = [row["time_us"] for row in panel.table.rows if row["kind"] == "copy"]
    assert len(times) >= 4
    assert times == sorted(times, reverse=True)
    driver.click_cell(panel, 1)
    assert (driver.selection.stage_index, driver.selection.selected_id) == (
        driver.selection.last_index,
        panel.table.rows[1]["nodes"][0],
    )
    assert panel.cause_label.text() == panel.table.rows[1]["cause"]
