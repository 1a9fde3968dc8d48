"""What a window needs to draw a model that it has just opened, sent before any pass runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from stridescope.document import StageRecord
from stridescope.messages import GroupsMessage, ProgressGenerator, StageMessage
from stridescope.options import OWN_ENGINE
from stridescope.reports.blocks.detection import find_structure_stage
from stridescope.reports.layout import replay_stages
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.worker.job import Job

if TYPE_CHECKING:
    from stridescope.passes.stage import Stage
    from stridescope.session.stage_records import StageRecorder


class ImportedModel(NamedTuple):
    """The result of `stream_import`, from which the session of `job` continues."""

    job: Job
    stage: "Stage"
    recorder: "StageRecorder"


def can_stream_import(job: Job) -> bool:
    """Disabled passes and overrides must be validated first, which needs the passes and the rules."""
    options = job.options
    is_plain = options.engine == OWN_ENGINE and not (options.disabled_passes or options.overrides)
    return is_plain and job.path is not None and not job.recording_kind


def stream_import(job: Job) -> ProgressGenerator[ImportedModel]:
    """Yield the job's document up to the import stage, without importing the passes, the kernels or OpenCL."""
    # Imported here, because a recording needs no importer.
    from stridescope.passes.stage import load_import_stage
    from stridescope.session.header import OWN_ENGINE_RECORD, stream_graph_header
    from stridescope.session.stage_records import StageRecorder

    assert job.path is not None
    job.check_file_unchanged()
    with _suspend_gc():
        stage, recorder = load_import_stage(job.path), StageRecorder()
        yield from stream_graph_header(stage.graph, job.path, job.options, OWN_ENGINE_RECORD)
        yield StageMessage(recorder.record_stage(stage))
    return ImportedModel(job, stage, recorder)


@contextmanager
def _suspend_gc() -> Iterator[None]:
    """The graph and its records all stay alive, so collections would only add a tenth to the import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def skip_import[Result](messages: ProgressGenerator[Result]) -> ProgressGenerator[Result]:
    """Yield those of `messages` that follow the import stage."""
    while not isinstance(next(messages), StageMessage):
        pass
    return (yield from messages)


def insert_groups[Result](messages: ProgressGenerator[Result]) -> ProgressGenerator[Result]:
    """Yield `messages`, with a `GroupsMessage` after the import stage and after the stage that expands control flow."""
    stages: list[StageRecord] = []
    while True:
        try:
            message = next(messages)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        yield message
        if isinstance(message, StageMessage):
            stages.append(message.stage)
            if (index := find_structure_stage(stages)) == len(stages) - 1:
                yield GroupsMessage(index, GroupTree(replay_stages(stages)))
