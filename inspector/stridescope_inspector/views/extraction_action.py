"""The command that writes the selected nodes as a model of their own."""

from pathlib import Path

from stridescope.extraction.records import ExtractionResult, SubgraphSpec
from stridescope.reports import formatting
from stridescope_inspector.views.command import MenuCommand
from stridescope_inspector.views.window_context import WindowContext
from stridescope_inspector.worker.file_requests import ExtractSubgraphRequest

_MESSAGE_TIMEOUT_MS = 10_000


def create_extract_command(window: WindowContext) -> MenuCommand:
    inspection, selection, contents = window.inspection, window.selection, window.values.file_contents

    def is_enabled() -> bool:
        return bool(selection.selected_ids) and contents.is_readable and not inspection.requests.is_busy

    def choose_output_path() -> None:
        spec = SubgraphSpec(nodes=tuple(selection.selected_origin_ids))
        is_ir = contents.record is not None and "openvino" in contents.record["opsets"]
        window.dialogs.show_save_dialog(
            "Extract the selected nodes",
            "OpenVINO IR (*.xml)" if is_ir else "ONNX (*.onnx)",
            f"{Path(inspection.job.path or '').stem}-subgraph",
            lambda path: inspection.run_uninterruptible_task(
                ExtractSubgraphRequest(inspection.job, Path(path), spec), "Extracting", show_result
            ),
        )

    def show_result(result: ExtractionResult) -> None:
        names = " and ".join(Path(path).name for path in (result["model"], result["inputs_file"]) if path)
        counts = {"node": result["node_count"], "input": len(result["inputs"]), "output": len(result["outputs"])}
        message = f"Wrote {names}: {', '.join(formatting.format_count(count, noun) for noun, count in counts.items())}"
        message = "; ".join([message, *result["notices"]])
        window.statusBar().showMessage(formatting.escape_control_characters(message), _MESSAGE_TIMEOUT_MS)

    return MenuCommand("extract", "Extract selected nodes…", "Ctrl+Shift+X", choose_output_path, is_enabled)
