"""Painting of one box of the graph, in scene coordinates. Text keeps a legible size on screen as the zoom decreases."""

from functools import cache
from math import ceil

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetricsF, QPainter, QPen

from stridescope_inspector.graph_layout.records import HEADER_HEIGHT, TERMINAL_SIZE
from stridescope_inspector.models.cards import Card
from stridescope_inspector.models.group_cards import DIFFERENCE_COLOR
from stridescope_inspector.views.theme import Theme

MARK_COLORS = {"added": "green", "removed": "red", "changed": "orange"}
MARK_SYMBOLS = {"added": "+", "removed": "−", "changed": "Δ"}
MARK_LEGEND = [(color, f"{MARK_SYMBOLS[mark]} {mark}") for mark, color in MARK_COLORS.items()]
MIN_DETAIL_SCALE = 0.75
"""Below it, a card has fewer lines in a larger font."""

_MIN_SCREEN_FONT_SIZE = 10
_TEXT_INSET = 10
_CORNER_RADIUS = 6
_ALIGN_CENTER = Qt.AlignmentFlag.AlignCenter


class CachedFont:
    """A font with cached text metrics, since every frame draws the same strings."""

    def __init__(self, pixel_size: int, is_bold: bool = False) -> None:
        self.font = QFont()
        self.font.setPixelSize(pixel_size)
        self.font.setBold(is_bold)
        # The width of hinted text varies with the zoom level.
        self.font.setHintingPreference(QFont.HintingPreference.PreferNoHinting)
        metrics = QFontMetricsF(self.font)
        # Names, which are bold, differ at their ends.
        elide_mode = Qt.TextElideMode.ElideLeft if is_bold else Qt.TextElideMode.ElideRight
        self.measure_width = cache(metrics.horizontalAdvance)
        self.elide_text = cache(lambda text, available_width: metrics.elidedText(text, elide_mode, available_width))

    def draw_text(
        self, painter: QPainter, x: float, baseline: float, text: str, available_width: float, color: QColor
    ) -> None:
        if text and available_width > 0:
            painter.setFont(self.font)
            painter.setPen(color)
            painter.drawText(QPointF(x, baseline), self.elide_text(text, round(available_width) + 1))

    def draw_right_aligned(self, painter: QPainter, right: float, baseline: float, text: str, color: QColor) -> float:
        """Return the width that `text` takes, with the space before it."""
        width = self.measure_width(text)
        self.draw_text(painter, right - width, baseline, text, width, color)
        return width + 8 if text else 0


def compute_font_size(scale: float) -> int:
    """Return the font size, in scene units, that is legible at `scale`. It is even, which limits the font cache."""
    return 2 * ceil(_MIN_SCREEN_FONT_SIZE / scale / 2)


class CardPainter:
    def __init__(self, theme: Theme) -> None:
        self.get_color, self.blend_color = cache(theme.__getitem__), cache(theme.blend_color)
        self.get_font = cache(CachedFont)
        self.title_font, self.body_font, self.small_font = CachedFont(13, True), CachedFont(12), CachedFont(11)

    def draw_card(self, painter: QPainter, rect: QRectF, card: Card, is_group: bool, scale: float) -> None:
        color, is_detailed = self.get_color(card.color), scale >= MIN_DETAIL_SCALE
        painter.setPen(
            QPen(color, 1.4, Qt.PenStyle.DashLine) if card.is_view else QPen(self.blend_color(card.color, 0.7), 1)
        )
        painter.setBrush(
            self.get_color("base") if card.is_view else self.blend_color(card.color, 0.13 if is_detailed else 0.25)
        )
        for offset in (6, 3, 0) if len(card.cell_colors) > 1 else (3, 0) if is_group else (0,):
            painter.drawRoundedRect(rect.translated(offset, offset), _CORNER_RADIUS, _CORNER_RADIUS)
        if not card.is_view:
            painter.fillRect(
                QRectF(rect.left(), rect.top() + _CORNER_RADIUS, 3.5, rect.height() - 2 * _CORNER_RADIUS), color
            )
        text_rect = rect.adjusted(_TEXT_INSET, 0, -_TEXT_INSET, 0)
        if is_detailed:
            self._draw_details(painter, text_rect, card, is_group)
        else:
            self._draw_summary(painter, text_rect, card, is_group, compute_font_size(scale))

    def _draw_details(self, painter: QPainter, rect: QRectF, card: Card, is_group: bool) -> None:
        left, top, right, width = rect.left(), rect.top(), rect.right(), rect.width()
        text_color, muted_color = self.get_color("text"), self.get_color("muted")
        title = f"▸ {card.title}" if is_group else card.title
        self.title_font.draw_text(painter, left, top + 18, title, width, text_color)
        has_tag_space = self.title_font.measure_width(title) + self.small_font.measure_width(card.tag) + 8 <= width
        if has_tag_space:
            self.small_font.draw_right_aligned(painter, right, top + 18, card.tag, muted_color)
        if rect.height() <= TERMINAL_SIZE[1]:
            tag = "" if has_tag_space else card.tag
            width -= self.small_font.draw_right_aligned(painter, right, top + 35, tag, muted_color)
            self.small_font.draw_text(painter, left, top + 35, card.layout, width, text_color)
            return
        time_width = self.body_font.draw_right_aligned(painter, right, top + 35, card.time, text_color)
        self.body_font.draw_text(painter, left, top + 35, card.subtitle, width - time_width, text_color)
        self.small_font.draw_text(painter, left, top + 51, card.layout, width, text_color)
        for text, color in ((card.badge, card.badge_color), (card.difference, DIFFERENCE_COLOR)):
            right -= self._draw_badge(painter, right + 3, top + 56, text, color) if text else 0
        note = card.note if has_tag_space or card.note or card.cell_colors else card.tag
        self.small_font.draw_text(painter, left, top + 68, note, right - left, muted_color)

    def _draw_summary(self, painter: QPainter, rect: QRectF, card: Card, is_group: bool, font_size: int) -> None:
        line_height = 1.15 * font_size
        line_count = max(int(rect.height() / line_height), 1)
        lines = list(filter(None, (card.title, card.subtitle, card.badge or card.time or card.layout.split(" · ")[0])))[
            :line_count
        ]
        if line_count == 1 and not is_group:
            # A few letters tell more of an op than of a name.
            lines = [card.subtitle.partition(" ")[0] or card.title]
        baseline = rect.center().y() - line_height * len(lines) / 2 + 0.92 * font_size
        for index, line in enumerate(lines):
            font = self.get_font(font_size, line is card.title)
            color = self.get_color(card.badge_color if line is card.badge else "text")
            font.draw_text(painter, rect.left(), baseline + index * line_height, line, rect.width() + 6, color)

    def _draw_badge(self, painter: QPainter, right: float, top: float, text: str, color: str) -> float:
        width = self.small_font.measure_width(text) + 12
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(self.get_color(color))
        painter.drawRoundedRect(QRectF(right - width, top, width, 16), 8, 8)
        self.small_font.draw_text(painter, right - width + 6, top + 12, text, width, self.get_color("base"))
        return width + 3

    def draw_strip(self, painter: QPainter, rect: QRectF, card: Card) -> None:
        """Draw a cell for each instance of a block. A marked cell is taller, and at least two units wide."""
        pitch = rect.width() / len(card.cell_colors)
        gap, plain_color = min(pitch / 3, 2) if pitch >= 3 else 0, self.blend_color(card.color, 0.55)
        if not gap:
            painter.fillRect(rect.adjusted(0, 4, 0, 0), plain_color)
        for index, color in enumerate(card.cell_colors):
            cell = QRectF(rect.left() + index * pitch, rect.top(), max(pitch - gap, 2), rect.height())
            if color:
                painter.fillRect(cell, self.get_color(color))
            elif gap:
                painter.fillRect(cell.adjusted(0, 4, 0, 0), plain_color)

    def draw_stub(self, painter: QPainter, rect: QRectF, card: Card, scale: float) -> None:
        painter.setPen(QPen(self.get_color("edge"), 1))
        painter.setBrush(self.get_color("base"))
        painter.drawRoundedRect(rect, rect.height() / 2, rect.height() / 2)
        if scale >= MIN_DETAIL_SCALE:
            width = min(self.small_font.measure_width(card.title), rect.width() - 14)
            left = rect.center().x() - width / 2
            self.small_font.draw_text(painter, left, rect.top() + 13, card.title, width, self.get_color("muted"))

    def get_frame_color(self, depth: int) -> QColor:
        """Frames are filled and have no outline, so that every line in the graph is an edge."""
        return self.blend_color("slate", (0.06, 0.115, 0.17, 0.11)[min(depth, 2 + depth % 2)], "canvas")

    def draw_header(self, painter: QPainter, rect: QRectF, card: Card, depth: int, scale: float) -> None:
        """Draw as many of the header's parts as fit, over the edges that enter the frame."""
        title_font, font = self.title_font, self.small_font
        parts = [
            (card.difference, DIFFERENCE_COLOR),
            (card.time, "text"),
            (card.tag, "muted"),
            (card.subtitle, "muted"),
        ]
        if scale < MIN_DETAIL_SCALE:
            title_font = font = self.get_font(compute_font_size(scale), True)
            parts = [(card.difference[:1], DIFFERENCE_COLOR)]
        height = max(HEADER_HEIGHT - 6, font.font.pixelSize() + 2)
        left, right = rect.left() + 8, rect.right() - 8
        for index, (text, color) in enumerate([(f"▾ {card.title}", "text"), *parts]):
            part_font = font if index else title_font
            width = part_font.measure_width(text)
            if text and (left + width <= right or index <= 1):
                width = min(width, right - left)
                painter.fillRect(QRectF(left - 2, rect.top() + 3, width + 4, height), self.get_frame_color(depth))
                part_font.draw_text(painter, left, rect.top() + 3 + 0.78 * height, text, width, self.get_color(color))
                left += width + 10

    def draw_ring(self, painter: QPainter, rect: QRectF, color: str, width: float, gap: float) -> None:
        painter.setPen(QPen(self.get_color(color), width))
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.drawRoundedRect(rect.adjusted(-gap, -gap, gap, gap), _CORNER_RADIUS + gap, _CORNER_RADIUS + gap)

    def draw_breakpoint(self, painter: QPainter, rect: QRectF) -> None:
        painter.setPen(QPen(self.get_color("base"), 1.5))
        painter.setBrush(self.get_color("red"))
        painter.drawEllipse(QPointF(rect.left(), rect.center().y()), 7, 7)

    def draw_mark(self, painter: QPainter, rect: QRectF, mark: str) -> None:
        disc = QRectF(rect.left() - 9, rect.top() - 8, 16, 16)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(self.get_color(MARK_COLORS[mark]))
        painter.drawEllipse(disc)
        painter.setFont(self.title_font.font)
        painter.setPen(self.get_color("base"))
        painter.drawText(disc, _ALIGN_CENTER, MARK_SYMBOLS[mark])
