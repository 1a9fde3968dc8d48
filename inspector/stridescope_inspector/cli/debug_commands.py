"""The debugger's commands. Those that check the model return whether it passed."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from stridescope.debug import formatting as debug_formatting
from stridescope.debug.records import ReductionResult, SliceSpec, TensorSlice, ValueView
from stridescope.document import create_document
from stridescope.errors import InputError
from stridescope.files import check_output_path, read_text, write_bytes
from stridescope.options import OWN_ENGINE, InputSpec, Options
from stridescope.overrides import ALL_NODES, Override, merge_overrides, read_overrides, write_overrides
from stridescope.reports import formatting
from stridescope.reports.exporters.terminal import format_table
from stridescope.reports.layer_names import LayerNames
from stridescope_inspector.cli import terminal
from stridescope_inspector.worker import file_requests, requests
from stridescope_inspector.worker.client import Worker, WorkerError
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.spawn import ENGINE_SERVICE

_MAX_ROW_COUNT = 10


class DebugCommands:
    """Runs a command's requests in one worker, so that the model is compiled once."""

    def __init__(self, job: Job, as_json: bool) -> None:
        self.job, self.as_json = job, as_json
        self._worker = Worker(ENGINE_SERVICE, job.kernel_timeout_seconds)
        self._document = create_document()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def verify_model(self, expected_path: str | None, use_oracle: bool) -> bool:
        try:
            verification = self._execute_request(requests.VerifyRequest(self.job, expected_path, use_oracle))
        except WorkerError as error:
            return self._report_kernel_failure(error)
        lines = [
            self._expand_ids(debug_formatting.format_verification_status(verification)),
            self._expand_ids(verification["reason"]),
            verification["oracle_note"] or "",
        ]
        format_error = debug_formatting.format_error
        rows = [
            (
                self._layer_names.format_label(node_id),
                format_error(metrics["own"]),
                format_error(metrics["accumulated"]),
            )
            for node_id, metrics in verification["nodes"].items()
            if not metrics["ok"]
        ]
        lines += _format_rows(("node", "own error", "accumulated"), rows[:_MAX_ROW_COUNT])
        if len(rows) > _MAX_ROW_COUNT:
            lines.append(f"and {len(rows) - _MAX_ROW_COUNT} more")
        lines += debug_formatting.format_output_errors(verification)
        self._print_result(verification, *lines, self._format_conditions().strip())
        return verification["ok"]

    def check_memory(self) -> bool:
        try:
            faults = self._execute_request(requests.CheckMemoryRequest(self.job))
        except WorkerError as error:
            return self._report_kernel_failure(error)
        result = {"ok": not faults, "first_bad_node": faults[0]["node"] if faults else None, "memory": faults}
        heading = formatting.format_count(len(faults), "memory fault") + self._format_conditions()
        self._print_result(result, heading, *(self._expand_ids(fault["reason"]) for fault in faults))
        return not faults

    def blame_fault(self) -> bool:
        try:
            blame = self._execute_request(requests.BlameRequest(self.job))
        except WorkerError as error:
            return self._report_kernel_failure(error)
        fixes = [f"to fix it: {Override(**fields)}" for fields in blame["mend"]]
        if code := blame.get("code"):
            fixes.append(f"to fix it: {code}")
        self._print_result(
            blame, self._expand_ids(blame["reason"]), *fixes, formatting.format_count(blame["trials"], "trial")
        )
        return blame["kind"] == "nothing"

    def reduce_model(self, output_path: Path) -> bool:
        check_output_path(output_path, [".onnx", ".xml"], self.job.input_paths)
        try:
            reduction = self._execute_request(requests.ReduceRequest(self.job, output_path))
        except WorkerError as error:
            if error.kernel_failure is None:
                raise
            node_id, cause = error.kernel_failure
            extracted = self._execute_request(requests.ExtractNodeRequest(self.job, output_path, node_id, cause))
            self._confirm_reproduction(extracted, error)
            reduction = extracted
        if reduction is None:
            self._print_result(None, "every node agrees with numpy, so there is nothing to reduce")
            return False
        command = debug_formatting.format_reproducer_command(reduction, self.job.options)
        self._print_result(reduction, debug_formatting.format_reduction(reduction), command)
        return True

    def print_value(self, node_name: str, view: ValueView, output_path: Path | None) -> None:
        if output_path:
            check_output_path(output_path, [".npy"], self.job.input_paths)
        create_save_request: Callable[[Path], requests.WriteRequest[None]]
        try:
            tensor_slice = self._execute_request(requests.ReadSliceRequest(self.job, node_name, SliceSpec(view)))
            label, conditions = self._layer_names.format_label(tensor_slice["node"]), self._format_conditions()
            create_save_request = partial(requests.SaveTensorRequest, self.job, node_name=node_name, view=view)
        except WorkerError as error:
            tensor_slice, label, conditions = self._read_initializer(node_name, view, error), node_name, ""
            create_save_request = partial(file_requests.SaveInitializerRequest, self.job, name=node_name)
        result: dict[str, Any] = {
            key: value for key, value in tensor_slice.items() if key in ("node", "dtype", "note", "statistics")
        }
        axes = zip(tensor_slice["shape"], tensor_slice["labels"], strict=True)
        result["shape"] = [size for size, label in axes if label]
        heading = f"{label}: {tensor_slice['dtype']} {formatting.format_shape(result['shape'])}"
        summary = ", ".join(map(" ".join, debug_formatting.format_statistics(tensor_slice["statistics"])))
        lines = [heading + conditions, tensor_slice["note"], summary]
        if output_path:
            terminal.execute_request(self._worker, create_save_request(output_path))
            lines.append(f"wrote {output_path}")
        self._print_result(result, *lines)

    def print_kernel(self, node_name: str, output_path: Path | None) -> None:
        if output_path:
            check_output_path(output_path, [".cl"], self.job.input_paths)
        source = self._execute_request(requests.EditableSourceRequest(self.job, node_name))
        if output_path:
            write_bytes(output_path, source.encode())
            terminal.print_line(f"wrote {output_path}")
        else:
            print(source, end="")

    def run_what_if(
        self,
        node_name: str | None,
        values_by_kind: Mapping[str, str],
        source_path: str | None,
        output_path: Path | None,
        options: Options,
    ) -> bool:
        """Compare the job with `options`, plus an override for each of `values_by_kind` and an edited kernel."""
        if not values_by_kind and source_path is None and options == self.job.options:
            raise InputError("give at least one change to try (see stridescope what-if --help)")
        if output_path:
            check_output_path(output_path, [".json"], self.job.input_paths)
        source = None if source_path is None else read_text(source_path)
        node_id = None
        if node_name is None or node_name == ALL_NODES:
            if source is not None or not values_by_kind.keys() <= {"waive"}:
                raise InputError("give the NODE to change; only --waive and --skip can apply to the whole model")
        # Only these two kinds can apply to a node that the final plan no longer has.
        elif source is None and values_by_kind.keys() <= {"skip", "no-fusion"}:
            node_id = self._execute_request(requests.ResolveNodeRequest(self.job, node_name))
        else:
            node_id = self._find_plan_node_id(node_name)
        added_overrides = (Override(node_id or ALL_NODES, kind, value) for kind, value in values_by_kind.items())
        overrides = merge_overrides(options.overrides, *added_overrides)
        kernels = dict(self._resolve_edited_kernels())
        if source is not None and node_id:
            kernels[node_id] = source
        before = self._execute_request(requests.MetricsRequest(self.job, node_id))
        self.job = replace(self.job, options=replace(options, overrides=overrides, kernels=tuple(kernels.items())))
        try:
            after = self._execute_request(requests.MetricsRequest(self.job, node_id))
        except WorkerError as error:
            return self._report_kernel_failure(error)
        verification = after["verification"]
        lines = _format_rows(("", "before", "after"), debug_formatting.format_metric_rows(before, after))
        lines.append(
            debug_formatting.format_savings(before, after)
            if verification["ok"]
            else self._expand_ids(verification["reason"])
        )
        if output_path:
            write_overrides(output_path, overrides)
            lines.append(f"wrote {output_path}")
        self._print_result({"before": before, "after": after}, *lines)
        return verification["ok"]

    def run_shapes(self, input_specs: list[InputSpec]) -> bool:
        self.job = replace(self.job, input_spec=input_specs[0])
        runs = self._execute_request(requests.ShapeSequenceRequest(self.job, input_specs))
        lines = []
        for index, run in enumerate(runs):
            lines.append(debug_formatting.format_shape_run(run))
            rows = [
                (self._layer_names.format_label(change["node"]), change["what"], change["before"], change["after"])
                for change in run["changes"]
            ]
            lines += [f"  {line}" for line in _format_rows(("node", "what", "before", "after"), rows)]
            if index > 0 and not rows:
                lines.append("  nothing changed")
        self._print_result(runs, *lines)
        return all(run["ok"] for run in runs)

    def _execute_request[Result](self, request: requests.JobRequest[Result]) -> Result:
        # These two also handle a model that another engine fails to load.
        is_fault_search = isinstance(request, requests.BlameRequest | requests.ReduceRequest)
        if not (self._document["outcome"] or (is_fault_search and self.job.options.engine != OWN_ENGINE)):
            terminal.execute_request(self._worker, requests.MetadataRequest(self.job), self._document)
        return terminal.execute_request(self._worker, request, self._document)

    @cached_property
    def _layer_names(self) -> LayerNames:
        """Empty with `--json`, whose output has only ids."""
        return LayerNames({} if self.as_json else self._worker.execute_request(requests.LayerNamesRequest(self.job)))

    def _expand_ids(self, text: str) -> str:
        return self._layer_names.expand_ids(text)

    def _read_initializer(self, name: str, view: ValueView, plan_error: WorkerError) -> TensorSlice:
        """Read a weight that the plan lacks, or that of a model that does not compile. Otherwise raise `plan_error`."""
        if view == "logical" and not plan_error.kernel_failure:
            try:
                return self._worker.execute_request(file_requests.ReadInitializerRequest(self.job, name, SliceSpec()))
            except WorkerError as error:
                if error.kind == "model":
                    raise
        raise plan_error

    def _find_plan_node_id(self, node_name: str) -> str:
        return self._execute_request(requests.OverrideOptionsRequest(self.job, node_name))["node"]

    def _resolve_edited_kernels(self) -> list[tuple[str, str]]:
        """Return the node id and the source of each `--kernel` option."""
        return [(self._find_plan_node_id(node_name), source) for node_name, source in self.job.options.kernels]

    def _confirm_reproduction(self, reduction: ReductionResult, original_error: WorkerError) -> None:
        """Raise InputError unless the reduced model crashes or hangs a worker as the original did."""
        edited_kernels = self._resolve_edited_kernels()
        kernels = tuple((node_id, source) for node_id, source in edited_kernels if node_id in reduction["edited"])
        overrides = read_overrides(reduction["overrides"]) if reduction["overrides"] else ()
        reduced_job = replace(
            self.job,
            source=reduction["model"],
            options=replace(self.job.options, overrides=overrides, kernels=kernels),
            input_spec=InputSpec(reduction["inputs"]),
            revision=1,
        )
        try:
            terminal.execute_request(self._worker, requests.VerifyRequest(reduced_job, use_oracle=False))
        except WorkerError as error:
            if error.kernel_failure == original_error.kernel_failure:
                return
        raise InputError(f"{original_error}, but not in the extracted subgraph, which is in {reduction['model']}")

    def _report_kernel_failure(self, error: WorkerError) -> bool:
        """Report a kernel's crash or timeout as a failed check. Any other error is raised again."""
        if error.kernel_failure is None:
            raise error
        node_id, cause = error.kernel_failure
        result = {"ok": False, "first_bad_node": node_id, "cause": cause, "reason": str(error)}
        self._print_result(result, self._expand_ids(f"first bad node: {node_id} ({cause})"), str(error))
        return False

    def _format_conditions(self) -> str:
        return formatting.format_run_conditions(self._document)

    def _print_result(self, result: object, *lines: str) -> None:
        """Print `result` with `--json`, and otherwise the nonempty `lines`."""
        if self.as_json:
            print(json.dumps(result))
            return
        for line in filter(None, lines):
            terminal.print_line(line)


def _format_rows(titles: Iterable[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    columns = {
        title: [formatting.escape_control_characters(row[index]) for row in rows] for index, title in enumerate(titles)
    }
    return format_table(columns, terminal.get_terminal_width())
