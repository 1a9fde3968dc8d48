"""Export of the open document from the window."""

from collections.abc import Callable
from pathlib import Path

from stridescope.check_records import CheckResults
from stridescope.reports.recording import CaptureOptions, ReportFilter
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.worker.requests import ExportRequest


def export_document(
    inspection: Inspection,
    path: Path,
    on_success: Callable[[], None],
    report_filter: ReportFilter | None = None,
    capture_options: CaptureOptions | None = None,
    checks: CheckResults | None = None,
) -> None:
    """Start writing a report or a capture. The engine worker writes it from its own copy of the document.

    Args:
        inspection: The open document. A failure is reported as its `error`.
        path: The output path. Its suffix selects the format.
        on_success: Called when the file is complete.
        report_filter: The pass and the nodes of a report. The default is the complete final plan.
        capture_options: The tensors and weights of a capture. The default is none.
        checks: The debugger's results, for a capture.
    """
    # The file's recipient must know if its measurements are from a plan that computes incorrect results.
    verification = inspection.verification
    notices = (f"verification failed: {verification['reason']}",) if verification and not verification["ok"] else ()
    options = report_filter or ReportFilter(), capture_options or CaptureOptions()
    accuracy = inspection.accuracy.report if inspection.accuracy else None
    request = ExportRequest(inspection.job, path, *options, notices, checks, accuracy)
    # A load would kill the worker, and the file would be lost.
    inspection.run_uninterruptible_task(request, "Exporting", lambda _: on_success())
