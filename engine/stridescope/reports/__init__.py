"""Reports, all generated from one `Document`. Importing this package loads neither numpy nor Qt."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from stridescope.reports.exporters.networkx import to_networkx
from stridescope.reports.layout import build_layout_report

if TYPE_CHECKING:
    from stridescope.reports.recording import Recording

__all__ = ["build_layout_report", "diff", "load", "to_networkx"]


def load(path: str | Path, profile: str | Path | None = None) -> "Recording":
    """Open a capture, a JSON report or another engine's saved graph. None needs the model or a device.

    Args:
        path: The file. Its suffix and header determine the format.
        profile: The times for TensorRT's layer information, or for a model that ONNX Runtime optimized.

    Returns:
        A recording with `report()`, and with `kernels` and `tensors` by node id if the file is a capture.

    Raises:
        InputError: A file is in none of these formats, is corrupt, or has a newer format version, or `profile` is of
            another graph.
    """
    from stridescope.reports.storage import loader  # Opening a model does not need the readers.

    return loader.load_recording(path, profile)


def diff(a: "Recording", b: "Recording") -> dict[str, Any]:
    """Compare two recordings.

    Args:
        a: The baseline, from `load` or `Model.record`.
        b: The recording that is compared with it.

    Returns:
        The object that `stridescope diff --json` prints, as described in docs/comparison.md.
    """
    from stridescope.reports.comparison.differences import DocumentComparison
    from stridescope.reports.recording import pause_gc

    with pause_gc():
        return DocumentComparison(a.document, b.document).build_diff()
