"""Drives the main window with synthetic mouse and keyboard events."""

import time

from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QKeySequence, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from stridescope.options import Options
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.window import MainWindow
from stridescope_inspector.worker.job import Job
from stridescope_resources import EXAMPLES

DETECTOR, ATTENTION, CNN = (str(example.path) for example in EXAMPLES)
LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier


def wait_until(condition):
    deadline = time.monotonic() + 60
    while True:
        QApplication.processEvents()
        if condition():
            return
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.002)


class WindowDriver:
    def __init__(self, source=None, settings=None, run=True, **options):
        self.inspection = Inspection(Job(source, Options(**options), run=run))
        self.window = MainWindow(self.inspection, Preferences(settings))
        self.selection, self.explorer = self.window.selection, self.window.explorer
        self.graph = self.explorer.primary
        self.canvas = self.window.graph_panel.canvas
        self.window.resize(1366, 768)
        self.window.show()

    def wait_until_idle(self):
        wait_until(lambda: not self.inspection.is_waiting)
        QApplication.processEvents()
        return self

    def close(self):
        self.window.close_without_prompt()
        self.window.deleteLater()

    def press_keys(self, keys, widget=None):
        self.window.activateWindow()
        wait_until(self.window.isActiveWindow)
        (widget or self.canvas).setFocus()
        QTest.keySequence(widget or self.canvas, QKeySequence(keys))
        self.wait_until_idle()

    def click_widget(self, widget, position=None, modifier=NO_MODIFIER):
        QTest.mouseClick(widget, LEFT_BUTTON, modifier, position or widget.rect().center())
        self.wait_until_idle()

    def double_click(self, position):
        QTest.mouseDClick(self.canvas, LEFT_BUTTON, NO_MODIFIER, position)
        self.wait_until_idle()

    def scroll_wheel(self, widget, notches, modifier=NO_MODIFIER, position=None):
        position = QPointF(position or widget.rect().center())
        wheel_arguments = (
            QPoint(),
            QPoint(0, 120 * notches),
            Qt.MouseButton.NoButton,
            modifier,
            Qt.ScrollPhase.NoScrollPhase,
            False,
        )
        QApplication.sendEvent(widget, QWheelEvent(position, widget.mapToGlobal(position), *wheel_arguments))

    def select_item(self, box, text):
        box.showPopup()
        view = box.view()
        view.setCurrentIndex(box.model().index(box.findText(text, Qt.MatchFlag.MatchContains), 0))
        QTest.keyClick(view, Qt.Key.Key_Return)
        self.wait_until_idle()

    def click_tab(self, title):
        for tabs in self.window.tab_widgets.values():
            for index in range(tabs.count()):
                if tabs.tabText(index) == title:
                    self.click_widget(tabs.tabBar(), tabs.tabBar().tabRect(index).center())

    def click_cell(self, panel, row, modifier=NO_MODIFIER):
        index = panel.model.index(row, 0)
        panel.view.scrollTo(index)
        self.click_widget(panel.view.viewport(), panel.view.visualRect(index).center(), modifier)

    def click_link(self, page, text):
        """Click the first link that contains `text`."""
        cursor = page.document().find(text)
        while not cursor.charFormat().isAnchor():
            assert not cursor.isNull(), f"no link contains {text!r}"
            cursor = page.document().find(text, cursor)
        cursor.setPosition(cursor.selectionStart() + 1)
        page.setTextCursor(cursor)
        page.ensureCursorVisible()
        self.click_widget(page.viewport(), page.cursorRect().center())

    def find_node(self, op, **fields):
        nodes = self.selection.snapshot.nodes.values()
        return next(node for node in nodes if node["op"] == op and fields.items() <= node.items())

    def locate_node(self, node_id, graph=None):
        graph = graph or self.graph
        return QPointF(*graph.camera.to_screen(*graph.scene.get_center(graph.find_box(node_id)))).toPoint()

    def click_node(self, node_id):
        if self.graph.find_box(node_id) in self.graph.scene.groups:
            self.press_keys("Ctrl+Shift+E")
        self.graph.center_on(*self.graph.scene.get_center(self.graph.find_box(node_id)))
        self.click_widget(self.canvas, self.locate_node(node_id))

    @property
    def details_text(self):
        return self.window.tabs["Details"].page.toPlainText()
