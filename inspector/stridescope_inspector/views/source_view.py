"""An OpenCL C editor with syntax highlighting."""

import re
from typing import override

from PySide6.QtGui import QSyntaxHighlighter, QTextCursor, QTextDocument, QTextFormat
from PySide6.QtWidgets import QPlainTextEdit, QTextEdit

from stridescope_inspector.views.theme import Theme, get_monospace_font

_TOKEN_PATTERN = re.compile(
    r"(?P<muted>//.*|/\*.*?(?:\*/|$))"
    r"|(?P<pink>^\s*#\s*\w+)"
    r"|\b(?P<indigo>(?:__)?(?:kernel|global|local|constant|private|attribute__)|const|restrict|inline|static|typedef"
    r"|struct|if|else|for|while|do|return|break|continue|switch|case|default)\b"
    r"|\b(?P<teal>void|bool|size_t|(?:u?(?:char|short|int|long)|half|float|double)(?:2|3|4|8|16)?)\b"
    r"|\b(?P<orange>\d[\w.]*)"
    r"|\b(?P<blue>\w+)(?=\()"
)
"""Each group is named after its theme color."""


class _Highlighter(QSyntaxHighlighter):
    def __init__(self, document: QTextDocument, theme: Theme) -> None:
        super().__init__(document)
        self._theme = theme

    @override
    def highlightBlock(self, text: str) -> None:
        # If the previous line ended inside a block comment, reopen the comment with a prefix.
        prefix = "/*" if self.previousBlockState() == 1 else ""
        is_in_comment = False
        for token in _TOKEN_PATTERN.finditer(prefix + text):
            start = max(token.start() - len(prefix), 0)
            self.setFormat(start, token.end() - len(prefix) - start, self._theme[str(token.lastgroup)])
            is_in_comment = token[0].startswith("/*") and not token[0][2:].endswith("*/")
        self.setCurrentBlockState(int(is_in_comment))


class SourceView(QPlainTextEdit):
    def __init__(self, theme: Theme) -> None:
        super().__init__(readOnly=True, lineWrapMode=QPlainTextEdit.LineWrapMode.NoWrap)
        self.document().setDefaultFont(get_monospace_font())
        self.setFont(get_monospace_font())
        self._theme = theme
        self._highlighter = _Highlighter(self.document(), theme)
        theme.changed.connect(self._highlighter.rehighlight, check_nargs=False)

    def highlight_line(self, line: int | None) -> None:
        """Highlight the 1-based `line` and scroll to it. None clears the highlight."""
        highlights = []
        if line is not None:
            cursor = QTextCursor(self.document().findBlockByNumber(min(max(line, 1), self.blockCount()) - 1))
            highlight = QTextEdit.ExtraSelection()
            highlight.cursor = cursor
            highlight.format.setBackground(self._theme.blend_color("red", 0.2))
            highlight.format.setProperty(QTextFormat.Property.FullWidthSelection, True)
            highlights.append(highlight)
            self.setTextCursor(cursor)
            self.centerCursor()
        self.setExtraSelections(highlights)

    def set_source(self, source: str) -> None:
        if source != self.toPlainText():
            self.blockSignals(True)
            self.setPlainText(source)
            self.blockSignals(False)
