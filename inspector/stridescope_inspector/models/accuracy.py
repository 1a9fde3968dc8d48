"""The window's accuracy analysis: its requests, and the mapping between its records and the graph's nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from psygnal import Signal

from stridescope.accuracy.roles import choose_default_options
from stridescope.accuracy.sample_files import split_samples
from stridescope.accuracy_records import AccuracyReport, TensorError
from stridescope.errors import InputError
from stridescope.options import InputSpec
from stridescope.reports.accuracy import tables
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.columns import Column
from stridescope.suffixes import MODEL_SUFFIXES
from stridescope_inspector.models.inspection import drop_model_specific_options
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.worker.requests import AccuracyRequest, AccuracySpec


class AccuracyTable(NamedTuple):
    columns: Sequence[Column[Any]]
    rows: list[Any]


def build_tables(report: AccuracyReport) -> dict[str, AccuracyTable]:
    """Return the tables that have rows, by title, with the most useful first."""
    runtime = report["runtime"]
    contents: dict[str, tuple[tuple[Column[Any], ...], list[Any]]] = {
        "Sensitivity": (tables.SENSITIVITY_COLUMNS, report["sensitivity"] or []),
        "Causes": (tables.FINDING_COLUMNS, report["findings"]),
        "Tensors": (tables.TENSOR_COLUMNS, report["tensors"]),
        "Weights": (tables.WEIGHT_COLUMNS, report["weights"]),
        "Outputs": (tables.OUTPUT_COLUMNS, report["outputs"]),
        "Unfused quantizers": (tables.RUNTIME_COLUMNS, runtime["unfused_quantizers"] if runtime else []),
        "Float layers": (tables.RUNTIME_COLUMNS, runtime["float_layers"] if runtime else []),
    }
    return {
        title: AccuracyTable(tables.select_columns(columns, rows), rows)
        for title, (columns, rows) in contents.items()
        if rows
    }


def find_node_id(index: NodeErrorIndex, tensor: TensorError | None, snapshot: Snapshot) -> str | None:
    """Return the node of `snapshot` that computes a tensor, or that reads a weight."""
    source_ids = index.get_source_ids(tensor) if tensor else []
    return next(filter(None, map(snapshot.find_successor, source_ids)), None)


def choose_main_tensor(tensors: list[TensorError]) -> TensorError | None:
    """Return the tensor whose quantizer adds the most noise, or else the first."""
    return min(
        tensors, key=lambda tensor: tensor["quantizer"]["sqnr_db"] if tensor["quantizer"] else math.inf, default=None
    )


class AccuracyModel:
    focus_changed = Signal()

    def __init__(self, selection: SelectionModel) -> None:
        self.selection, self.inspection = selection, selection.inspection
        self.spec: AccuracySpec | None = None
        """That of the last comparison that was requested for this model."""
        self._reported_spec: AccuracySpec | None = None
        self._focused_name: str | None = None
        selection.model_opened.connect(self._forget_spec)

    def _forget_spec(self) -> None:
        self.spec = self._reported_spec = None

    @property
    def index(self) -> NodeErrorIndex | None:
        return self.inspection.accuracy

    @property
    def report(self) -> AccuracyReport | None:
        return self.index.report if self.index else None

    @property
    def can_compare(self) -> bool:
        return self.inspection.can_run_checks

    @property
    def can_rank(self) -> bool:
        return self.can_compare and self.report is not None and self._reported_spec is not None

    @property
    def can_write_model(self) -> bool:
        """Whether both models are ONNX files."""
        sources = self.inspection.job.source, self._reported_spec and self._reported_spec.other_source
        return all(isinstance(path, str) and Path(path).suffix.lower() in MODEL_SUFFIXES["onnx"] for path in sources)

    def compare_models(self, other_path: str, engine: str, precision: str, sample_path: str) -> None:
        """Start a comparison with `other_path`, or if that is empty with the open model, under the given options."""
        job = self.inspection.job
        samples = InputSpec(sample_path) if sample_path else job.input_spec
        try:
            options = replace(drop_model_specific_options(job.options).with_engine(engine), precision=precision)
            if not other_path and options == job.options:
                options = next(other for other in choose_default_options(options, options) if other != options)
            sample_paths = [path for sample in split_samples(samples) for path in sample.list_files(job.path)]
        except InputError as error:
            self.inspection.report_error(str(error))
            return
        self.inspection.extra_inputs.update(filter(None, (other_path, *sample_paths)))
        self.spec = AccuracySpec(other_path or job.source, options, samples, detects_roles=True)
        self._send_request(AccuracyRequest(job, self.spec), "Comparing values")

    def rank_layers(self) -> None:
        if self._reported_spec:
            self._send_request(AccuracyRequest(self.inspection.job, self._reported_spec, True), "Ranking layers")

    def fix_model(self, min_sqnr_db: float, output_path: Path | None, on_success: Callable[[], None]) -> None:
        """Select the layers that reach `min_sqnr_db`, and write the model if there is an `output_path`."""
        if self._reported_spec:
            request = AccuracyRequest(self.inspection.job, self._reported_spec, True, min_sqnr_db, output_path)
            self._send_request(request, "Choosing layers", on_success)

    def _send_request(
        self, request: AccuracyRequest, label: str, on_success: Callable[[], None] = lambda: None
    ) -> None:
        def handle_report(report: AccuracyReport) -> None:
            self._reported_spec = request.spec
            self.inspection.record_accuracy(request.job, report)
            on_success()

        # A reload would kill the worker while it writes the file.
        run_task = self.inspection.run_uninterruptible_task if request.output_path else self.inspection.run_task
        run_task(request, label, handle_report)

    def find_row_node_id(self, row: Any) -> str:
        """Return the id, in the current stage, of the node that a row of any table stands for, or ""."""
        index, snapshot = self.index, self.selection.snapshot
        return (index and snapshot and find_node_id(index, index.find_row_tensor(row), snapshot)) or ""

    def select_row(self, row: Any) -> None:
        tensor = self.index and self.index.find_row_tensor(row)
        self._focused_name = tensor["name"] if tensor else None
        if node_id := self.find_row_node_id(row):
            self.selection.select_node(node_id)

    def list_selected_tensors(self) -> list[TensorError]:
        index, node = self.index, self.selection.selected_node
        return index.list_node_tensors(node) if index and node else []

    @property
    def focused_tensor(self) -> TensorError | None:
        """The one that the user chose among those of the selected node, or else its main one."""
        tensors = self.list_selected_tensors()
        return next((tensor for tensor in tensors if tensor["name"] == self._focused_name), choose_main_tensor(tensors))

    def focus_tensor(self, name: str) -> None:
        self._focused_name = name
        self.focus_changed.emit()
