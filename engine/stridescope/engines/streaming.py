"""The document of a model on another engine, as a stream of messages."""

import time
from collections.abc import Iterator

from stridescope.backends.document import build_run_record, build_stage
from stridescope.document import BenchmarkResult, NodeRecord, RunRecord, StageRecord, Timing, apply_stage
from stridescope.engines.session import EngineSession
from stridescope.messages import (
    DeviceMessage,
    NoticeMessage,
    ProgressGenerator,
    ProgressMessage,
    RunMessage,
    StageMessage,
)
from stridescope.session.benchmark import BENCHMARK_SECONDS, measure_latency
from stridescope.session.streaming import stream_header

FINAL_STAGE_NAME = "runtime-graph"
_LATENCY_SECONDS = 0.5
_PROFILE_SECONDS = 0.4


def stream_inspection(session: EngineSession, run: bool, loads_passes: bool) -> ProgressGenerator[None]:
    """Yield the model, the imported graph, the device, the stages and the run record.

    Args:
        session: The model and inputs to inspect.
        run: Whether to time the model, unless `session` already has a measurement.
        loads_passes: Whether there is a stage for each of the engine's passes, which loads the model once per pass.

    Raises:
        StridescopeError: A step fails. The messages before it remain valid.
    """
    yield from stream_header(session.reference, session.options, session.engine_record)
    yield StageMessage(session.import_stage)
    yield ProgressMessage(f"Loading in {session.backend.title}")
    yield DeviceMessage(session.load_model(expects_profile=run).device)
    record = (session.timed_run or (yield from measure_run(session))) if run else describe_run(session)
    yield from map(NoticeMessage, session.final_graph.graph.notices)
    nodes = session.source_model.nodes
    if loads_passes:
        yield ProgressMessage(f"Loading {session.backend.title}'s passes")
        for stage in _iterate_pass_stages(session):
            nodes = apply_stage(dict(nodes), stage)
            yield StageMessage(stage)
            yield ProgressMessage(f"Loaded {stage['name']}")
    purpose = f"The graph that {session.backend.title} runs, with its layouts and kernels."
    stage = build_stage(FINAL_STAGE_NAME, purpose, nodes, session.final_graph.nodes)
    yield StageMessage(stage | {"required": "It is the engine's result.", "seconds": session.load_seconds})
    yield RunMessage(record)


def stream_metadata(session: EngineSession) -> ProgressGenerator[None]:
    """Yield the model, the options, the device and the run record, without stages and without times."""
    yield from stream_header(session.reference, session.options, session.engine_record)
    yield ProgressMessage(f"Loading in {session.backend.title}")
    yield DeviceMessage(session.model.device)
    yield from map(NoticeMessage, session.final_graph.graph.notices)
    yield RunMessage(describe_run(session))


def describe_run(session: EngineSession) -> RunRecord:
    """Return the run record of the session's graph, without a latency."""
    return build_run_record(*session.final_graph) | {"dims": session.dims, "seeded": session.has_random_inputs}


def measure_run(session: EngineSession) -> ProgressGenerator[RunRecord]:
    """Time the nodes, and then the model without profiling. In this order ONNX Runtime needs only one session."""
    warm_up_ms = yield from _warm_up(session)
    yield ProgressMessage("Profiling")
    graph = session.read_final_graph(_PROFILE_SECONDS).graph
    yield ProgressMessage("Timing")
    latency = measure_latency(session.run_model, _LATENCY_SECONDS)
    record = describe_run(session)
    record["summary"]["latency_ms"] = latency.median_ms
    record["timing"] = Timing(
        runs=latency.run_count,
        warm_up_ms=warm_up_ms,
        latency_ms=latency.median_ms,
        latency_spread_ms=latency.iqr_ms,
        profiled_ms=graph.profiled_ms,
        upload_ms=None,
        kernels_ms=record["summary"]["kernel_time_ms"],
        gaps_ms=None,
        download_ms=None,
        host_ms=None,
    )
    session.timed_run = record
    return record


def run_benchmark(session: EngineSession) -> ProgressGenerator[BenchmarkResult]:
    """Return the warm-up time and the latency. They are measured before the engine is asked for its graph."""
    warm_up_ms = yield from _warm_up(session)
    median_ms, iqr_ms, run_count = measure_latency(session.run_model, BENCHMARK_SECONDS)
    yield from stream_metadata(session)
    return BenchmarkResult(
        median_ms=median_ms,
        spread_ms=iqr_ms,
        runs=run_count,
        warm_up_ms=warm_up_ms,
        device=session.model.device["name"],
        dims=session.dims,
    )


def _warm_up(session: EngineSession) -> ProgressGenerator[float]:
    """Return the time of the first run in milliseconds. An engine plans its memory in the second."""
    model, inputs = session.model, session.inputs
    yield ProgressMessage("Timing")
    start = time.perf_counter()
    model.run(inputs)
    warm_up_ms = (time.perf_counter() - start) * 1e3
    # For a slow model another run would delay the graph, and the medians ignore one cold sample.
    if warm_up_ms < _PROFILE_SECONDS * 1e3 / 4:
        model.run(inputs)
    return warm_up_ms


def _iterate_pass_stages(session: EngineSession) -> Iterator[StageRecord]:
    nodes: dict[str, NodeRecord] = dict(session.source_model.nodes)
    for engine_pass in session.model.iterate_passes(session.inputs):
        before, nodes = nodes, session.build_records(engine_pass.graph) if engine_pass.graph else nodes
        yield build_stage(engine_pass.name, engine_pass.purpose, before, nodes) | {
            "required": engine_pass.required_reason,
            "disabled": engine_pass.graph is None,
            "seconds": engine_pass.seconds or 0.0,
        }
