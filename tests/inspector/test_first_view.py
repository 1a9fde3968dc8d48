"""The first graph of a model is sent before the passes load, and its groups are detected in the worker."""

import subprocess
import sys

import pytest

from inspector.window_driver import ATTENTION, DETECTOR
from stridescope.document import create_document
from stridescope.messages import GroupsMessage, StageMessage, apply_message
from stridescope.options import Options
from stridescope.reports.layer_names import LayerNames
from stridescope.reports.layout import is_constant, merge_run_record, replay_stages
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.models import selection, topology
from stridescope_inspector.service.router import ServiceRouter
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.requests import InspectRequest

IMPORT_SCRIPT = """
import sys
from stridescope.messages import GroupsMessage
from stridescope_inspector.service.router import ServiceRouter
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.requests import InspectRequest

messages = ServiceRouter().handle_request(InspectRequest(Job(sys.argv[1]), is_first_view=True))
assert any(isinstance(message, GroupsMessage) for message in messages)
print(*sys.modules)
"""


def inspect_model(is_first_view):
    job = Job(ATTENTION, Options(device="reference"), run=False)
    document, messages = create_document(), []
    for message in ServiceRouter().handle_request(InspectRequest(job, is_first_view=is_first_view)):
        apply_message(document, message)
        messages.append(message)
    for stage in document["stages"]:
        stage["seconds"] = 0
    return document, messages


def test_first_view_adds_the_groups_to_the_same_document():
    expected_document, expected_messages = inspect_model(is_first_view=False)
    document, messages = inspect_model(is_first_view=True)
    assert document == expected_document
    groups = messages.pop([type(message) for message in messages].index(StageMessage) + 1)
    assert groups == GroupsMessage(0, groups.tree)
    assert groups.tree.groups == GroupTree(replay_stages(document["stages"][:1])).groups
    assert list(map(type, messages)) == list(map(type, expected_messages))


@pytest.mark.slow
def test_first_graph_is_sent_before_the_passes_and_opencl_are_imported():
    modules = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT, DETECTOR], text=True).split()
    assert {"stridescope.passes.pipeline", "stridescope.rules", "pyopencl", "jinja2"}.isdisjoint(modules)


def test_large_model_is_shown_in_steps_with_the_same_result(launch, monkeypatch):
    monkeypatch.setattr(selection, "_MIN_PREPARED_NODE_COUNT", 1)
    monkeypatch.setattr(topology, "_NODES_PER_STEP", 7)
    driver, shown_indices = launch(DETECTOR, run=False, device="reference"), []
    driver.inspection.measurements_changed.connect(lambda: shown_indices.append(driver.selection.stage_index))
    snapshot = driver.wait_until_idle().selection.snapshot
    assert (shown_indices, driver.selection.stage_index) == ([0], driver.selection.last_index)
    assert snapshot.nodes == merge_run_record(snapshot.symbolic_nodes, driver.inspection.document["outcome"])
    assert driver.graph.snapshot is snapshot
    assert driver.window.tabs["Nodes"].table.rows == [node for node in snapshot.nodes.values() if not is_constant(node)]
    assert "Random inputs" in driver.details_text
    assert driver.inspection.layer_names == LayerNames.from_document(driver.inspection.document)


@pytest.mark.slow
def test_window_does_not_detect_groups_on_the_ui_thread(launch, monkeypatch):
    monkeypatch.setattr(topology, "GroupTree", lambda _: pytest.fail("the window detected the groups"))
    driver = launch(ATTENTION, run=False, device="reference").wait_until_idle()
    assert driver.graph.scene.tree == driver.inspection.group_trees[0].groups
