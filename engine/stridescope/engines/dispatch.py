"""The operations that every engine supports, on a session of either kind."""

from typing import TYPE_CHECKING

from stridescope.backends.registry import BACKENDS
from stridescope.compiler import Compiler
from stridescope.document import BenchmarkResult, DeviceRecord
from stridescope.engines import streaming as engine_streaming
from stridescope.engines.session import EngineSession
from stridescope.importers import ModelSource
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, RunMessage
from stridescope.options import OWN_ENGINE, Options
from stridescope.reports.layer_names import LayerNames
from stridescope.runtime.device_ranking import rank_devices
from stridescope.runtime.device_selection import list_devices
from stridescope.session import benchmark, streaming
from stridescope.session.inputs import InputSource
from stridescope.session.outputs import flatten_outputs
from stridescope.session.session import Session
from stridescope.session.stage_records import StageRecorder

if TYPE_CHECKING:
    from stridescope.debug.operations import DebugOperations

type AnySession = Session | EngineSession


def create_session(
    source: ModelSource, options: Options, inputs: InputSource, option_files: tuple[str, ...] = ()
) -> AnySession:
    """Import `source` for the engine that `options` selects."""
    if options.engine == OWN_ENGINE:
        return Session(Compiler(source, options, allows_missing_outputs=True), inputs, option_files)
    return EngineSession.from_source(source, options, inputs, option_files)


def create_debug_session(session: AnySession) -> "DebugOperations":
    # Imported here so that opening a model does not load the debugger.
    if isinstance(session, Session):
        from stridescope.debug.session import DebugSession

        return DebugSession(session)
    from stridescope.engines.debug_session import EngineDebugSession

    return EngineDebugSession(session)


def validate_inputs(session: AnySession) -> None:
    """Raise if the model does not compile for the session's inputs."""
    if isinstance(session, Session):
        session.prepare_run()
    else:
        session.reference.read_provided_inputs()
        session.load_model()


def collect_layer_names(session: AnySession) -> LayerNames:
    if isinstance(session, Session):
        nodes = (node for stage in session.prepare_run().plan.stages for node in stage.graph)
        return LayerNames((node.id, node.name) for node in nodes if node.name not in ("", node.id))
    return LayerNames.from_nodes((*session.source_model.nodes.values(), *session.final_graph.nodes.values()))


def get_input_source(session: AnySession) -> InputSource:
    return session.inputs if isinstance(session, Session) else session.reference.inputs


def stream_inspection(
    session: AnySession, run: bool, loads_passes: bool = False, recorder: StageRecorder | None = None
) -> ProgressGenerator[None]:
    """Yield the session's document. Stridescope's own passes are always included."""
    if isinstance(session, Session):
        return streaming.stream_inspection(session, run, recorder)
    return engine_streaming.stream_inspection(session, run, loads_passes)


def stream_measurement(session: AnySession) -> ProgressGenerator[None]:
    """Time the model, and yield the run record with the times."""
    if isinstance(session, Session):
        yield from streaming.stream_measurement(session)
    else:
        yield RunMessage((yield from engine_streaming.measure_run(session)))


def stream_metadata(session: AnySession) -> ProgressGenerator[object]:
    """Yield the model, the options, the device and an untimed run record."""
    if isinstance(session, Session):
        return streaming.stream_metadata(session)
    return engine_streaming.stream_metadata(session)


def compute_outputs(session: AnySession) -> ProgressGenerator[dict[str, Array]]:
    if isinstance(session, Session):
        return flatten_outputs((yield from streaming.compute_outputs(session)))
    yield from engine_streaming.stream_metadata(session)
    return flatten_outputs(session.run_model())


def run_benchmark(session: AnySession) -> ProgressGenerator[BenchmarkResult]:
    return benchmark.run_benchmark(session) if isinstance(session, Session) else engine_streaming.run_benchmark(session)


def list_device_records(engine: str) -> list[DeviceRecord]:
    """Return the devices of `engine`, best first."""
    if engine == OWN_ENGINE:
        return [device.to_record() for device in rank_devices(list_devices())]
    return BACKENDS[engine].import_engine().list_devices()
