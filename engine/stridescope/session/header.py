"""The first messages of a document: the model, the engine and the options. They need no pass and no device."""

from dataclasses import asdict
from pathlib import Path

from stridescope.document import EngineRecord, InputRecord, ModelRecord, OptionsRecord
from stridescope.ir.graph import Graph
from stridescope.messages import EngineMessage, ModelMessage, OptionsMessage, ProgressGenerator
from stridescope.ops.base import Output
from stridescope.options import OWN_ENGINE, Options
from stridescope.runtime.input_generator import find_dynamic_dims
from stridescope.session.file_records import build_file_record
from stridescope.session.stage_records import serialize_dims
from stridescope.version import __version__

OWN_ENGINE_RECORD = EngineRecord(name=OWN_ENGINE, version=__version__)


def stream_graph_header(
    graph: Graph, path: str | None, options: Options, engine: EngineRecord
) -> ProgressGenerator[None]:
    """Yield the model that was imported from `path` as `graph`, and the engine and options that it runs with."""
    inputs = [
        InputRecord(name=name, dtype=type.dtype, shape=serialize_dims(type.shape))
        for name, type in graph.input_types.items()
    ]
    outputs = [node.op.name for node in graph if isinstance(node.op, Output)]
    dims = list(find_dynamic_dims(graph))
    model = ModelRecord(name=graph.name, path=path and str(Path(path)), inputs=inputs, outputs=outputs, dims=dims)
    if file_record := build_file_record(graph):
        model["file"] = file_record
    yield ModelMessage(model)
    yield EngineMessage(engine)
    record = OptionsRecord(
        precision=options.precision,
        policy=options.policy,
        disabled_passes=list(options.disabled_passes),
        overrides=list(map(str, options.overrides)),
        edited_kernels=[node_id for node_id, _ in options.kernels],
    )
    if options.optimization_level != Options.optimization_level:
        record["optimization_level"] = options.optimization_level
    if options.overrides:
        record["override_entries"] = list(map(asdict, options.overrides))
    if options.thread_count:
        record["thread_count"] = options.thread_count
    yield OptionsMessage(record)
