"""A session's document as a stream of messages, so that a client can show each record as soon as it exists."""

import sys
from contextlib import suppress

from stridescope.document import EngineRecord, RunRecord
from stridescope.errors import StridescopeError
from stridescope.ir.types import Array
from stridescope.messages import (
    DeviceMessage,
    NoticeMessage,
    ProgressGenerator,
    ProgressMessage,
    RunMessage,
    StageMessage,
)
from stridescope.ops.host import DelegatedCall, ReferenceCall
from stridescope.options import Options
from stridescope.passes.pipeline import PASSES
from stridescope.plan import Plan
from stridescope.reports.formatting import format_count, format_missing_outputs
from stridescope.runtime.stepping import StepExecutor
from stridescope.runtime.timing import measure_runs
from stridescope.session.header import OWN_ENGINE_RECORD, stream_graph_header
from stridescope.session.inputs import PreparedRun
from stridescope.session.outputs import run_plan
from stridescope.session.run_records import add_measurement
from stridescope.session.session import Session
from stridescope.session.stage_records import StageRecorder


def stream_inspection(
    session: Session, run: bool = True, recorder: StageRecorder | None = None
) -> ProgressGenerator[None]:
    """Yield the model, the imported graph, the device, each pass's stage, and the run record.

    Args:
        session: The model and inputs to inspect.
        run: Whether to time the model too, and yield a second run record with the times.
        recorder: The recorder for the stages. It must not have recorded any.

    Raises:
        StridescopeError: A step fails. The messages before it remain valid.
    """
    compiler, recorder = session.compiler, recorder or StageRecorder()
    yield from stream_header(session, session.options, OWN_ENGINE_RECORD)
    yield StageMessage(recorder.record_stage(compiler.import_stage))
    yield from _stream_device(session)
    provided = session.read_provided_inputs()
    variant = compiler.select_variant(provided.shapes, provided.arrays, provided.dims)
    cached_plan = compiler.plans.get(variant)
    if compiler.has_failing_branch(variant):
        # The plan depends on the branch that the inputs take. An error recurs below, after the stages.
        with suppress(StridescopeError):
            cached_plan = session.prepare_run().plan
    stages = cached_plan.stages[1:] if cached_plan else compiler.compile_variant(variant)
    for completed_count, stage in enumerate(stages, 1):
        yield StageMessage(recorder.record_stage(stage))
        yield ProgressMessage("Running passes", completed_count, len(PASSES))
    timed_run = session.pop_timed_run() if run else None
    yield from _stream_plan(session, timed_run)
    if run and not timed_run:
        yield from stream_measurement(session)


def stream_measurement(session: Session) -> ProgressGenerator[None]:
    """Time the model, and yield the run record with the times."""
    run = session.prepare_run()
    # Verification has run each kernel alone already.
    if session.find_verified_graph() is not run.plan.graph:
        yield from run_stepwise(run)
    yield ProgressMessage("Timing")
    measurement = measure_runs(lambda trace: run.plan.run(run.inputs, trace))
    yield from _stream_timed_run(run.plan, add_measurement(session.get_run_record(), measurement))


def _stream_timed_run(plan: Plan, record: RunRecord) -> ProgressGenerator[None]:
    """Yield the notices about the build and the timer, and `record` with the kernels that really ran."""
    nodes = dict(record["nodes"])
    for node_id, fallback in plan.executor.kernel_fallbacks.items():
        if nodes[node_id]["kernel"]:
            nodes[node_id] = nodes[node_id] | {"kernel": fallback.kernel, "kernel_fallback": str(fallback)}
    yield from map(NoticeMessage, plan.executor.build_notices)
    times_us = (node["time_us"] for node in nodes.values() if node["runs_on"] == "device")
    if notice := plan.device.describe_timer_limits([time_us for time_us in times_us if time_us is not None]):
        yield NoticeMessage(notice)
    yield RunMessage(record | {"nodes": nodes})


def stream_metadata(session: Session) -> ProgressGenerator[PreparedRun]:
    """Yield the model, the options, the device and the run record, without stages and without launching a kernel."""
    yield from stream_header(session, session.options, OWN_ENGINE_RECORD)
    yield from _stream_device(session)
    yield from _stream_plan(session)
    return session.prepare_run()


def warm_up_kernels(session: Session) -> ProgressGenerator[PreparedRun]:
    """Yield the messages of `stream_metadata`, and then build and run every kernel once."""
    run = yield from stream_metadata(session)
    yield from run_stepwise(run)
    return run


def compute_outputs(session: Session) -> ProgressGenerator[dict[str, Array]]:
    """Yield the messages of `warm_up_kernels`, and return the model's outputs by name."""
    plan, inputs = yield from warm_up_kernels(session)
    return run_plan(plan, inputs)


def run_stepwise(run: PreparedRun) -> ProgressGenerator[None]:
    """Run one kernel at a time, so that a crash or a timeout can be attributed to its node."""
    return StepExecutor.from_plan(run.plan, run.inputs).replay_steps(sys.maxsize, "Compiling kernels")


def stream_header(session: Session, options: Options, engine: EngineRecord) -> ProgressGenerator[None]:
    """Yield the session's model, and the engine and options that it runs with."""
    return stream_graph_header(session.compiler.import_stage.graph, session.path, options, engine)


def _stream_device(session: Session) -> ProgressGenerator[None]:
    device, notices = session.compiler.device_selection
    yield DeviceMessage(device.to_record())
    yield from map(NoticeMessage, notices)


def _stream_plan(session: Session, timed_run: RunRecord | None = None) -> ProgressGenerator[None]:
    """Yield `timed_run` or an untimed run record, and notices about the nodes that the own engine does not run."""
    plan = session.prepare_run().plan
    yield from _stream_timed_run(plan, timed_run) if timed_run else [RunMessage(session.get_run_record())]
    graph = plan.graph
    yield from map(NoticeMessage, format_missing_outputs(graph.missing_outputs))
    if titles := [node.op.title for node in graph.find_nodes(DelegatedCall)]:
        nodes = f"{format_count(len(titles), 'unsupported node')} ({', '.join(dict.fromkeys(titles))})"
        yield NoticeMessage(f"another engine runs {nodes} on the host")
    if calls := [(node.id, node.op.reason) for node in graph if isinstance(node.op, ReferenceCall)]:
        (first_id, reason), nodes = calls[0], format_count(len(calls), "node")
        yield NoticeMessage(f"the host computes {nodes} in place of the device. The first is {first_id}: {reason}")
