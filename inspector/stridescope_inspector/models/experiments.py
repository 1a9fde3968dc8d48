"""Overrides and edited kernels. Each change is tested first, and is applied only if it compiles and runs."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from psygnal import Signal

from stridescope.debug.records import RunMetrics
from stridescope.errors import InputError
from stridescope.files import check_output_path, write_bytes
from stridescope.options import Options
from stridescope.overrides import Override, merge_overrides, parse_override_entries, read_overrides, serialize_overrides
from stridescope.reports import formatting
from stridescope_inspector.models.selection import SelectionModel
from stridescope_inspector.worker.requests import MetricsRequest

_EDIT_TITLE_PREFIX = "edit the kernel of"


class PlanEdits(NamedTuple):
    overrides: tuple[Override, ...]
    kernels: tuple[tuple[str, str], ...]
    disabled_passes: tuple[str, ...]
    optimization_level: str
    thread_count: int | None


class ExperimentResult(NamedTuple):
    title: str
    node: str | None
    before: RunMetrics | None = None
    after: RunMetrics | None = None
    error: str | None = None
    error_line: int | None = None
    """The line of the edited source at which the build failed."""

    @property
    def is_edit(self) -> bool:
        return self.title.startswith(_EDIT_TITLE_PREFIX)


class ExperimentModel:
    changed = Signal()
    rejected = Signal()

    def __init__(self, selection: SelectionModel) -> None:
        self.inspection = selection.inspection
        self._invalidate_state()
        selection.model_opened.connect(self._invalidate_state)
        self.inspection.document_replaced.connect(self._handle_engine_change)

    def _handle_engine_change(self) -> None:
        """Node ids and pass names in the history mean nothing to another engine."""
        if self.inspection.job.options.engine != self._engine:
            self._reset_history()
            self.changed.emit()

    def _reset_history(self) -> None:
        self._engine = self.inspection.job.options.engine
        self.result: ExperimentResult | None = None
        self.editor_sources: dict[str, str] = {}
        """The editor text of each node's kernel, whether or not it builds."""
        self.undo_stack: list[PlanEdits] = []
        self.redo_stack: list[PlanEdits] = []
        self._cached_baseline: tuple[object, RunMetrics | None] = None, None
        """The key and metrics of the current plan, so that testing a kernel edit takes one run instead of two."""

    def _invalidate_state(self) -> None:
        self._reset_history()
        self._saved_overrides = {"": frozenset(self.current_edits.overrides)}
        """By file path. The initial overrides count as saved, as do the initial kernels in `_saved_sources`."""
        self._saved_sources = dict(self.current_edits.kernels)
        self.inspection.extra_inputs.clear()

    @property
    def current_edits(self) -> PlanEdits:
        return PlanEdits(*(getattr(self.inspection.job.options, name) for name in PlanEdits._fields))

    def disable_passes(self, *names: str) -> None:
        disabled_passes = self.inspection.job.options.disable_passes(names).disabled_passes
        edits = self.current_edits._replace(disabled_passes=disabled_passes)
        self._apply_edits(f"disable {', '.join(names)}", None, edits)

    def enable_pass(self, name: str) -> None:
        disabled_passes = tuple(other for other in self.current_edits.disabled_passes if other != name)
        self._apply_edits(f"enable {name}", None, self.current_edits._replace(disabled_passes=disabled_passes))

    def set_optimization_level(self, level: str) -> None:
        self._apply_edits(f"optimization level {level}", None, self.current_edits._replace(optimization_level=level))

    def set_thread_count(self, thread_count: int | None) -> None:
        title = formatting.format_count(thread_count, "thread") if thread_count else "the default thread count"
        self._apply_edits(title, None, self.current_edits._replace(thread_count=thread_count))

    def apply_overrides(self, *overrides: Override) -> None:
        edits = self.current_edits._replace(overrides=merge_overrides(self.current_edits.overrides, *overrides))
        self._apply_edits(", ".join(map(str, overrides)), overrides[0].node_id, edits)

    def remove_override(self, index: int) -> None:
        removed = self.current_edits.overrides[index]
        overrides = tuple(override for override in self.current_edits.overrides if override != removed)
        self._apply_edits(
            f"remove override {removed}", removed.node_id, self.current_edits._replace(overrides=overrides)
        )

    def rebuild_kernel(self, node: str) -> None:
        kernels = dict(self.current_edits.kernels) | {node: self.editor_sources[node]}
        self._apply_edits(
            f"{_EDIT_TITLE_PREFIX} {node}", node, self.current_edits._replace(kernels=tuple(kernels.items()))
        )

    def revert_kernel(self, node: str) -> None:
        self.editor_sources.pop(node, None)
        if node in dict(self.current_edits.kernels):
            kernels = tuple(pair for pair in self.current_edits.kernels if pair[0] != node)
            self._apply_edits(f"revert the kernel of {node}", node, self.current_edits._replace(kernels=kernels))
        else:
            self.result = None
            self.changed.emit()

    def undo_change(self) -> None:
        self._try_edits(
            "undo",
            None,
            self.undo_stack[-1],
            lambda previous_edits: self._move_history_entry(self.undo_stack, self.redo_stack, previous_edits),
        )

    def redo_change(self) -> None:
        self._try_edits(
            "redo",
            None,
            self.redo_stack[-1],
            lambda previous_edits: self._move_history_entry(self.redo_stack, self.undo_stack, previous_edits),
        )

    def _move_history_entry(self, source: list[PlanEdits], target: list[PlanEdits], previous_edits: PlanEdits) -> None:
        # The built source remains in the history. Dropping the editor text makes the editor show the active kernel.
        for node, text in set(previous_edits.kernels) - set(source.pop().kernels):
            if self.editor_sources.get(node) == text:
                del self.editor_sources[node]
        target.append(previous_edits)

    def load_overrides(self, path: str) -> None:
        try:
            overrides = read_overrides(path)
        except InputError as error:
            self.inspection.report_error(str(error))
        else:
            self._saved_overrides[os.path.realpath(path)] = frozenset(overrides)
            self._apply_edits(f"load {Path(path).name}", None, self.current_edits._replace(overrides=overrides))

    @property
    def has_unsaved_overrides(self) -> bool:
        overrides = frozenset(self._latest_options.overrides)
        return bool(overrides) and overrides not in self._saved_overrides.values()

    @property
    def unsaved_kernels(self) -> dict[str, str]:
        """The latest source of each edited node, built or not, that has not been saved."""
        sources = dict(self._latest_options.kernels) | self.editor_sources
        return {node: source for node, source in sources.items() if source not in self._saved_sources.values()}

    @property
    def _latest_options(self) -> Options:
        """The options, including an accepted change that is still being compiled."""
        job, pending_job = self.inspection.job, self.inspection.requested_job
        return (pending_job if pending_job.source is job.source else job).options

    @property
    def savable_overrides(self) -> tuple[Override, ...]:
        """The latest overrides or, for a capture or a report, those with which it was made."""
        if not self.inspection.is_recording:
            return self._latest_options.overrides
        options = self.inspection.document["options"]
        return parse_override_entries(options.get("override_entries", []) if options else [], "this file")

    def save_overrides(self, path: str) -> bool:
        """Write the overrides, and return whether that succeeded."""
        overrides = self.savable_overrides
        if is_written := self._write_file(path, ".json", serialize_overrides(overrides)):
            self._saved_overrides[os.path.realpath(path)] = frozenset(overrides)
        return is_written

    def save_source(self, path: str, source: str) -> bool:
        """Write a kernel's source, and return whether that succeeded."""
        if is_written := self._write_file(path, ".cl", source):
            self._saved_sources[os.path.realpath(path)] = source
        return is_written

    def _write_file(self, path: str, suffix: str, content: str) -> bool:
        job = self.inspection.job
        # Overrides and kernels may be saved back to a file of their own kind that they were loaded from.
        sidecar_paths = (*job.sidecar_paths, *self.inspection.extra_inputs)
        protected_job = replace(
            job, sidecar_paths=tuple(sidecar for sidecar in sidecar_paths if not sidecar.lower().endswith(suffix))
        )
        try:
            check_output_path(Path(path), [suffix], protected_job.iterate_all_input_paths())
            write_bytes(Path(path), content.encode(errors="replace"))
        except InputError as error:
            self.inspection.report_error(str(error))
            return False
        self.inspection.extra_inputs.add(path)
        return True

    def _apply_edits(self, title: str, node: str | None, edits: PlanEdits) -> None:
        def update_history(previous_edits: PlanEdits) -> None:
            if previous_edits != edits:
                self.undo_stack.append(previous_edits)
            self.redo_stack.clear()

        self._try_edits(title, node, edits, update_history)

    def _try_edits(
        self, title: str, node: str | None, edits: PlanEdits, update_history: Callable[[PlanEdits], None]
    ) -> None:
        inspection, previous_edits = self.inspection, self.current_edits
        try:
            job = replace(inspection.job, options=replace(inspection.job.options, **edits._asdict()))
        except InputError as error:
            inspection.report_error(str(error))
            return
        node = node or (self.result.node if self.result else None)

        def finish_experiment(result: ExperimentResult) -> None:
            self.result = result
            if result.after:
                update_history(previous_edits)
                self._cached_baseline = (job.run_key, node), result.after
                inspection.set_options(job.options)
                inspection.record_verification(job, result.after["verification"])
            self.changed.emit()
            if result.error and not result.is_edit:
                self.rejected.emit()

        def measure_edits(before: RunMetrics | None) -> None:
            self._cached_baseline = (inspection.job.run_key, node), before
            inspection.run_task(
                MetricsRequest(job, node),
                "Testing the change",
                lambda after: finish_experiment(ExperimentResult(title, node, before, after)),
                lambda error: finish_experiment(ExperimentResult(title, node, error=str(error), error_line=error.line)),
            )

        if self._cached_baseline[0] == (inspection.job.run_key, node):
            measure_edits(self._cached_baseline[1])
            return
        # A baseline failure is not fatal: the current plan may be the faulty one that this change fixes.
        inspection.run_task(
            MetricsRequest(inspection.job, node), "Measuring the baseline", measure_edits, lambda _: measure_edits(None)
        )
