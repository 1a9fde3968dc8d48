"""The HTML report in headless Chromium, driven with the mouse and the keyboard."""

import re
import shutil
from contextlib import closing
from copy import deepcopy
from urllib.parse import quote

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from reports.browser_driver import CONTROL_MODIFIER, Browser
from reports.samples import ATTENTION, HOSTILE, record_model
from stridescope.reports import formatting
from stridescope.reports.recording import Recording, ReportFilter
from stridescope.reports.totals import get_total_time_us
from stridescope_inspector.exports.registry import write_report
from stridescope_inspector.models.buffer import AddressUsage

pytestmark = pytest.mark.slow

ROW_IDS = "[...document.querySelectorAll('#table tbody')].map((body) => body.nodeId)"
FOCUSED_ROW_ID = "document.activeElement.closest('tbody')?.nodeId"
IS_SELECTION_VISIBLE = """(() => {
    const { x, y, width, height } = document.querySelector('#drawing .selection').getBoundingClientRect();
    return Boolean(document.elementFromPoint(x + width / 2, y + height / 2)?.closest('#viewport'));
})()"""
CHAIN_LENGTH = 450


def save_model(path, nodes, input_shape, initializers=()):
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", input_shape), ("y", None)))
    graph = helper.make_graph(nodes, path.stem, [x], [y], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def export_page(recording, path, *report_filter):
    write_report(recording, path, ReportFilter(*report_filter))
    return path


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    assert shutil.which("chromium"), "install chromium"
    with closing(Browser(tmp_path_factory.mktemp("profile"))) as browser:
        yield browser


@pytest.fixture(autouse=True)
def check_no_script_errors(browser):
    yield
    assert browser.get_events("Runtime.exceptionThrown") == []


@pytest.fixture(scope="module")
def hostile_page(hostile, tmp_path_factory):
    return export_page(hostile, tmp_path_factory.mktemp("hostile") / "r.html")


@pytest.fixture(scope="module")
def block_model(tmp_path_factory):
    """A YOLO block at its real size, where one row of halo is longer than the buffer grid."""
    nodes = [
        helper.make_node("Conv", ["x", "w0"], ["linear"], "/stem/Conv", pads=[1] * 4, strides=[4, 4]),
        helper.make_node("Relu", ["linear"], ["stem"], "/stem/Relu"),
        helper.make_node("Split", ["stem"], ["left", "right"], "/block/Split", axis=1, num_outputs=2),
        helper.make_node("Conv", ["right", "w1"], ["product"], "/block/Conv", pads=[1] * 4),
        helper.make_node("Add", ["product", "right"], ["sum"], "/block/Add"),
        helper.make_node("Concat", ["left", "right", "sum"], ["y"], "/block/Concat", axis=1),
    ]
    shapes = [(32, 3, 3, 3), (16, 16, 3, 3)]
    weights = [numpy_helper.from_array(np.ones(shape, np.float32), f"w{index}") for index, shape in enumerate(shapes)]
    return save_model(tmp_path_factory.mktemp("block") / "block.onnx", nodes, [1, 3, 640, 640], weights)


@pytest.fixture(scope="module")
def block(block_model):
    return record_model(block_model, policy="openvino")


@pytest.fixture(scope="module")
def block_page(block, block_model):
    return export_page(block, block_model.with_suffix(".html"))


@pytest.fixture(scope="module")
def chain_page(tmp_path_factory):
    """A report with more rows than the table renders at once."""
    names = ["x", *(f"t{index}" for index in range(CHAIN_LENGTH - 1)), "y"]
    nodes = [
        helper.make_node("Softmax", [names[index]], [names[index + 1]], f"layer{index}", axis=index % 2)
        for index in range(CHAIN_LENGTH)
    ]
    path = save_model(tmp_path_factory.mktemp("chain") / "chain.onnx", nodes, [4, 4])
    return export_page(record_model(path), path.with_suffix(".html"))


def wait_for_selection(browser, node_id):
    assert browser.wait_until(f"document.getElementById('sidebar').dataset.node === {node_id!r}")


def filter_table(browser, query):
    browser.evaluate_script("document.getElementById('filter').focus(); document.getElementById('filter').select()")
    browser.send_command("Input.insertText", text=query)
    return browser.evaluate_script(ROW_IDS)


def find_node_id(recording, op, index=0):
    return [node["id"] for node in recording.report()["nodes"] if node["op"] == op][index]


def test_page_shows_names_as_text_and_makes_no_network_request(browser, hostile, hostile_page):
    nodes = [node for node in hostile.report()["nodes"] if node["category"] != "constant"]
    browser.open_page(hostile_page)
    assert browser.evaluate_script(ROW_IDS) == [node["id"] for node in nodes]
    assert browser.evaluate_script("[...document.querySelectorAll('#table a')].map((link) => link.textContent)") == [
        formatting.escape_control_characters(formatting.get_layer_name(node)) for node in nodes
    ]
    browser.click_element("#table th.number button")
    assert browser.evaluate_script(ROW_IDS)[0] == max(nodes, key=lambda node: node["time_us"] or 0)["id"]
    assert sorted(filter_table(browser, "^crop")) == ["split_3.0", "split_3.1"]
    browser.click_element("#table tbody td:nth-child(2)")
    escaped_name = formatting.escape_control_characters(HOSTILE)
    assert escaped_name in browser.wait_until("document.getElementById('details').textContent")
    assert escaped_name in browser.evaluate_script("document.getElementById('layer-name').textContent")
    browser.click_element("#details a")
    assert browser.wait_until("document.getElementById('identity').textContent.startsWith('Concat')")
    assert browser.evaluate_script("document.querySelectorAll('#drawing .selection, #planted').length") == 1
    requests = [event["request"]["url"] for event in browser.get_events("Network.requestWillBeSent")]
    assert (requests, browser.get_events("Log.entryAdded")) == ([hostile_page.as_uri()], [])


@pytest.mark.parametrize("width", [1400, 420])
def test_tab_reaches_every_link_with_visible_focus(browser, block, block_page, width):
    node_id = find_node_id(block, "Crop")
    browser.open_page(block_page, f"#node={node_id}", width)
    wait_for_selection(browser, node_id)
    browser.evaluate_script("for (const group of document.querySelectorAll('details')) group.open = true")
    control_count = browser.evaluate_script("document.querySelectorAll('a, button, input, summary, .box').length")
    for _ in range(control_count):
        browser.press_key("Tab")
        assert browser.evaluate_script("""(() => {
            const element = document.activeElement, { x, y, height } = element.getClientRects()[0];
            element.wasFocused = true;
            const isUncovered = element.contains(document.elementFromPoint(x + 3, y + height / 2));
            return !element.matches('a') || (isUncovered && getComputedStyle(element).outlineStyle === 'solid');
        })()"""), browser.evaluate_script("document.activeElement.outerHTML")
    assert browser.evaluate_script("[...document.links].filter((link) => !link.wasFocused).length") == 0


def test_table_row_does_not_cancel_browser_shortcuts(browser, block_page):
    browser.open_page(block_page)
    browser.evaluate_script("""
        document.querySelector('#table a').focus();
        addEventListener('keydown', (event) => (window.wasCanceled = event.defaultPrevented))""")
    browser.press_key("f", CONTROL_MODIFIER)
    assert browser.evaluate_script("window.wasCanceled") is False


def test_keyboard_reaches_unrendered_rows_and_the_details(browser, chain_page):
    browser.open_page(chain_page)
    rendered_ids = browser.evaluate_script(ROW_IDS)
    assert len(rendered_ids) < CHAIN_LENGTH
    browser.evaluate_script("document.querySelector('#table tbody:last-child a').focus()")
    browser.press_key("Tab")
    next_id = browser.evaluate_script(FOCUSED_ROW_ID)
    assert next_id not in (None, *rendered_ids)
    browser.press_key("Enter")
    wait_for_selection(browser, next_id)
    assert browser.evaluate_script(FOCUSED_ROW_ID) == next_id
    for key in ("End", "ArrowUp", "ArrowRight"):
        browser.press_key(key)
    assert browser.wait_until(f"document.getElementById('layer-name').textContent === 'layer{CHAIN_LENGTH - 1}'")
    browser.press_key("Tab")
    assert browser.evaluate_script("document.activeElement.matches('#details a')")
    browser.press_key("Escape")
    assert browser.evaluate_script("document.activeElement.textContent") == f"layer{CHAIN_LENGTH - 1}"


def test_address_and_selection_follow_each_other(browser, block, block_page):
    crop_id, concat_id = find_node_id(block, "Crop"), find_node_id(block, "Concat")
    browser.open_page(block_page)
    for node_id in (crop_id, concat_id):
        browser.click_element(f"#table tbody:has(a[href='#node={node_id}']) td:nth-child(2)")
        wait_for_selection(browser, node_id)
        assert browser.evaluate_script("location.hash") == f"#node={node_id}"
    browser.click_element("nav a[href='#passes']")
    assert browser.evaluate_script("location.hash") == f"#node={concat_id}"
    for expected_id in (crop_id, ""):
        browser.evaluate_script("history.back()")
        wait_for_selection(browser, expected_id)
    browser.evaluate_script(f"location.hash = 'node={quote('/block/Concat', safe='')}'")
    wait_for_selection(browser, concat_id)
    browser.evaluate_script("location.hash = 'node=constructor'")
    assert browser.wait_until("document.getElementById('identity').textContent.includes('has no node')")


def test_buffer_grid_shows_data_with_its_halo(browser, block, block_page):
    browser.open_page(block_page)
    halo_count = 0
    for node in block.report()["nodes"]:
        browser.evaluate_script(f"location.hash = 'node={node['id']}'")
        wait_for_selection(browser, node["id"])
        usages = set(browser.evaluate_script("bufferMap.cells.flat()"))
        assert AddressUsage.DATA in usages, node["id"]
        if any(any(tensor["halo_lower"]) for tensor in node["outputs"]):
            halo_count += 1
            assert AddressUsage.HALO in usages, node["id"]
    assert halo_count >= 2


@pytest.mark.parametrize("width", [1400, 420])
def test_selected_node_comes_into_view_with_its_details_at_the_top(browser, chain_page, width):
    browser.open_page(chain_page, "#node=layer3", width, height=640)
    assert browser.wait_until("document.querySelector('#details a')?.href")
    assert browser.evaluate_script("document.getElementById('sidebar').scrollTo(0, 999), sidebar.scrollTop") > 0
    browser.click_element("#table tbody:nth-of-type(150) a")
    assert browser.wait_until("document.getElementById('layer-name').textContent === 'layer148'")
    assert browser.evaluate_script("document.getElementById('sidebar').scrollTop") == 0
    assert browser.wait_until(IS_SELECTION_VISIBLE)


def test_drag_pans_and_control_wheel_zooms_at_the_pointer(browser, chain_page):
    def get_selection_rect():
        script = "document.querySelector('#drawing .selection').getBoundingClientRect().toJSON()"
        rect = browser.evaluate_script(f"new Promise(requestAnimationFrame).then(() => {script})")
        return rect["x"] + rect["width"] / 2, rect["y"] + rect["height"] / 2, rect["width"]

    browser.open_page(chain_page, "#node=layer200")
    x, y, width = get_selection_rect()
    browser.drag_mouse((x, y + 90), (x + 20, y + 60), (x, y + 40))
    assert get_selection_rect() == pytest.approx((x, y - 50, width), abs=1)
    assert browser.evaluate_script("[getSelection().toString(), location.hash]") == ["", "#node=layer200"]
    wheel = {"x": x, "y": y - 50, "deltaX": 0, "deltaY": -120, "modifiers": CONTROL_MODIFIER}
    browser.send_command("Input.dispatchMouseEvent", type="mouseWheel", **wheel)
    assert browser.wait_until("scale > 1")
    _, zoomed_y, zoomed_width = get_selection_rect()
    assert (zoomed_y, zoomed_width) == pytest.approx((y - 50, width * 1.25), abs=2)
    next_card = browser.evaluate_script(f"""[...document.querySelectorAll('#drawing [data-box]')]
        .map((card) => card.getBoundingClientRect().toJSON()).find((rect) => rect.y > {zoomed_y})""")
    browser.drag_mouse((next_card["x"] + 20, next_card["y"] + 10))
    assert browser.wait_until("document.getElementById('layer-name').textContent === 'layer201'")


@pytest.mark.parametrize("matching", [None, "MatMul|Reshape"])
def test_every_link_leads_to_a_reported_node(browser, matching, tmp_path):
    recording = record_model(ATTENTION, policy="openvino")
    browser.open_page(export_page(recording, tmp_path / "r.html", None, matching))
    hrefs, text = browser.evaluate_script("""(async () => {
        const hrefs = new Set(), texts = [];
        for (const node of nodes) {
            selectedId = node.id;
            await showDetails(node.id);
            for (const link of document.querySelectorAll('main td a, aside a')) hrefs.add(link.getAttribute('href'));
            texts.push(sidebar.textContent);
        }
        return [[...hrefs], texts.join()];
    })()""")
    assert set(hrefs) <= {f"#node={node['id']}" for node in recording.report(matching=matching)["nodes"]}
    assert ("(excluded by the filter)" if matching else "(now in ") in text


@pytest.mark.parametrize("query", ["Conv + Add", "y 1|1", "1|1", "1x3x640", "f 999|0", "^Crop|^Concat"])
def test_filter_matches_displayed_text(browser, block, block_page, query):
    rows = {node["id"] for node in block.report()["nodes"] if node["category"] != "constant"}
    expected_ids = set() if "999" in query else {node["id"] for node in block.report(matching=query)["nodes"]} & rows
    assert "999" in query or set() < expected_ids < rows
    browser.open_page(block_page)
    assert set(filter_table(browser, query)) == expected_ids


@pytest.mark.parametrize("width", [420, 960])
def test_page_does_not_overflow_horizontally(browser, hostile_page, width):
    browser.open_page(hostile_page, width=width)
    assert browser.evaluate_script("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    table_right, main_right = browser.evaluate_script(
        "['#pass-table', 'main'].map((selector) => document.querySelector(selector).getBoundingClientRect().right)"
    )
    assert table_right <= main_right


def test_findings_caption_relates_findings_to_copy_kernels(browser, block, block_page):
    report = block.report()
    copying_node_count, kernel_count = (
        sum(node["copies"] for node in report["nodes"]),
        report["summary"]["copy_kernels"],
    )
    assert copying_node_count < kernel_count
    browser.open_page(block_page)
    caption = browser.evaluate_script("document.getElementById('findings-caption').textContent")
    assert f"{copying_node_count} nodes copy data, in {kernel_count} copy kernels: 1 node launches one per" in caption


def test_findings_are_grouped_by_cause_and_open_from_the_keyboard(browser, hostile, hostile_page):
    browser.open_page(hostile_page)
    titles = browser.evaluate_script("[...document.querySelectorAll('.cause summary')].map((row) => row.innerText)")
    [index] = [index for index, title in enumerate(titles) if title.startswith("Crop copies: crop-concat-user × 2")]
    browser.evaluate_script(f"document.querySelectorAll('.cause summary')[{index}].focus()")
    for key in ("Enter", "Tab", "Enter"):
        browser.press_key(key)
    crop_ids = [finding["node"] for finding in hostile.report(matching="^crop")["findings"]]
    wait_for_selection(browser, crop_ids[0])


def test_filtered_table_shows_its_totals(browser, hostile, hostile_page):
    crops = hostile.report(matching="^crop")["nodes"]
    share = sum(node["time_us"] or 0 for node in crops) / get_total_time_us(hostile.report())
    browser.open_page(hostile_page)
    filter_table(browser, "^crop")
    caption = browser.evaluate_script("document.getElementById('row-count').textContent")
    assert caption.endswith(f"({share:.1%} of the run), {sum(node['copies'] for node in crops)} copying")


def test_failed_verification_is_an_alert_on_the_first_screen(browser, block, tmp_path):
    document = deepcopy(block.document)
    document["notices"].append("verification failed: conv_0 differs")
    verification = {"first_bad_node": "conv_0", "reason": "conv_0 differs", "memory": [], "oracle_note": None}
    document["checks"] = {"verification": verification, "blame": None, "memory_faults": None}
    browser.open_page(export_page(Recording(document), tmp_path / "r.html"))
    text, top, font_size = browser.evaluate_script("""(() => {
        const alert = document.querySelector('[role=alert]');
        return [alert.innerText, alert.getBoundingClientRect().top, parseFloat(getComputedStyle(alert).fontSize)];
    })()""")
    assert "Verification failed\n/stem/Conv (conv_0) differs" in text
    browser.click_element("[role=alert] a")
    wait_for_selection(browser, "conv_0")
    assert top < 100
    assert font_size > 14


def test_ids_sort_by_number(browser, chain_page):
    browser.open_page(chain_page)
    filter_table(browser, "^softmax")
    browser.click_element("#headers th:nth-child(2) button")
    numbers = [int(re.search(r"\d+", node_id)[0]) for node_id in browser.evaluate_script(ROW_IDS)]
    assert numbers == list(range(len(numbers)))


def test_theme_change_redraws_the_canvases(browser, block, block_page):
    get_images = "['memory-map', 'strip', 'cells'].map((id) => document.getElementById(id).toDataURL())"
    node_id = find_node_id(block, "Crop")
    browser.set_color_scheme("dark")
    browser.open_page(block_page, f"#node={node_id}")
    wait_for_selection(browser, node_id)
    browser.evaluate_script(f"window.darkImages = {get_images}")
    browser.set_color_scheme("light")
    assert browser.wait_until(f"{get_images}.every((image, index) => image !== darkImages[index])")
