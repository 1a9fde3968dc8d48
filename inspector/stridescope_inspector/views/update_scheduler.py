"""Spreads the work that follows a worker's message over several turns of the event loop."""

import time

from stridescope_inspector.views.widgets import RefreshQueue
from stridescope_inspector.views.window_context import WindowContext


class UpdateScheduler:
    """Polls a window's workers, and spends the rest of each turn on preparation, stale panels and missing tabs."""

    def __init__(self, window: WindowContext) -> None:
        self._inspection, self._selection, self._tabs = window.inspection, window.selection, window.tabs
        self._selection.defers_large_updates = True
        self._graph = window.explorer.primary
        self._refresh_queue = RefreshQueue(self._should_defer_refresh)

    @property
    def is_waiting(self) -> bool:
        return self._inspection.is_waiting

    def poll_messages(self, timeout_seconds: float) -> None:
        deadline, had_scene = time.perf_counter() + timeout_seconds, self._graph.scene is not None
        self._inspection.has_pending_updates = True
        with self._refresh_queue.activate():
            self._inspection.poll_messages(timeout_seconds)
        # From its layout request until it is painted, the first graph takes precedence.
        if not had_scene and (self._graph.scene or not self._graph.is_idle):
            return
        while time.perf_counter() < deadline and self._inspection.has_pending_updates:
            self._inspection.has_pending_updates = self._run_step()

    def _should_defer_refresh(self) -> bool:
        return self._selection.is_incremental or self._graph.scene is None

    def _run_step(self) -> bool:
        """Do one short piece of work. Return False if none is left."""
        with self._refresh_queue.activate():
            if self._selection.run_preparation_step():
                return True
        is_loaded = bool(self._selection.stages) and not self._inspection.requests.is_busy
        return self._refresh_queue.refresh_next_panel() or (is_loaded and self._tabs.create_next_tab())
