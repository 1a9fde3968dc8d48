"""A what-if on a large plan checks the changed nodes and the outputs. Here every plan counts as large."""

import pytest

from debug.faults import DETECTOR, KERNEL_FAULTS, create_debugger
from stridescope import Override
from stridescope.debug import change_verification
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.session import DebugSession
from stridescope.messages import RunMessage, run_to_completion
from stridescope.options import Options
from stridescope.reports.layout import replay_stages
from stridescope.session.session import Session
from stridescope.session.stage_records import StageRecorder, build_node_record
from stridescope.session.streaming import stream_inspection
from support import get_device


@pytest.fixture(autouse=True)
def treat_every_plan_as_large(monkeypatch):
    monkeypatch.setattr(change_verification, "MIN_NODE_COUNT", 0)


@pytest.fixture(scope="module")
def debugger():
    return create_debugger(DETECTOR)


def test_only_the_affected_nodes_are_checked(debugger):
    before, after = debugger.what_if(Override("conv_16", "no-fusion"))
    assert before["verification"]["ok"] and before["verification"]["outputs"] and not before["verification"]["nodes"]
    assert after["verification"]["ok"]
    assert "conv_16" in after["verification"]["nodes"]
    assert "conv_0" not in after["verification"]["nodes"]
    assert after["error"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["returns early", "wrong arithmetic", "writes out of bounds", "reads unwritten memory"]
)
def test_a_fault_in_an_edited_kernel_has_the_same_cause_as_in_a_full_verification(debugger, fault):
    kernels = {"conv_7": KERNEL_FAULTS[fault](debugger.kernel_source("conv_7"))}
    actual = debugger.what_if(kernels=kernels)[1]["verification"]
    expected = create_debugger(DETECTOR, kernels=kernels).verify(runtime=False)
    assert (actual["first_bad_node"], actual["cause"]) == ("conv_7", expected["cause"])
    assert "conv_0" not in actual["nodes"]


def test_a_changed_plan_without_a_baseline_is_verified_whole():
    session = Session.from_source(DETECTOR, Options(get_device(), overrides=(Override("conv_16", "no-fusion"),)), {})
    assert "conv_0" in run_to_completion(DebugSession(session).measure_metrics(None))["verification"]["nodes"]


def test_the_inspection_after_a_what_if_has_its_times_on_the_same_inputs_only():
    def list_latencies(session):
        messages = [message for message in stream_inspection(session) if isinstance(message, RunMessage)]
        return [message.run["summary"]["latency_ms"] for message in messages]

    session = Session.from_source(DETECTOR, Options(get_device()), {})
    latency_ms = run_to_completion(DebugSession(session).measure_metrics(None))["latency_ms"]
    inputs = session.prepare_run().inputs
    assert latency_ms not in list_latencies(session.clone_with_inputs({name: x * 2 for name, x in inputs.items()}))
    assert list_latencies(session) == [latency_ms]
    assert latency_ms not in list_latencies(session)


def test_a_wrong_output_requires_a_full_verification(monkeypatch):
    session = Session.from_source(DETECTOR, Options(get_device()), {})
    session.mark_verified()
    plan, _ = session.prepare_run()
    run = plan.run
    monkeypatch.setattr(plan, "run", lambda *args: {name: value + 1 for name, value in run(*args).items()})
    verification = change_verification.verify_changes(session.prepare_run(), plan.graph, session.get_reference_cache())
    assert run_to_completion(verification) is None


def test_other_inputs_are_verified_whole():
    session = Session.from_source(DETECTOR, Options(get_device()), {})
    assert run_to_completion(DebugSession(session).verify_run(use_oracle=False))["ok"]
    inputs = session.prepare_run().inputs
    assert session.clone_with_inputs(inputs).find_verified_graph() is not None
    assert session.clone_with_inputs({name: array * 2 for name, array in inputs.items()}).find_verified_graph() is None


REUSE_CASES = {
    "fusion": ({"overrides": (Override("conv_16", "no-fusion"),)}, "fuse-epilogues"),
    "format": ({"overrides": (Override("conv_16", "format", "bfyx"),)}, "choose-formats"),
    "kernel": ({"overrides": (Override("conv_16", "kernel", "conv_naive"),)}, "use-winograd"),
    "edited kernel": ({"kernels": (("conv_16", "source"),)}, "select-kernels"),
    "disabled pass": ({"disabled_passes": ("make-views",)}, "make-views"),
    "precision": ({"precision": "f16"}, "lower"),
}


@pytest.mark.parametrize(("changes", "expected_stage_name"), REUSE_CASES.values(), ids=REUSE_CASES)
@pytest.mark.parametrize("is_undo", [False, True])
def test_stages_before_the_first_affected_pass_are_reused(changes, expected_stage_name, is_undo):
    def record_stages(session, recorder):
        return [recorder.record_stage(stage) | {"seconds": 0} for stage in session.prepare_run().plan.stages]

    options = [Options(get_device()), Options(get_device(), **changes)][:: -1 if is_undo else 1]
    baseline, recorder = Session.from_source(DETECTOR, options[0], {}), StageRecorder()
    record_stages(baseline, recorder)
    changed = baseline.clone_with_options(options[1])
    pairs = zip(baseline.prepare_run().plan.stages, changed.prepare_run().plan.stages, strict=True)
    assert next(after.name for before, after in pairs if after is not before) == expected_stage_name
    expected = record_stages(Session.from_source(DETECTOR, options[1], {}), StageRecorder())
    assert record_stages(changed, StageRecorder(recorder)) == expected
    graph = changed.prepare_run().plan.graph
    owners = graph.compute_buffer_owners()
    assert replay_stages(expected) == {node.id: build_node_record(node, owners[node.id], True) for node in graph}


def test_reference_values_are_reused_only_for_the_same_inputs():
    session = Session.from_source(DETECTOR, Options(get_device()), {})
    run_to_completion(DebugSession(session).measure_metrics(None))
    cache, (plan, inputs) = session.get_reference_cache(), session.prepare_run()
    assert set(get_output_sources(cache.graph).values()) <= cache.values.keys()
    changed = session.clone_with_options(Options(plan.device, disabled_passes=("make-views",)))
    assert changed.get_reference_cache() is cache
    assert not changed.clone_with_inputs({name: x * 2 for name, x in inputs.items()}).get_reference_cache().values
