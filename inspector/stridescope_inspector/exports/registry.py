"""Export of a report in the format that the output path's suffix selects."""

from collections.abc import Iterable
from pathlib import Path

from stridescope.errors import InputError
from stridescope.files import check_output_path, write_bytes
from stridescope.reports.exporters import registry
from stridescope.reports.recording import CAPTURE_SUFFIX, CaptureOptions, Recording, ReportFilter

SUFFIXES = (".html", *registry.FORMATS, ".svg", ".png", CAPTURE_SUFFIX)


def validate_export(
    path: Path, inputs: Iterable[str | None], selection: ReportFilter, capture_options: CaptureOptions
) -> None:
    """Check an export's arguments before any work is done.

    Args:
        path: The output path. Its suffix selects the format.
        inputs: Paths of input files, which must not be overwritten.
        selection: The pass and the node filter, which apply to reports only.
        capture_options: The tensors and weights to include, which apply to captures only.

    Raises:
        InputError: `path` is unusable, or an option does not apply to its format.
    """
    check_output_path(path, SUFFIXES, inputs)
    if path.suffix.lower() == CAPTURE_SUFFIX:
        if any(selection):
            raise InputError(
                f"{path.name} is a capture of every pass and node, so it takes neither --pass nor --filter"
            )
    elif any(capture_options):
        raise InputError(f"tensors and weights require a capture, but {path.name} does not end in {CAPTURE_SUFFIX}")


def write_report(recording: Recording, path: Path, selection: ReportFilter) -> list[str]:
    """Write the report of `recording` in the format that the suffix of `path` selects.

    Args:
        recording: The document to report on.
        path: An output path that `validate_export` accepted, other than a capture.
        selection: The pass and the node filter.

    Returns:
        Notices for the user about the written file.

    Raises:
        InputError: `selection` is invalid, or `path` cannot be written.
    """
    report, suffix = recording.report(*selection), path.suffix.lower()
    if suffix in registry.FORMATS:
        registry.export_report(report, path)
        return []
    # Imported lazily: these load numpy and the layout engine, which `validate_export` does not need.
    from stridescope_inspector.exports.html import render_html_report
    from stridescope_inspector.exports.image import GraphImage

    document = recording.get_document_after(selection.after)
    image, notices = GraphImage(document, report), list[str]()
    if suffix == ".png":
        content, notices = image.render_png()
    else:
        content = (image.render_svg() if suffix == ".svg" else render_html_report(document, report, image)).encode()
    write_bytes(path, content)
    return notices
