"""Run as a script, this exits with status 0 if Qt can start. Qt aborts otherwise, so it needs a process of its own."""

import os

from PySide6.QtCore import QtMsgType, qInstallMessageHandler
from PySide6.QtGui import QGuiApplication


def _exit_before_abort(message_type: QtMsgType, *_: object) -> None:
    if message_type == QtMsgType.QtFatalMsg:
        os._exit(1)


if __name__ == "__main__":
    qInstallMessageHandler(_exit_before_abort)
    QGuiApplication([])
    os._exit(0)
