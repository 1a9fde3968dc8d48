"""Stridescope's window and command line."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stridescope.options import InputSpec, Options
    from stridescope_inspector.worker.job import JobSource

__all__ = ["show"]


def show(
    source: "JobSource | os.PathLike[str] | None" = None,
    options: "Options | None" = None,
    feed: "InputSpec | None" = None,
) -> None:
    """Open the window, and return when it is closed. Without a display, print the report instead.

    Args:
        source: A model, capture or report file, or a graph from `stridescope.Builder`. None opens the start page.
        options: The device, precision, policy and other compile options.
        feed: The inputs file, input shapes and dims. By default the inputs are random.

    Raises:
        StridescopeError: There is no display, and the report cannot be produced.
    """
    # Imported here because every worker process loads this package too.
    from stridescope.options import InputSpec, Options
    from stridescope_inspector.cli.launch import open_window
    from stridescope_inspector.worker.job import Job

    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    open_window(Job(source, options or Options(), feed or InputSpec()))
