"""Opens the window, or falls back to the terminal report if there is no display."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from stridescope.errors import StridescopeError
from stridescope.files import check_output_path
from stridescope.reports.recording import ReportFilter
from stridescope_inspector.cli import commands, display
from stridescope_inspector.cli.escaping import print_notice
from stridescope_inspector.models.workers import WindowWorkers
from stridescope_inspector.worker.job import Job
from stridescope_resources import EXAMPLES

if TYPE_CHECKING:
    from stridescope_inspector.models.inspection import Inspection


def open_window(job: Job, screenshot_path: Path | None = None, other_paths: Sequence[str] = ()) -> None:
    """Open `job`, and each of `other_paths` in a further tab, without the options that refer to one model."""
    if screenshot_path:
        check_output_path(screenshot_path, [".png"], chain(job.iterate_all_input_paths(), other_paths))
    with closing(WindowWorkers(job.kernel_timeout_seconds)) as workers:
        inspection, display_error = _start_inspection(job, workers, screenshot_path)
        with closing(inspection):
            if not display_error:
                from stridescope_inspector.views.application import run_window

                if settings_error := run_window(inspection, screenshot_path, other_paths):
                    print_notice(settings_error)
                return
    subject = "the report" if job.source is not None else "the report of a bundled example"
    print_notice(f"{display_error}; printing {subject} instead of opening the window")
    commands.print_report(job if job.source is not None else replace(job, source=str(EXAMPLES[0].path)), ReportFilter())
    for path in other_paths:
        commands.print_report(inspection.create_job(path), ReportFilter())


def open_comparison(job_a: Job, job_b: Job, screenshot_path: Path | None) -> None:
    if screenshot_path:
        input_paths = chain(job_a.iterate_all_input_paths(), job_b.iterate_all_input_paths())
        check_output_path(screenshot_path, [".png"], input_paths)
    if display_error := _prepare_display(screenshot_path):
        raise StridescopeError(f"{display_error}; omit --window to print the comparison")
    from stridescope_inspector.views.application import run_comparison

    run_comparison(job_a, job_b, screenshot_path)


def _start_inspection(
    job: Job, workers: WindowWorkers, screenshot_path: Path | None
) -> tuple["Inspection", str | None]:
    """Start loading `job`, and return its inspection and the display error, if any.

    The display probe only waits for a subprocess, so the slow imports overlap with it. Other commands never run them.
    """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:
        display_error = executor.submit(_prepare_display, screenshot_path)
        from stridescope_inspector.models.inspection import Inspection

        inspection = Inspection(job, workers)
        # Once it is loaded, PySide reads the source of each module that is imported, such as numpy's hundred.
        import_module("stridescope_inspector.models.appearance")
        # The probe names the library that Qt lacks.
        with suppress(ImportError):
            import_module("stridescope_inspector.views.application")
        return inspection, display_error.result()


def _prepare_display(screenshot_path: Path | None) -> str | None:
    """Return the reason that no window can open, if any. A screenshot falls back to Qt's offscreen platform."""
    display_error = display.find_display_error()
    if display_error and screenshot_path:
        # The offscreen platform logs a warning for each feature that it lacks.
        os.environ.update(QT_QPA_PLATFORM="offscreen", QT_LOGGING_RULES="default.warning=false")
        if display_error := display.find_display_error():
            raise StridescopeError(display_error)
    return display_error
