"""The displayed slice of the selected node's tensor, and the normalization of its values for a heat map."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from psygnal import Signal

from stridescope.debug.records import SliceSpec, TensorSlice, ValueView
from stridescope.errors import InputError
from stridescope.files import check_output_path
from stridescope.reports import formatting
from stridescope.reports.layout import is_constant
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.file_contents import FileContentsModel
from stridescope_inspector.worker.file_requests import SaveInitializerRequest
from stridescope_inspector.worker.requests import ReadSliceRequest, SaveTensorRequest

DISPLAY_MODE_LABELS: dict[ValueView, str] = {
    "logical": "Tensor",
    "raw": "Raw buffer",
    "reference": "Reference",
    "difference": "Difference",
}


def get_top_level_id(node_path: str) -> str:
    """Return the id of an initializer, or of the node whose subgraph contains it."""
    return node_path.partition("/")[0]


class TensorValuesModel:
    changed = Signal()
    slice_changed = Signal()

    def __init__(self, debugger: DebuggerModel) -> None:
        self.debugger, self.selection, self.inspection = debugger, debugger.selection, debugger.inspection
        self.file_contents = FileContentsModel(self.inspection)
        self.slice_spec = SliceSpec()
        self.tensor_slice: TensorSlice | None = None
        self.message = ""
        """The reason why `tensor_slice` is None."""
        self._node_id: str | None = None
        self._stage_name: str | None = None
        self._selected_path: str | None = None
        """The initializer of the last `select_initializer`, which may be inside the selected node's subgraph."""
        self.selection.selection_changed.connect(self._clear_selected_path)
        for signal in (
            self.selection.selection_changed,
            self.selection.stage_changed,
            self.inspection.requests.request_finished,
            self.file_contents.query_finished,
            debugger.execution_changed,
        ):
            signal.connect(self.changed.emit)
        self.inspection.document_replaced.connect(self._clear_slice)

    @property
    def stage_name(self) -> str | None:
        """The name of the selected pass, or None for the final plan."""
        index = self.selection.stage_index
        return self.selection.stages[index]["name"] if index < self.selection.last_index else None

    @property
    def initializer_path(self) -> str | None:
        """The selected constant, if it is still as the file stores it. Reading it needs no compiled model."""
        node, selection = self.selection.selected_node, self.selection
        if not (node and self.file_contents.is_readable and self.slice_spec.view in ("logical", "reference")):
            return None
        if selection.stages[selection.stage_index]["name"] not in ("import", "infer-shapes"):
            return None
        return self._selected_path or (node["id"] if is_constant(node) else None)

    def select_initializer(self, node_path: str) -> None:
        """Select an initializer in the imported graph, since a later pass may have folded or changed it."""
        self.selection.set_stage(0)
        self.selection.select_node(get_top_level_id(node_path))
        self._selected_path = node_path
        self._set_slice_spec(SliceSpec())

    def _clear_selected_path(self) -> None:
        self._selected_path = None

    def _clear_slice(self) -> None:
        self.tensor_slice = None

    def update_slice(self) -> None:
        """Request the current slice. The previous slice of the same node and pass is retained until it arrives."""
        initializer_path = self.initializer_path
        if (node := initializer_path or self.selection.selected_id) != self._node_id:
            self._node_id, self.tensor_slice, self.slice_spec = node, None, SliceSpec(self.slice_spec.view)
        if self.stage_name != self._stage_name:
            self._stage_name, self.tensor_slice = self.stage_name, None
        if node is None:
            self.message = "Select a node to see its output."
        else:
            self._query_slice(node, initializer_path)
        self.slice_changed.emit()

    def _query_slice(self, node: str, initializer_path: str | None) -> None:
        if initializer_path:
            result = self.file_contents.query_slice(initializer_path, self.slice_spec)
        else:
            state = self.debugger.execution_state
            result = self.inspection.requests.query_latest(
                ReadSliceRequest(self.inspection.job, node, self.slice_spec, state, self.stage_name)
            )
        if result.is_ready:
            self.tensor_slice = None if result.error else result.value
        self.message = self.inspection.layer_names.expand_ids(result.error or "Fetching…")

    def set_display_mode(self, display_mode: ValueView) -> None:
        """Switch the display mode. The axes are preserved, except to or from the raw buffer, whose axes differ."""
        has_same_axes = "raw" not in (display_mode, self.slice_spec.view)
        self._set_slice_spec(self.slice_spec._replace(view=display_mode) if has_same_axes else SliceSpec(display_mode))

    def set_axis(self, side: int, axis: int) -> None:
        assert self.tensor_slice is not None
        axes = list(self.tensor_slice["axes"])
        if axes[1 - side] == axis:
            axes[1 - side] = axes[side]
        axes[side] = axis
        self._set_slice_spec(SliceSpec(self.slice_spec.view, (axes[0], axes[1])))

    def set_position(self, axis: int, position: int) -> None:
        assert self.tensor_slice is not None
        index = list(self.slice_spec.position or self.tensor_slice["index"])
        index[axis] = position
        self._set_slice_spec(self.slice_spec._replace(axes=self.tensor_slice["axes"], position=tuple(index)))

    def _set_slice_spec(self, slice_spec: SliceSpec) -> None:
        self.slice_spec = slice_spec
        self.changed.emit()

    def format_label(self, node_path: str) -> str:
        """Return the name and id of the node or the subgraph's initializer that a slice is from."""
        if self.selection.snapshot and node_path in self.selection.snapshot.nodes:
            return formatting.format_node_label(self.selection.snapshot.nodes[node_path])
        return next((row["name"] for row in self.file_contents.initializers if row["node"] == node_path), node_path)

    def describe_element(self, row: int, column: int) -> str:
        assert self.tensor_slice is not None
        index, ownership_mask = list(self.tensor_slice["index"]), self.tensor_slice["own"]
        for axis, step in zip(self.tensor_slice["axes"], (row, column), strict=True):
            index[axis] += step
        coordinates = ", ".join(
            f"{label} {position}" for label, position in zip(self.tensor_slice["labels"], index, strict=True) if label
        )
        is_foreign = ownership_mask is not None and not ownership_mask[row, column]
        suffix = "  (not this node's)" if is_foreign else ""
        return f"[{coordinates}] = {self.tensor_slice['values'][row, column]!s}{suffix}"

    def save_tensor(self, path: str) -> None:
        try:
            check_output_path(Path(path), [".npy"], self.inspection.job.input_paths)
        except InputError as error:
            self.inspection.report_error(str(error))
        else:
            node_id, state = self.selection.selected_id, self.debugger.execution_state
            assert node_id is not None
            job = self.inspection.job
            request = (
                SaveInitializerRequest(job, Path(path), self.initializer_path)
                if self.initializer_path
                else SaveTensorRequest(job, Path(path), node_id, self.slice_spec.view, state, self.stage_name)
            )
            self.inspection.run_task(request, "Saving", lambda _: None)


def normalize_values(values: NDArray[np.generic]) -> tuple[NDArray[np.float64], float]:
    """Return `values` scaled to [-1, 1], with NaN for non-finite values, and the magnitude that maps to 1."""
    with np.errstate(all="ignore"):
        values_f64 = values.astype(np.float64)
        is_finite = np.isfinite(values_f64)
        max_magnitude = float(np.abs(values_f64).max(initial=0, where=is_finite))
        return np.where(is_finite, values_f64 / (max_magnitude or 1), np.nan), max_magnitude
