"""The charts of an accuracy analysis. The window and the HTML report show the same SVG and the same marks."""

import math
from collections.abc import Callable, Sequence

from stridescope.accuracy_records import MAX_SQNR_DB, ChannelRanges, TensorError
from stridescope.reports.accuracy.node_errors import NodeErrorIndex
from stridescope.reports.accuracy.tables import describe_tensor, format_db
from stridescope_inspector.models import markup
from stridescope_inspector.models.accuracy import find_node_id
from stridescope_inspector.models.plots import PlotMark
from stridescope_inspector.models.snapshot import Snapshot

ACCUMULATED_COLOR, LOCAL_COLOR = "blue", "orange"
SQNR_LEGEND = [(ACCUMULATED_COLOR, "● accumulated"), (LOCAL_COLOR, "▼ layer alone")]
CHART_HEIGHT = 132
_FONT_SIZE = 11
_TEXT_HEIGHT = 18
_MIN_PLOTTED_DB = -20
_MAX_RANGE_FACTOR = 4
"""A quantizer's limit is drawn only within this many times the values' span, which it would otherwise squeeze."""


def build_sqnr_marks(index: NodeErrorIndex, snapshot: Snapshot) -> tuple[list[PlotMark], list[PlotMark]]:
    """Return the points of the accumulated and of the local SQNR, over the tensors' execution order.

    A tensor that is exact, such as a mask, would flatten all others, so it is drawn at the top of their range.
    """
    tensors = index.report["tensors"]
    inexact = sorted(db for tensor in tensors if (db := (tensor["local"] or tensor)["sqnr_db"]) < MAX_SQNR_DB)
    limit = inexact[len(inexact) * 9 // 10] + 15 if inexact else MAX_SQNR_DB
    accumulated, local = list[PlotMark](), list[PlotMark]()
    for position, tensor in enumerate(tensors):
        if (node_id := find_node_id(index, tensor, snapshot)) is None:
            continue
        alone = f", {format_db(tensor['local']['sqnr_db'])} alone" if tensor["local"] else ""
        description = f"{format_db(tensor['sqnr_db'])}{alone}: {tensor['name']}"
        for marks, metrics, color in ((accumulated, tensor, ACCUMULATED_COLOR), (local, tensor["local"], LOCAL_COLOR)):
            if metrics:
                height = max(min(metrics["sqnr_db"], limit), _MIN_PLOTTED_DB)
                marks.append(PlotMark(node_id, position, height, position, height, color, description))
    return accumulated, local


def render_tensor_details(index: NodeErrorIndex, tensor: TensorError) -> str:
    """Return the causes and the properties of a tensor, as rich text."""
    findings = (finding for finding in index.report["findings"] if finding["tensor"] == tensor["name"])
    causes = "".join(markup.render_paragraph(markup.render_text(finding["cause"], "red")) for finding in findings)
    rows = describe_tensor(tensor, index.gains_by_name.get(tensor["name"]))
    return causes + markup.render_properties((label, markup.render_text(value)) for label, value in rows)


class SvgChart:
    """Maps data coordinates to a plot area, which has a line of text above and below it."""

    def __init__(
        self,
        size: tuple[int, int],
        x_range: tuple[float, float],
        y_range: tuple[float, float],
        get_color: Callable[[str], str],
        left_margin: int = 8,
    ) -> None:
        self.width, self.height = size
        self._x_range, self._y_range, self.get_color = x_range, y_range, get_color
        self.left, self.right, self.top, self.bottom = (
            left_margin,
            self.width - 8,
            _TEXT_HEIGHT + 2,
            self.height - _TEXT_HEIGHT,
        )
        self.elements: list[str] = []

    def map_point(self, x: float, y: float) -> tuple[float, float]:
        (x_low, x_high), (y_low, y_high) = self._x_range, self._y_range
        return (
            round(self.left + (x - x_low) / (x_high - x_low or 1) * (self.right - self.left), 1),
            round(self.bottom - (y - y_low) / (y_high - y_low or 1) * (self.bottom - self.top), 1),
        )

    def add_path(self, points: Sequence[tuple[float, float]], color: str, style: str = 'fill="none"') -> None:
        coordinates = " ".join("{:g},{:g}".format(*self.map_point(*point)) for point in points)
        self.elements.append(f'<polyline points="{coordinates}" stroke="{self.get_color(color)}" {style}/>')

    def add_area(self, points: Sequence[tuple[float, float]], color: str) -> None:
        self.add_path(points, color, f'fill="{self.get_color(color)}" fill-opacity="0.4" stroke-width="0.5"')

    def add_dashed_line(self, start: tuple[float, float], end: tuple[float, float]) -> None:
        self.add_path([start, end], "red", 'stroke-width="1.5" stroke-dasharray="4 3"')

    def add_text(self, x: float, y: float, text: str, anchor: str = "start", color: str = "muted") -> None:
        attributes = (
            f'x="{x:g}" y="{y:g}" font-size="{_FONT_SIZE}" text-anchor="{anchor}" fill="{self.get_color(color)}"'
        )
        self.elements.append(f"<text {attributes}>{markup.render_text(text)}</text>")

    def add_axis(self, left_label: str, title: str, right_label: str) -> None:
        self.add_path([(x, self._y_range[0]) for x in self._x_range], "faint")
        for x, text, anchor in (
            (self.left, left_label, "start"),
            ((self.left + self.right) / 2, title, "middle"),
            (self.right, right_label, "end"),
        ):
            self.add_text(x, self.height - 4, text, anchor)

    def add_legend(self, *entries: tuple[str, str]) -> None:
        """There are up to three pairs of a color and a label, at the left, the center and the right."""
        positions = (self.left, "start"), ((self.left + self.right) / 2, "middle"), (self.right, "end")
        for (color, label), (x, anchor) in zip(entries, positions, strict=False):
            self.add_text(x, _FONT_SIZE + 2, label, anchor, color)

    def render_svg(self, label: str) -> str:
        size = f'viewBox="0 0 {self.width} {self.height}" role="img" aria-label="{label}"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" {size}>{"".join(self.elements)}</svg>'


def _build_steps(low: float, high: float, heights: Sequence[float]) -> list[tuple[float, float]]:
    width = (high - low) / max(len(heights), 1)
    return [(low + (index + side) * width, height) for index, height in enumerate(heights) for side in (0, 1)]


def _find_drawn_limits(tensor: TensorError, low: float, high: float) -> list[float]:
    quantizer, margin = tensor["quantizer"], _MAX_RANGE_FACTOR * (high - low)
    limits = (
        (quantizer["range_low"], quantizer["range_high"]) if quantizer else (-65504, 65504) if tensor["f16"] else ()
    )
    return [limit for limit in limits if low - margin <= limit <= high + margin]


def render_histogram(tensor: TensorError, width: int, get_color: Callable[[str], str]) -> str:
    """Overlay the histograms of both models, with logarithmic counts, and mark the representable range."""
    histogram, low, high = tensor["histogram"], tensor["histogram"]["low"], tensor["histogram"]["high"]
    reference, candidate = (
        [math.log1p(max(count, 0)) for count in counts] for counts in (histogram["reference"], histogram["candidate"])
    )
    limits, top = _find_drawn_limits(tensor, low, high), max([*reference, *candidate, 1])
    x_range = min([low, *limits]), max([high, *limits])
    chart = SvgChart((width, CHART_HEIGHT), x_range, (0, top), get_color)
    chart.add_area([(low, 0), *_build_steps(low, high, reference), (high, 0)], "blue")
    chart.add_path(
        [(low, 0), *_build_steps(low, high, candidate), (high, 0)], "orange", 'fill="none" stroke-width="1.5"'
    )
    for limit in limits:
        chart.add_dashed_line((limit, 0), (limit, top))
    range_label = "¦ range" if len(limits) == 2 else "¦ range (wider)" if tensor["quantizer"] or limits else ""
    chart.add_legend(("blue", "■ reference"), ("orange", "— candidate"), ("red", range_label))
    chart.add_axis(f"{x_range[0]:.3g}", "value (log count)", f"{x_range[1]:.3g}")
    return chart.render_svg("Histograms of the reference and the candidate")


def render_channel_ranges(
    tensor: TensorError, channels: ChannelRanges, width: int, get_color: Callable[[str], str]
) -> str:
    low, high = min([*channels["low"], 0]), max([*channels["high"], 0])
    is_shared = tensor["quantizer"] and tensor["quantizer"]["granularity"] == "tensor"
    limits = _find_drawn_limits(tensor, low, high) if is_shared else []
    y_range, end = (min([low, *limits]), max([high, *limits])), len(channels["low"]) * channels["group_size"]
    chart = SvgChart((width, CHART_HEIGHT), (0, end), y_range, get_color, left_margin=52)
    chart.add_area([*_build_steps(0, end, channels["high"]), *_build_steps(0, end, channels["low"])[::-1]], "blue")
    for limit in limits:
        chart.add_dashed_line((0, limit), (end, limit))
    for index in channels["outliers"]:
        chart.add_text(chart.map_point(index + 0.5, 0)[0], chart.bottom, "▲", "middle", "orange")
    for value, y in zip(y_range, (chart.bottom, chart.top + _FONT_SIZE - 3), strict=True):
        chart.add_text(chart.left - 4, y, f"{value:.3g}", "end")
    outlier_label = "▲ outlier" if channels["outliers"] else ""
    chart.add_legend(("blue", "■ min to max"), ("orange", outlier_label), ("red", "╌ range" if limits else ""))
    chart.add_axis("0", "channel", str(channels["count"] - 1))
    return chart.render_svg("The range of each channel")


def render_tensor_charts(tensor: TensorError, width: int, get_color: Callable[[str], str]) -> list[str]:
    charts = [render_histogram(tensor, width, get_color)]
    if tensor["quantizer"] and (channels := tensor["quantizer"]["channels"]):
        charts.append(render_channel_ranges(tensor, channels, width, get_color))
    return charts
