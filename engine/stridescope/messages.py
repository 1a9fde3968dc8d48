"""The typed messages that long operations yield, and the base types of the worker protocol.

A request is answered by any number of `Message`s, and then by one `ResultMessage` or `ErrorMessage`.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec

from stridescope.accuracy_records import AccuracyReport
from stridescope.check_records import CheckResults
from stridescope.document import (
    DeviceRecord,
    Document,
    EngineRecord,
    ModelRecord,
    OptionsRecord,
    PeakPerformance,
    RunRecord,
    StageRecord,
)
from stridescope.errors import ErrorKind


class TaggedStruct(msgspec.Struct, frozen=True, tag=True):
    """The base of every value that crosses the worker's pipe at the top level."""


class ModelMessage(TaggedStruct, frozen=True):
    model: ModelRecord | None


class EngineMessage(TaggedStruct, frozen=True):
    engine: EngineRecord | None


class OptionsMessage(TaggedStruct, frozen=True):
    options: OptionsRecord | None


class DeviceMessage(TaggedStruct, frozen=True):
    device: DeviceRecord | None


class PeakPerformanceMessage(TaggedStruct, frozen=True):
    peak_performance: PeakPerformance | None


class StageMessage(TaggedStruct, frozen=True):
    stage: StageRecord


class KnownStageMessage(TaggedStruct, frozen=True):
    """Replaces a `StageMessage` whose record the client has, at `index` in its previous document."""

    index: int


class GroupsMessage(TaggedStruct, frozen=True):
    """Follows the stage at `stage_index`, if the client asked for the groups in which it folds the graph."""

    stage_index: int
    tree: Any


class RunMessage(TaggedStruct, frozen=True):
    run: RunRecord


class AccuracyMessage(TaggedStruct, frozen=True):
    accuracy: AccuracyReport


class ChecksMessage(TaggedStruct, frozen=True):
    checks: CheckResults


class NoticeMessage(TaggedStruct, frozen=True):
    text: str


class RecordingEndMessage(TaggedStruct, frozen=True):
    """Follows the last record of a document that was loaded from a file."""


class ProgressMessage(TaggedStruct, frozen=True):
    label: str
    completed_count: int = 0
    total_count: int = 0
    """0 if unknown."""


class KernelStartMessage(TaggedStruct, frozen=True):
    """Precedes a launch, so that the client can attribute a crash or a timeout to the node."""

    node_id: str


class KernelEndMessage(TaggedStruct, frozen=True):
    """The kernel of the last `KernelStartMessage` has returned."""


type Message = (
    ModelMessage
    | EngineMessage
    | OptionsMessage
    | DeviceMessage
    | PeakPerformanceMessage
    | StageMessage
    | KnownStageMessage
    | GroupsMessage
    | RunMessage
    | ChecksMessage
    | AccuracyMessage
    | NoticeMessage
    | RecordingEndMessage
    | ProgressMessage
    | KernelStartMessage
    | KernelEndMessage
)
type ProgressGenerator[Result] = Generator[Message, None, Result]
"""An operation that yields messages while it runs, and returns `Result`."""


class ResultMessage[Result](TaggedStruct, frozen=True):
    value: Result


class ErrorMessage(TaggedStruct, frozen=True):
    kind: ErrorKind
    text: str
    node_id: str | None = None
    line: int | None = None
    """The line of an edited kernel's source at which the build failed."""


class Request[Result](TaggedStruct, frozen=True):
    """An operation for a worker process, whose result has the type `Result`."""

    @property
    def output_paths(self) -> tuple[Path, ...]:
        """The files that the worker writes. Their temporary files are removed if it is killed."""
        return ()

    def create_result(self, value: Result) -> ResultMessage[Result]:
        """Wrap a handler's return value. This is where mypy checks it against the request's result type."""
        return ResultMessage(value)


def run_to_completion[Result](operation: ProgressGenerator[Result]) -> Result:
    """Discard the messages of `operation`, and return its result."""
    while True:
        try:
            next(operation)
        except StopIteration as stop:
            return stop.value


def apply_message(document: Document, message: Message) -> None:
    """Store the record that `message` carries in `document`. Messages without a record are ignored."""
    match message:
        case ModelMessage(model):
            document["model"] = model
        case EngineMessage(engine):
            document["engine"] = engine
        case OptionsMessage(options):
            document["options"] = options
        case DeviceMessage(device):
            document["device"] = device
        case PeakPerformanceMessage(peak_performance):
            document["ceilings"] = peak_performance
        case StageMessage(stage):
            document["stages"].append(stage)
        case RunMessage(run):
            document["outcome"] = run
        case AccuracyMessage(accuracy):
            document["accuracy"] = accuracy
        case ChecksMessage(checks):
            document["checks"] = checks
        case NoticeMessage(text) if text not in document["notices"]:
            document["notices"].append(text)
