"""The state of the Sweep tab, and its result as charts and as rich text."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from psygnal import Signal

from stridescope.errors import InputError
from stridescope.reports import formatting
from stridescope.reports.summary.cache import find_cache
from stridescope.reports.sweep_records import CONTEXT_AXIS, SweepResult, SweepSeries, SweepSpec
from stridescope.reports.sweep_text import (
    build_point_columns,
    format_change,
    format_fixed_conditions,
    iterate_changes,
    list_valid_points,
    parse_sweep_sizes,
)
from stridescope.reports.totals import format_quantity
from stridescope_inspector.models.debug_pages import render_grid, render_hint
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.markup import render_link, render_paragraph, render_section, render_text
from stridescope_inspector.worker.requests import SweepRequest

_SERIES_STYLES = (("blue", "o"), ("orange", "t"))
"""The color and the marker of each series."""
_CACHE_STYLE = ("teal", "s")
_MAX_LOG_TICK_COUNT = 6


class Curve(NamedTuple):
    label: str
    color: str
    marker: str
    sizes: list[int]
    values: list[float]


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    format_value: Callable[[float], str]
    is_logarithmic: bool = False


class SweepModel:
    changed = Signal()

    def __init__(self, inspection: Inspection) -> None:
        self.inspection = inspection
        self._entry: tuple[object, SweepResult] | None = None

    @property
    def result(self) -> SweepResult | None:
        """The last sweep, unless the model, the options or the inputs have changed since."""
        return self._entry[1] if self._entry and self._entry[0] == self.inspection.job.run_key else None

    def list_choices(self) -> dict[str, tuple[str, ...]]:
        """Return the dims of each possible sweep, by label."""
        document = self.inspection.document
        if not (document["model"] and document["outcome"]):
            return {}
        model, cache = document["model"], find_cache(document)
        choices: dict[str, tuple[str, ...]] = {}
        if cache and cache.past_dims and cache.token_input:
            choices[f"{CONTEXT_AXIS} (prefill and decode)"] = ()
        for record in model["inputs"]:
            image_dims = tuple(str(size) for size in record["shape"][2:] if size in model["dims"])
            if len(set(image_dims)) > 1:
                choices[" and ".join(image_dims)] = image_dims
        return choices | {name: (name,) for name in model["dims"]}

    def run_sweep(self, dims: tuple[str, ...], sizes_text: str) -> None:
        job = self.inspection.job

        def store_result(result: SweepResult) -> None:
            self._entry = job.run_key, result
            self.changed.emit()

        try:
            sizes = parse_sweep_sizes(sizes_text) if sizes_text.strip() else ()
        except InputError as error:
            self.inspection.report_error(str(error))
        else:
            self.inspection.run_task(SweepRequest(job, SweepSpec(dims, sizes)), "Sweeping", store_result)


def build_charts(result: SweepResult) -> list[Chart]:
    """Return the charts that have data: latency, tokens per second and memory."""
    styled_series = list(zip(result["series"], _SERIES_STYLES, strict=False))
    is_decoder = result["axis"] == CONTEXT_AXIS

    def build_curves(key: str) -> list[Curve]:
        return [_build_curve(series, key, series["name"], *style) for series, style in styled_series]

    cache_curve = _build_curve(result["series"][-1], "cache_bytes", "cache", *_CACHE_STYLE)
    memory_title = "Activations, cache" if any(cache_curve.values) else "Activations"
    charts = [
        # Prefill and decode differ by orders of magnitude.
        Chart("Latency", build_curves("latency_ms"), formatting.format_milliseconds, is_decoder),
        Chart("Tokens per second", build_curves("tokens_per_second"), _format_rate, is_decoder),
        Chart(memory_title, [*build_curves("activation_bytes"), cache_curve], formatting.format_bytes, is_decoder),
    ]
    charts = [chart._replace(curves=[curve for curve in chart.curves if any(curve.values)]) for chart in charts]
    return [chart for chart in charts if chart.curves]


def _format_rate(rate: float) -> str:
    return format_quantity(rate) if rate >= 1e4 else f"{rate:g}"


def _build_curve(series: SweepSeries, key: str, label: str, color: str, marker: str) -> Curve:
    values = {point["size"]: point.get(key) for point in series["points"]}
    # A logarithmic axis has no 0.
    known_values = {size: value for size, value in values.items() if isinstance(value, int | float) and value > 0}
    return Curve(label, color, marker, list(known_values), list(known_values.values()))


def list_change_sizes(result: SweepResult) -> list[int]:
    return sorted({point["size"] for series in result["series"] for point in series["points"] if point["changes"]})


def needs_log_axis(sizes: Sequence[int]) -> bool:
    """Return whether the ascending `sizes` grow geometrically, so that a linear axis would crowd the small ones."""
    steps = [after - before for before, after in pairwise(sizes)]
    return len(steps) > 1 and sizes[0] > 0 and steps[-1] >= 4 * steps[0]


def select_ticks(positions: Sequence[float], min_distance: float) -> list[float]:
    """Return as many of the ascending `positions` as are `min_distance` apart, starting from the last."""
    ticks: list[float] = []
    for position in reversed(positions):
        if not ticks or ticks[-1] - position >= min_distance:
            ticks.append(position)
    return ticks


def choose_log_ticks(low: float, high: float) -> list[float]:
    """Return round values from at most `low` to at least `high`, which must be positive."""
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        values = [factor * 10.0**exponent for exponent in exponents for factor in factors]
        first = max((value for value in values if value <= low), default=values[0])
        last = min((value for value in values if value >= high), default=values[-1])
        if len(ticks := [value for value in values if first <= value <= last]) <= _MAX_LOG_TICK_COUNT:
            return ticks
    stride = math.ceil((len(ticks) - 1) / (_MAX_LOG_TICK_COUNT - 1))
    return [first * 10.0**exponent for exponent in range(0, len(ticks) - 1 + stride, stride)]


def render_notes(result: SweepResult) -> list[str]:
    """Render a line for each verdict change and each rejected size."""
    notes = []
    for series in result["series"]:
        phase = f" in {series['name']}" if result["axis"] == CONTEXT_AXIS else ""
        for sizes, change in iterate_changes(series):
            link = render_link("node", change["nodes"][0], format_change(change))
            notes.append(f"{render_text(f'{sizes.capitalize()}{phase}:', 'muted')} {link}")
        for point in series["points"]:
            if point["error"]:
                notes.append(render_text(f"At {point['size']:,}{phase}: {point['error']}", "red"))
    return notes


def render_sweep(result: SweepResult) -> str:
    """Render a table of each series' points, and then the notes."""
    parts = []
    for series in result["series"]:
        columns = build_point_columns(result, series)
        rows = ([render_text(column.format_cell(point)) for column in columns] for point in list_valid_points(series))
        grid = render_grid([column.title for column in columns], rows)
        parts.append(render_section(series["name"].capitalize(), grid) if result["axis"] == CONTEXT_AXIS else grid)
    notes = render_section("Changes", *map(render_paragraph, render_notes(result)))
    return "".join([render_hint(format_fixed_conditions(result)), *parts, notes])
