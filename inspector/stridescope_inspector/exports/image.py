"""The graph as SVG and PNG, with the same layout and labels as the window."""

import json
import math
from collections.abc import Iterator
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

from stridescope.document import Document
from stridescope.reports import formatting
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.exporters.terminal import format_heading
from stridescope.reports.layout import replay_stages
from stridescope_inspector.exports.svg_text import FONT_FAMILIES, estimate_text_width, render_svg_text
from stridescope_inspector.graph_layout.records import CARD_SIZE, HEADER_HEIGHT, TERMINAL_SIZE
from stridescope_inspector.graph_layout.service import compute_layout
from stridescope_inspector.models.appearance import SceneAppearance
from stridescope_inspector.models.cards import Card
from stridescope_inspector.models.scene import Scene
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_resources import ROOT

_MARGIN, _LINE_HEIGHT, _GUTTER, _MIN_WIDTH = 20, 18, 40, 560
_MAX_SIDE_LENGTH, _MAX_PIXEL_COUNT = 32_000, 48e6
"""Many viewers reject larger images."""
_UPSCALE_PIXEL_COUNT = 6e6
_MIN_TEXT_SCALE = 0.45


class SvgElement(NamedTuple):
    top: int
    bottom: int
    markup: str


class _PageLayout(NamedTuple):
    width: int
    height: int
    graph_top: int
    column_height: int
    columns: list[tuple[int, int]]
    """For each column, its left edge on the page and the y coordinate in the graph at which it starts."""
    heading: list[str]

    @property
    def scale(self) -> float:
        """The PNG scale. Cost grows with the pixel count, so only a small graph is upscaled for high-DPI screens."""
        area = self.width * self.height
        preferred_scale = min(max(math.sqrt(_UPSCALE_PIXEL_COUNT / area), 1), 2)
        return min(preferred_scale, _MAX_SIDE_LENGTH / max(self.width, self.height), math.sqrt(_MAX_PIXEL_COUNT / area))


def load_theme_colors(theme: str) -> dict[str, str]:
    return json.loads((ROOT / "themes" / f"{theme}.json").read_text(encoding="utf-8"))


def build_graph_css(palette: dict[str, str]) -> str:
    """Return the graph's style sheet for `palette`, whose values are colors or CSS variables."""
    rules = (ROOT / "report" / "graph.css").read_text(encoding="utf-8").replace("FONTS", FONT_FAMILIES)
    for name, value in palette.items():
        rules = rules.replace(f"var(--{name})", value) + f".c-{name}{{color:{value}}}"
    return rules


class GraphImage:
    def __init__(self, document: Document, report: dict[str, Any]) -> None:
        stage, symbolic_nodes = document["stages"][-1], replay_stages(document["stages"])
        self.snapshot = Snapshot(stage, symbolic_nodes, document["outcome"])
        filtered_snapshot = Snapshot(stage, {node["id"]: symbolic_nodes[node["id"]] for node in report["nodes"]}, None)
        outline = filtered_snapshot.outline
        self.scene = Scene(compute_layout(outline), outline.groups)
        self.snapshot.accuracy = NodeErrorIndex(document["accuracy"]) if "accuracy" in document else None
        color_mode = "Local SQNR" if self.snapshot.accuracy else "Op category"
        self.appearance = SceneAppearance(self.scene, self.snapshot, color_mode, None)
        self._heading = format_heading(report)

    def iterate_elements(self, has_text: bool = True) -> Iterator[SvgElement]:
        """Yield the elements in painting order, back to front."""
        boxes = self.scene.boxes.tolist()
        for edge, (_, top, _, bottom) in enumerate(self.scene.edge_bounds.tolist()):
            yield SvgElement(int(top), int(bottom), self._render_edge(edge))
        for box, (left, top, right, bottom) in enumerate(boxes):
            card, kind, width = self.appearance.get_card(box), self.scene.kinds[box], right - left
            size = f'width="{width:.0f}" height="{bottom - top:.0f}"'
            if kind == "frame":
                header = " · ".join(filter(None, (card.title, card.difference, card.time, card.tag, card.subtitle)))
                body = f'<rect class="frame" {size}/>'
                text = render_svg_text(header, 8, HEADER_HEIGHT - 7, "body", width - 16)
            elif kind == "node":
                body = f'<rect class="{"view" if card.is_view else "card"} c-{card.color}" {size} rx="6"/>'
                text = _render_card_text(card, width, bottom - top) if has_text else ""
            else:
                body = f'<rect class="stub" {size} rx="9"/>'
                text = render_svg_text(card.title, width / 2, 12.5, "small", width - 14, "middle")
            attributes = f'transform="translate({left:.0f} {top:.0f})"'
            if kind != "frame":
                attributes += f' data-box="{box}"'
            yield SvgElement(int(top), int(bottom), f"<g {attributes}>{body}{text if has_text else ''}</g>")

    def _render_edge(self, edge: int) -> str:
        points = [(round(x), round(y)) for x, y in self.scene.get_edge_points(edge)]
        commands = [f"M{points[0][0]} {points[0][1]}"]
        for (x0, y0), (x1, y1) in pairwise(points):
            middle = (y0 + y1 - 5) // 2
            if x0 != x1:
                commands.append(f"C{x0} {middle} {x1} {middle} {x1} {max(y1 - 5, y0)}")
            commands.append(f"V{y1}")
        _, is_view = self.appearance.describe_edge(edge)
        css_class = "edge dashed" if is_view else "edge"
        x, y = points[-1]
        return f'<path class="{css_class}" d="{"".join(commands)}"/><path class="tip" d="M{x} {y}l-3.5-6h7z"/>'

    def _render_heading(self, width: int) -> tuple[int, list[str]]:
        """Return the height and the markup of the heading and the legend."""
        parts, y = [], _LINE_HEIGHT
        for index, line in enumerate(self._heading):
            style = "body" if index else "title"
            for wrapped_line in _wrap_text(formatting.escape_control_characters(line), style, width):
                parts.append(render_svg_text(wrapped_line, 0, y, style, width))
                y += _LINE_HEIGHT
        x = 0.0
        for color, label in [*self.appearance.color_scheme.legend, ("", "dashed: a view")]:
            if x + (entry_width := estimate_text_width(label, "small") + 28) > width:
                x, y = 0, y + _LINE_HEIGHT
            css_class = f"swatch c-{color}" if color else "view c-slate"
            parts.append(f'<rect class="{css_class}" x="{x:.0f}" y="{y - 9}" width="10" height="10"/>')
            parts.append(render_svg_text(label, x + 14, y, "small", entry_width))
            x += entry_width
        return y + _LINE_HEIGHT, parts

    def _compute_page_layout(self, column_count: int) -> _PageLayout:
        pitch, step = math.ceil(self.scene.width) + _GUTTER, math.ceil(self.scene.height / column_count)
        width = max(pitch * column_count - _GUTTER, _MIN_WIDTH)
        heading_height, parts = self._render_heading(width)
        # Columns overlap, so that each card is complete in at least one of them.
        column_height = step + math.ceil(CARD_SIZE[1]) if column_count > 1 else step
        start = _MARGIN + (width + _GUTTER - pitch * column_count) // 2
        column_origins = [(start + index * pitch, index * step) for index in range(column_count)]
        return _PageLayout(
            width + 2 * _MARGIN,
            heading_height + column_height + 2 * _MARGIN,
            _MARGIN + heading_height,
            column_height,
            column_origins,
            parts,
        )

    def render_svg(self, has_text: bool = True, column_count: int = 1) -> str:
        page = self._compute_page_layout(column_count)
        palette = load_theme_colors("light")
        elements = list(self.iterate_elements(has_text))
        title = escape(formatting.escape_control_characters(self._heading[0]))
        size = f'width="{page.width}" height="{page.height}"'
        background = f'width="{page.width}" fill="{palette["base"]}"'
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" class="graph" {size} viewBox="0 0 {page.width} {page.height}">',
            f"<title>{title}</title><style>{build_graph_css(palette)}</style>",
            f'<rect {background} height="{page.height}"/>',
        ]
        for left, top in page.columns:
            column_markup = [
                element.markup
                for element in elements
                if element.bottom >= top and element.top <= top + page.column_height
            ]
            parts += [
                f'<g class="column" transform="translate({left} {page.graph_top - top})">',
                *column_markup,
                "</g>",
            ]
        if column_count > 1:
            # Overflow is masked with rectangles, since clipping doubles the PNG rendering time.
            parts.append(f'<rect {background} height="{page.graph_top}"/>')
            parts.append(f'<rect {background} height="{_MARGIN}" y="{page.height - _MARGIN}"/>')
        parts.append(f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(page.heading)}</g>')
        return "\n".join([*parts, "</svg>\n"])

    def render_png(self) -> tuple[bytes, list[str]]:
        """Return the PNG of the complete graph, and any notices.

        To fit the size limits, the graph is split into columns, then scaled down, and finally drawn without text.
        """
        import resvg_py

        column_count = math.ceil(self.scene.height / (_MAX_SIDE_LENGTH / 2)) or 1
        if self._compute_page_layout(column_count).scale < _MIN_TEXT_SCALE:
            column_count = 1
        scale = self._compute_page_layout(column_count).scale
        has_text = scale >= _MIN_TEXT_SCALE
        notice = f"the graph fits a PNG only at {scale:.0%}, too small for text; use .svg, .html or a filter"
        content = resvg_py.svg_to_bytes(svg_string=self.render_svg(has_text, column_count), zoom=scale)
        return bytes(content), [] if has_text else [notice]


def _render_card_text(card: Card, width: float, height: float) -> str:
    available_width, right = width - 20, width - 10
    has_tag_space = (
        estimate_text_width(card.title, "title") + estimate_text_width(card.tag, "small") + 8 <= available_width
    )
    parts = [
        render_svg_text(card.title, 10, 18, "title", available_width),
        render_svg_text(card.tag if has_tag_space else "", right, 18, "small", available_width, "end"),
        render_svg_text(card.layout, 10, 35 if height <= TERMINAL_SIZE[1] else 51, "body", available_width),
    ]
    if height <= TERMINAL_SIZE[1]:
        return "".join(parts)
    badge_width = estimate_text_width(card.badge, "badge") + 10 if card.badge else 0
    badge_rect = (
        f'<rect class="swatch c-{card.badge_color}" x="{right + 3 - badge_width:.0f}" y="56" width="{badge_width:.0f}"'
    )
    return "".join([
        *parts,
        render_svg_text(card.subtitle, 10, 35, "body", available_width - estimate_text_width(card.time, "body") - 6),
        render_svg_text(card.time, right, 35, "body", available_width, "end"),
        render_svg_text(card.note, 10, 67, "small", available_width - badge_width),
        f'{badge_rect} height="15" rx="7"/>' if badge_width else "",
        render_svg_text(card.badge, right + 3 - badge_width / 2, 67, "badge", badge_width, "middle"),
    ])  # fmt: skip


def _wrap_text(line: str, style: str, available_width: float) -> list[str]:
    lines = [""]
    for word in line.split(" "):
        if lines[-1] and estimate_text_width(f"{lines[-1]} {word}", style) > available_width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines
