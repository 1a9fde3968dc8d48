"""The QApplication and the event loop."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QBuffer, QEventLoop, QSettings, QTimer
from PySide6.QtWidgets import QApplication, QWidget

from stridescope.errors import StridescopeError
from stridescope.files import write_bytes
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.workspace import Workspace
from stridescope_inspector.worker.job import Job

if TYPE_CHECKING:
    from stridescope_inspector.models.comparison import ComparisonModel

_SCREENSHOT_SIZE = (1500, 940)


def get_application() -> QApplication:
    instance = QApplication.instance()
    if isinstance(instance, QApplication):
        return instance
    application = QApplication(["stridescope"])
    # Fusion is the only style that honors the palette on every platform.
    application.setStyle("Fusion")
    return application


def run_window(inspection: Inspection, screenshot_path: Path | None, other_paths: Sequence[str] = ()) -> str | None:
    """Show the main window until it is closed.

    Args:
        inspection: The model to display. It is closed with the window.
        screenshot_path: If set, save a PNG there once the workers are idle, and close the window.
        other_paths: The files to open in further tabs.

    Returns:
        An error message if the window's settings could not be saved, otherwise None.

    Raises:
        StridescopeError: The screenshot cannot be written, or it shows an error.
        KeyboardInterrupt: SIGINT closed the window.
    """
    get_application()
    preferences = _load_preferences(screenshot_path)

    def create_workspace() -> Workspace:
        workspace = Workspace(inspection, preferences)
        for path in other_paths:
            workspace.open_model(path)
        workspace.tab_bar.setCurrentIndex(0)
        return workspace

    _run_event_loop(create_workspace, inspection, screenshot_path)
    return preferences.save_settings()


def run_comparison(first_job: Job, second_job: Job, screenshot_path: Path | None) -> None:
    """Show the comparison window until it is closed.

    Args:
        first_job: Side A.
        second_job: Side B.
        screenshot_path: If set, save a PNG there once the workers are idle, and close the window.

    Raises:
        StridescopeError: The screenshot cannot be written, or it shows an error.
        KeyboardInterrupt: SIGINT closed the window.
    """
    # Imported lazily to keep the main window's start-up fast.
    from stridescope_inspector.models.comparison import ComparisonModel
    from stridescope_inspector.views.comparison_window import ComparisonWindow

    get_application()
    with closing(ComparisonModel(first_job, second_job)) as comparison:
        _run_event_loop(
            lambda: ComparisonWindow(comparison, _load_preferences(screenshot_path).get_text("theme")),
            comparison,
            screenshot_path,
        )


def _load_preferences(screenshot_path: Path | None) -> Preferences:
    # A screenshot must be reproducible, so it neither reads nor writes the user's settings.
    return Preferences(None if screenshot_path else QSettings("stridescope", "stridescope"))


def _run_event_loop(
    create_window: Callable[[], QWidget], model: "Inspection | ComparisonModel", screenshot_path: Path | None
) -> None:
    with _defer_interrupts() as interrupts, closing(create_window()) as window:
        if screenshot_path:
            window.resize(*_SCREENSHOT_SIZE)
        window.show()
        loop = QEventLoop()

        def quit_if_finished() -> None:
            # Ctrl+C prompts for unsaved changes, as closing does. A second Ctrl+C during the prompt quits.
            if interrupts and isinstance(window, Workspace) and window.can_prompt:
                interrupts.clear()
                window.close()
            if interrupts or not window.isVisible() or (screenshot_path and not model.is_waiting):
                loop.quit()

        # The timer also returns control to the interpreter, which then runs the SIGINT handler.
        timer = QTimer(interval=50)
        timer.timeout.connect(quit_if_finished)
        timer.start()
        loop.exec()
        timer.stop()
        if interrupts and isinstance(window, Workspace):
            window.close_without_prompt()
        if screenshot_path and not interrupts:
            save_screenshot(window, screenshot_path)
            if model.error:
                raise StridescopeError(model.error)


@contextmanager
def _defer_interrupts() -> Iterator[list[int]]:
    """Record SIGINT and raise KeyboardInterrupt on exit. Inside a slot, Qt would print and discard it."""
    interrupts: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupts:
        raise KeyboardInterrupt


def save_screenshot(window: QWidget, path: Path) -> None:
    QApplication.processEvents()
    png_buffer = QBuffer()
    window.grab().save(png_buffer, "PNG")
    write_bytes(path, bytes(png_buffer.data().data()))
