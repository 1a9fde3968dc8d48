"""The Summary, Findings and Sweep tabs, rule waivers in the window, and their commands."""

import json
from itertools import combinations
from threading import Event

import pytest
from PySide6.QtCore import QPointF, QRectF
from PySide6.QtTest import QTest

from inspector.window_driver import ATTENTION, CNN, DETECTOR, wait_until
from reports.decoder_model import write_decoder, write_unknown_op_model
from stridescope.overrides import Override, read_overrides
from stridescope.reports import formatting
from stridescope.reports.summary.costs import CostItem
from stridescope_inspector.models import summary
from stridescope_inspector.models.sweep import choose_log_ticks, select_ticks
from stridescope_inspector.models.treemap import layout_treemap


def get_rect(tile):
    return QRectF(QPointF(*tile.rect[:2]), QPointF(*tile.rect[2:]))


def test_treemap_areas_are_proportional_and_disjoint():
    def create_items(times):
        return [CostItem("n", "n", "Conv", "convolution", "", "f32", True, time_us=time) for time in times]

    groups = {"a": create_items([50, 30, 0]), "b": create_items([20]), "c": create_items([0.01] * 10_000), "d": []}
    frames = layout_treemap(groups, "time_us", (0, 0, 400, 200), 16)
    tiles = [tile for frame in frames for tile in frame.tiles]
    assert [tile.label for tile in tiles] == ["10,000 smaller", "n", "n", "n"]
    for tile in tiles:
        assert get_rect(tile).width() * get_rect(tile).height() == pytest.approx(tile.value * 400)
    for first, second in combinations(map(get_rect, tiles), 2):
        assert not first.adjusted(0.01, 0.01, -0.01, -0.01).intersects(second)


def test_axis_ticks():
    assert choose_log_ticks(130, 1500) == [100, 200, 500, 1000, 2000]
    assert choose_log_ticks(20, 2e9) == pytest.approx([10, 1e3, 1e5, 1e7, 1e9, 1e11])
    assert select_ticks([0, 1, 2, 3, 10], 2) == [10, 3, 1]


def test_summary_rows_and_tiles_select_their_nodes(detector):
    detector.window.show_tab("Summary")
    panel, nodes = detector.window.tabs["Summary"], detector.selection.snapshot.nodes
    detector.click_cell(panel, 0)
    convolution_ids = {node_id for node_id, node in nodes.items() if node["op"] == "Conv"}
    assert (panel.table.rows[0]["name"], detector.selection.selected_ids) == ("Conv", convolution_ids)
    tile = panel.treemap.frames[0].tiles[1]
    detector.click_widget(panel.treemap, get_rect(tile).center().toPoint())
    assert detector.selection.selected_ids == {tile.items[0].node_id}
    assert [label.split()[0] for _, label in panel.memory_legend.entries] == ["weights", "activations"]

    detector.select_item(panel.grouping_box, "dtype")
    detector.select_item(panel.metric_box, "parameters")
    QTest.keyClicks(panel.filter_field, "i64")
    assert [(frame.tile.label, frame.tile.value) for frame in panel.treemap.frames] == [("i64", 3)]
    assert panel.wide_caption.text() == "0 nodes: 3 parameters; 1 filtered out"


def test_a_large_graph_is_totaled_in_a_thread(detector, monkeypatch):
    monkeypatch.setattr(summary, "_MAX_SYNCHRONOUS_NODE_COUNT", 0)
    may_finish, panel = Event(), detector.window.tabs["Summary"]
    panel.filter_field.clear()
    panel.summary._executor.submit(may_finish.wait, 60)
    detector.inspection.measurements_changed.emit()
    detector.window.show_tab("Summary")
    assert (panel.table.rows, panel.placeholder.text()) == ([], "Computing totals…")
    may_finish.set()
    wait_until(lambda: panel.table.rows)
    assert panel.treemap.frames


def test_the_node_table_totals_the_filtered_rows(detector):
    panel = detector.window.tabs["Nodes"]
    QTest.keyClicks(panel.filter_field, "SiLU")
    rows = panel.table.rows
    time = formatting.format_microseconds(sum(row["time_us"] for row in rows))
    assert 0 < len(rows) < len(panel.table.all_rows)
    assert panel.wide_caption.text().startswith(f"{len(rows)} nodes: {time} (")
    assert panel.wide_caption.isVisible() != bool(panel.caption.text())


def test_details_lists_causes_while_no_node_is_selected(detector):
    assert "1 × Reorder from bfyx to byxf" in detector.details_text


def test_rules_checked_states_each_outcome(detector):
    detector.selection.select_node("split_3.1")
    text = detector.wait_until_idle().details_text.partition("Rules checked")[2]
    assert "crop-window accepts" in text and "override does not apply" in text
    assert "passed" not in text and "has overridden" not in text


@pytest.mark.slow
def test_waiving_a_cause_in_the_whole_model_and_then_at_one_node(launch):
    driver = launch(DETECTOR, policy="openvino", device="reference").wait_until_idle()
    driver.window.show_tab("Findings")
    panel, page = driver.window.tabs["Findings"], driver.window.tabs["What if"].page

    def click_cause(rule_id):
        driver.click_cell(panel, [group["rule"] for group in panel.table.rows].index(rule_id))

    click_cause("reshape-is-output")
    assert not panel.waive_button.isEnabled()
    click_cause("crop-concat-user")
    assert driver.selection.selected_ids == {"split_3.0", "split_3.1"}
    assert "crop-concat-user rejects" in driver.details_text
    assert "crop_in_place_optimization::match" in driver.details_text
    driver.click_widget(panel.waive_button)
    assert driver.inspection.job.options.overrides == (Override("*", "waive", "crop-concat-user"),)
    assert "crop-concat-user" not in [group["rule"] for group in panel.table.rows]
    assert "latency is" in page.toPlainText() and "time in copies" in page.toPlainText()

    driver.selection.select_node("concat_11")
    driver.wait_until_idle().click_link(page, "at this node")
    assert driver.inspection.job.options.overrides[1] == Override("concat_11", "waive", "concat-many-users")


def test_opening_another_model_resets_the_scroll_position(launch, tmp_path):
    driver = launch(ATTENTION, run=False, device="reference").wait_until_idle()
    scroll_bar = driver.window.tabs["Nodes"].view.verticalScrollBar()
    scroll_bar.setValue(2)
    assert scroll_bar.value() == 2
    driver.window.open_file(CNN)
    driver.wait_until_idle()
    assert (scroll_bar.value(), scroll_bar.maximum() >= 2) == (0, True)

    driver.window.show_tab("Summary")
    driver.window.open_file(write_unknown_op_model(tmp_path))
    panel = driver.wait_until_idle().window.tabs["Summary"]
    assert [row["time_us"] for row in panel.table.rows] == [None, None]
    assert [frame.tile.value for frame in panel.treemap.frames] == [32]


@pytest.mark.slow
def test_the_sweep_tab_plots_a_decoder(launch, tmp_path):
    driver = launch(write_decoder(tmp_path), policy="openvino", device="reference").wait_until_idle()
    driver.window.show_tab("Sweep")
    wait_until(lambda: driver.window.tabs["Sweep"].plot)
    panel = driver.wait_until_idle().window.tabs["Sweep"].plot
    QTest.keyClicks(panel.sizes_field, "1,4")
    driver.click_widget(panel.run_button)
    panel.grab()
    curve_counts = {plot.titleLabel.text: len(plot.listDataItems()) for plot in panel.plots}
    assert curve_counts == {"Latency": 2, "Tokens per second": 2, "Activations, cache": 3}
    assert "a verdict has changed" in panel.legend.text()
    panel.table_box.click()
    driver.click_link(panel.page, "Permute")
    assert driver.selection.selected_id == "transpose_3"


def test_summary_command_on_an_unknown_op(command, tmp_path):
    status, output, errors = command("summary", write_unknown_op_model(tmp_path), "--json")
    result = json.loads(output)
    assert (status, result["parameter_count"], result["opsets"]["com.example"], result["blocks"]) == (0, 20, 1, [])
    assert "the output 'y' is missing" in errors


@pytest.mark.slow
def test_sweep_command(command):
    status, output, _ = command("sweep", ATTENTION, "sequence", "--sizes", "1..4", "--no-run", "--device", "reference")
    assert status == 0
    assert [line.split()[:2] for line in output.splitlines()[3:6]] == [[size, "unknown"] for size in "124"]


@pytest.mark.slow
def test_what_if_command_waives_a_rule_in_the_whole_model(command, tmp_path):
    arguments = ("--policy", "openvino", "--waive", "crop-concat-user", "--json", "-o", tmp_path / "waivers.json")
    status, output, _ = command("what-if", DETECTOR, *arguments)
    before, after = json.loads(output).values()
    assert (status, before["copy_kernels"], after["copy_kernels"], after["waived_node_count"]) == (0, 6, 5, 2)
    assert read_overrides(tmp_path / "waivers.json") == (Override("*", "waive", "crop-concat-user"),)
