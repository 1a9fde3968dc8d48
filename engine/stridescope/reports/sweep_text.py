"""The text forms of a sweep: the sizes that users type, and the result as a table."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from stridescope.errors import InputError
from stridescope.reports import formatting
from stridescope.reports.columns import Column, create_numeric_column
from stridescope.reports.exporters.terminal import format_columns, wrap_lines
from stridescope.reports.sweep_records import (
    CONTEXT_AXIS,
    MAX_SIZE_COUNT,
    SweepPoint,
    SweepResult,
    SweepSeries,
    VerdictChange,
)

_SIZE_RANGE = re.compile(r"([0-9]{1,18})(?:\.\.([0-9]{1,18})(?::([0-9]{1,18}))?)?")
_BAR_WIDTH = 16


def parse_sweep_sizes(text: str) -> tuple[int, ...]:
    """Parse a list such as "1,8,16..128,200..1000:200". A range doubles, unless it has a step, and includes its end.

    Raises:
        InputError: `text` is not such a list, or has more than MAX_SIZE_COUNT sizes.
    """
    sizes: set[int] = set()
    for part in re.split(r"[\s,;]+", text.strip(" ,;")):
        for size in _iterate_range(part):
            sizes.add(size)
            if len(sizes) > MAX_SIZE_COUNT:
                raise InputError(f"{text!r} has more than the limit of {MAX_SIZE_COUNT} sizes")
    return tuple(sorted(sizes))


def _iterate_range(text: str) -> Iterator[int]:
    if not (match := _SIZE_RANGE.fullmatch(text)):
        raise InputError(f"sizes are whole numbers and ranges, such as 1,8,16..128 or 100..500:100, not {text!r}")
    size, stop, step = int(match[1]), int(match[2] or match[1]), int(match[3]) if match[3] else None
    if stop < size or step == 0:
        raise InputError(f"the range {text!r} must ascend, with a step above 0")
    while size < stop:
        yield size
        size += step or max(size, 1)
    yield stop


def iterate_changes(series: SweepSeries) -> Iterator[tuple[str, VerdictChange]]:
    """Yield each verdict change, with the two sizes between which it happens as text."""
    for previous, point in pairwise(list_valid_points(series)):
        for change in point["changes"]:
            yield f"from {previous['size']:,} to {point['size']:,}", change


def format_change(change: VerdictChange) -> str:
    nodes = formatting.format_count(len(change["nodes"]), f"{change['op']} node")
    return f"{nodes}: {change['before']} → {change['after']} ({change['rule']})"


def build_point_columns(result: SweepResult, series: SweepSeries) -> list[Column[SweepPoint]]:
    """Return the size column, and a column for each metric that applies to `series`."""
    columns = [
        create_numeric_column(result["axis"], "size", "{:,}".format),
        create_numeric_column("latency", "latency_ms", formatting.format_milliseconds),
        create_numeric_column("IQR", "latency_spread_ms", formatting.format_milliseconds),
    ]
    if result["axis"] == CONTEXT_AXIS:
        columns.append(create_numeric_column("tokens/s", "tokens_per_second", formatting.format_three_digits))
    columns.append(create_numeric_column("activations", "activation_bytes", formatting.format_bytes))
    if any(point["cache_bytes"] != 0 for point in list_valid_points(series)):
        columns.append(create_numeric_column("cache", "cache_bytes", formatting.format_bytes))
    return [*columns, create_numeric_column("copies", "copy_kernels", "{:,}".format)]


def list_valid_points(series: SweepSeries) -> list[SweepPoint]:
    return [point for point in series["points"] if point["error"] is None]


def format_fixed_conditions(result: SweepResult) -> str:
    """Return the device, the size of the weights, and the dims that are the same at every point."""
    points = [point for series in result["series"] for point in list_valid_points(series)]
    fixed_dims = {
        name: size
        for name, size in points[0]["dims"].items()
        if len(points) > 1 and all(point["dims"].get(name) == size for point in points)
    }
    weights = f"weights {formatting.format_bytes(points[0]['weight_bytes']) or 'unknown'}"
    return "; ".join(filter(None, (result["device"], weights, formatting.format_dims(fixed_dims))))


def format_sweep(result: SweepResult, width: int) -> str:
    """Return a table for each series, with its verdict changes and rejected sizes, in lines of up to `width` cells."""
    sections = [wrap_lines([format_fixed_conditions(result)], width)]
    for series in result["series"]:
        points = list_valid_points(series)
        columns = [*build_point_columns(result, series), _create_bar_column(points)]
        notes = [f"{sizes}: {format_change(change)}" for sizes, change in iterate_changes(series)]
        notes += [f"at {point['size']:,}: {point['error']}" for point in series["points"] if point["error"]]
        title = [series["name"]] if len(result["series"]) > 1 else []
        sections.append([*title, *format_columns(columns, points, width), *wrap_lines(notes, width)])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _create_bar_column(points: Sequence[SweepPoint]) -> Column[SweepPoint]:
    max_latency = max((point["latency_ms"] or 0 for point in points), default=0)
    return Column("", lambda point: "#" * round(_BAR_WIDTH * (point["latency_ms"] or 0) / (max_latency or 1)))
