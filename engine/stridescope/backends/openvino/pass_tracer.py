"""A program that compiles a model with OpenVINO's pass tracing on, and leaves the graphs in its working directory.

Tracing is set through the environment. It saves each graph as `Model<number>_<index>_<pass>.xml`, where both numbers
count per process, and a copy of all weights in a .bin file, which is here a symbolic link to the null device.
"""

import os
import pickle
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from stridescope.backends.openvino.config import OPTIONAL_PASSES, get_core
from stridescope.backends.openvino.errors import translate_errors
from stridescope.backends.openvino.frontend import Frontend, convert_model
from stridescope.backends.openvino.runner import import_openvino
from stridescope.backends.source import SourceModel
from stridescope.errors import StridescopeError
from stridescope.overrides import Override

REQUEST_FILE_NAME, RESULT_FILE_NAME = "request.pickle", "trace.pickle"
FRONTEND_PASS_NAME = "Frontend"
_MODEL_CANDIDATE_COUNT = 4
"""The plugin's clone of the model is among this many models that OpenVINO creates next."""
_MAX_INDEX_DRIFT = 6
"""Saving a graph revalidates it, after which a few passes may run or be skipped."""
_SILENT_PASS_NAMES = ("AlignEltwiseInputRanks", "ConvertPrecision", "ConvertShapeOf3", "ReshapeOptimizations")
"""These change the graph without reporting it."""
_INNER_MANAGER_NAMES = ("LowPrecision", "Snippets:Tokenization")
"""Their passes are the steps of an optional pass, which is shown as one."""


class TraceRequest(NamedTuple):
    source: SourceModel
    overrides: tuple[Override, ...]
    device_id: str
    properties: dict[str, str]
    saved_pass: "PassRun | None" = None
    """If set, only this run of an earlier trace is saved, with its weights."""


class PassRun(NamedTuple):
    name: str
    """The C++ name."""
    manager_name: str
    seconds: float | None
    has_changed: bool
    file_name: str = ""
    occurrence: int = 0
    """The number of earlier runs with the same name."""

    def is_same_run(self, other: "PassRun") -> bool:
        return (self.name, self.occurrence) == (other.name, other.occurrence)


class Trace(NamedTuple):
    frontend: Frontend
    passes: list[PassRun]


def trace_passes(request: TraceRequest) -> Trace:
    """Compile twice: first to list the passes, and then to save the graph after those that may change it."""
    network, frontend = convert_model(request.source, request.overrides)
    conversion = PassRun(FRONTEND_PASS_NAME, "", None, True, "frontend.xml")
    if request.saved_pass != conversion:
        _discard_weights(conversion.file_name)
    import_openvino().serialize(network, conversion.file_name)
    if request.saved_pass == conversion:
        return Trace(frontend, [conversion])
    listed_runs = _compile_model(network, request, "")
    names = [request.saved_pass.name] if request.saved_pass else _list_changing_passes(listed_runs)
    filters = {part for name in names for part in name.split(",")}
    first_number = int(network.clone().get_name().removeprefix("Model")) + 1
    model_numbers = range(first_number, first_number + _MODEL_CANDIDATE_COUNT)
    for index, run in enumerate(_filter_runs(listed_runs, filters)):
        if request.saved_pass is None:
            indices = range(max(index - _MAX_INDEX_DRIFT, 0), index + _MAX_INDEX_DRIFT + 1)
        else:
            indices = range(index, index + (not run.is_same_run(request.saved_pass)))
        for number, file_index in product(model_numbers, indices):
            _discard_weights(_format_file_name(number, file_index, run))
    # The first compile has the true times, since a pass includes the saving of its inner passes.
    seconds = {(run.name, run.occurrence): run.seconds for run in listed_runs}
    traced_runs = _filter_runs(_compile_model(network, request, ",".join(filters)), filters)
    candidates = [
        [
            run._replace(file_name=file_name, seconds=seconds.get((run.name, run.occurrence)))
            for index, run in enumerate(traced_runs)
            if run.manager_name not in _INNER_MANAGER_NAMES
            and os.path.exists(file_name := _format_file_name(number, index, run))
        ]
        for number in model_numbers
    ]
    # The other models are subgraphs.
    return Trace(frontend, [conversion, *max(candidates, key=len)])


def _list_changing_passes(runs: list[PassRun]) -> list[str]:
    reported_names = [run.name for run in runs if run.has_changed and run.manager_name not in _INNER_MANAGER_NAMES]
    return [*reported_names, *_SILENT_PASS_NAMES, *(f"::{name}" for name in OPTIONAL_PASSES)]


def _filter_runs(runs: list[PassRun], filters: set[str]) -> list[PassRun]:
    """Return the runs that OpenVINO saves: those whose name contains one of `filters`."""
    names = {name for name in {run.name for run in runs} if any(part in name for part in filters)}
    return [run for run in runs if run.name in names]


def _format_file_name(model_number: int, index: int, run: PassRun) -> str:
    return f"Model{model_number}_{index:03}_{run.name}.xml"


def _discard_weights(xml_name: str) -> None:
    with suppress(FileExistsError):
        os.symlink(os.devnull, f"{xml_name.removesuffix('.xml')}.bin")


def _compile_model(network: Any, request: TraceRequest, filter_text: str) -> list[PassRun]:
    """Return every run of a pass. The log has the line `t;pass;manager;nanoseconds;changed` for each."""
    log_path = Path("passes.log")
    log_path.write_text("")
    os.environ.update(OV_ENABLE_PROFILE_PASS=log_path.name, OV_ENABLE_SERIALIZE_TRACING=filter_text)
    with translate_errors("trace its passes"):
        get_core().compile_model(network, request.device_id, request.properties)
    runs = []
    counts: Counter[str] = Counter()
    for name, manager_name, nanoseconds, flag in re.findall(r"^t;(.*);(.*);(\d+);(\d)$", log_path.read_text(), re.M):
        runs.append(PassRun(name, manager_name, int(nanoseconds) / 1e9, flag == "1", occurrence=counts[name]))
        counts[name] += 1
    return runs


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    """Read a `TraceRequest`, and save a `Trace` or an error message."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    result: Trace | str
    try:
        result = trace_passes(pickle.loads(Path(REQUEST_FILE_NAME).read_bytes()))
    except StridescopeError as error:
        result = str(error)
    except OSError as error:
        result = f"cannot trace OpenVINO's passes: {error.strerror}"
    Path(RESULT_FILE_NAME).write_bytes(pickle.dumps(result))
