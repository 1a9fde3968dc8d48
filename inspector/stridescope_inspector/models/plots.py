"""The marks of the timeline, the memory map and the roofline."""

from collections.abc import Iterator
from itertools import accumulate
from math import log10
from typing import NamedTuple

from stridescope.document import Timing
from stridescope.reports import formatting
from stridescope.reports.layout import ReportNode, is_constant
from stridescope_inspector.models.coloring import CATEGORY_COLORS
from stridescope_inspector.models.snapshot import Snapshot


class PlotMark(NamedTuple):
    """A rectangle or, if both corners are equal, a point."""

    node: str
    left: float
    bottom: float
    right: float
    top: float
    color: str
    description: str


def _iterate_timed_nodes(snapshot: Snapshot) -> Iterator[tuple[ReportNode, float]]:
    return ((node, node["time_us"]) for node in snapshot.nodes.values() if node["time_us"])


def _get_lane_name(node: ReportNode) -> str:
    return "host" if node["runs_on"] == "host" else node["category"]


class TimelineModel:
    """A lane for each op category, and one for the gaps between kernels. Times are in milliseconds."""

    def __init__(self, snapshot: Snapshot) -> None:
        timed = sorted(_iterate_timed_nodes(snapshot), key=lambda entry: entry[0]["start_us"] or 0)
        self.lanes = ["gaps", *sorted({_get_lane_name(node) for node, _ in timed}, reverse=True)]
        self.marks: list[PlotMark] = []
        self.error_bars: list[tuple[float, float, float]] = []
        """The end time, lane index and interquartile range of each kernel."""
        self.has_start_times = all(node["start_us"] is not None for node, _ in timed)
        end: float | None = None
        for node, time in timed:
            # Without start times, the kernels are drawn back to back.
            start = (end or 0) if node["start_us"] is None else node["start_us"]
            lane, iqr = self.lanes.index(_get_lane_name(node)), node["spread_us"] or 0
            if end is not None and start > end:
                description = f"gap of {formatting.format_microseconds(start - end)} before this node"
                self.marks.append(PlotMark(node["id"], end / 1e3, -0.35, start / 1e3, 0.35, "gray", description))
            end = start + time
            times = formatting.format_microseconds(time)
            if node["spread_us"] is not None:
                times = f"median {times}, IQR {formatting.format_microseconds(iqr)}"
            description = f"{formatting.format_op(node)}: {times}"
            color = CATEGORY_COLORS[node["category"]]
            self.marks.append(
                PlotMark(node["id"], start / 1e3, lane - 0.35, end / 1e3, lane + 0.35, color, description)
            )
            self.error_bars.append((end / 1e3, lane, iqr / 1e3))


def format_time_breakdown(timing: Timing) -> str:
    """Format the time of one run as the sum of its phases."""
    format_ms = formatting.format_milliseconds
    parts = {
        "upload": timing["upload_ms"], "kernels": timing["kernels_ms"], "gaps": timing["gaps_ms"],
        "download": timing["download_ms"], "host": timing["host_ms"],
    }  # fmt: skip
    total = " + ".join(f"{name} {format_ms(time)}" for name, time in parts.items() if time is not None)
    if (profiled_ms := timing["profiled_ms"]) is not None:
        total += f" {'of' if None in parts.values() else '='} {format_ms(profiled_ms)}"
    return (
        f"{total or 'Nothing was'} profiled.\nUnprofiled: {format_ms(timing['latency_ms'])}, IQR "
        f"{format_ms(timing['latency_spread_ms'])}.  Medians of {formatting.format_count(timing['runs'], 'run')}, "
        f"after a warm-up of {format_ms(timing['warm_up_ms'])}."
    )


class MemoryMapModel:
    """Each arena buffer over its lifetime, in bytes against execution steps. Weights take no step."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.steps = steps = [0, *accumulate(not is_constant(node) for node in snapshot.nodes.values())]
        step_by_node = dict(zip(snapshot.nodes, steps, strict=False))
        self.marks: list[PlotMark] = []
        self.aliases: list[PlotMark] = []
        byte_deltas = [0] * (steps[-1] + 2)
        for buffer in snapshot.run_record["buffers"] if snapshot.run_record else ():
            if buffer["offset"] is None or buffer["kind"] != "arena":
                continue
            first, stop = steps[buffer["first"]], steps[min(buffer["last"] + 1, len(steps) - 1)]
            bottom, top = buffer["offset"], buffer["offset"] + buffer["bytes"]
            alias_ids = [member for member in buffer["members"] if member != buffer["owner"] and member in step_by_node]
            description = (
                f"{formatting.format_bytes(buffer['bytes'])} at offset {bottom:,}, steps {first} to {stop - 1}"
            )
            alias_suffix = (
                f", shared with {formatting.format_count(len(alias_ids), 'alias', 'aliases')}" if alias_ids else ""
            )
            self.marks.append(
                PlotMark(
                    buffer["owner"],
                    first,
                    bottom,
                    stop,
                    top,
                    "green" if alias_ids else "blue",
                    description + alias_suffix,
                )
            )
            for member in alias_ids:
                x, y = step_by_node[member] + 0.5, (bottom + top) / 2
                self.aliases.append(PlotMark(member, x, y, x, y, "text", f"aliases the buffer of {buffer['owner']}"))
            byte_deltas[first] += buffer["bytes"]
            byte_deltas[stop] -= buffer["bytes"]
        self.live_bytes = list(accumulate(byte_deltas))[:-1]
        self.peak_step = self.live_bytes.index(max(self.live_bytes))


def build_live_memory_marks(snapshot: Snapshot) -> list[PlotMark]:
    """Return a bar for the memory that another engine reports in use at each node that it runs."""
    samples = [(node, node["live_bytes"]) for node in snapshot.nodes.values() if "live_bytes" in node]
    peak_bytes = max((byte_count for _, byte_count in samples), default=0)
    return [
        PlotMark(
            node["id"],
            step,
            0,
            step + 1,
            byte_count,
            "red" if byte_count == peak_bytes else "blue",
            f"{formatting.format_op(node)}: {formatting.format_bytes(byte_count)} in use at step {step}",
        )
        for step, (node, byte_count) in enumerate(samples)
    ]


def build_roofline_marks(snapshot: Snapshot) -> list[PlotMark]:
    """Return a point for each kernel that does arithmetic: log10 of its FLOP/byte and of its GFLOP/s."""
    marks = []
    for node, time in _iterate_timed_nodes(snapshot):
        if node["flops"] and node["bytes_moved"]:
            intensity, gflops = node["flops"] / node["bytes_moved"], node["flops"] / time / 1e3
            rates = f"{gflops:,.1f} GFLOP/s at {intensity:,.2f} FLOP/byte"
            description = f"{formatting.format_op(node)}: {rates}, {formatting.format_microseconds(time)}"
            x, y = log10(intensity), log10(gflops)
            marks.append(PlotMark(node["id"], x, y, x, y, CATEGORY_COLORS[node["category"]], description))
    return marks


def compute_roofline(marks: list[PlotMark], gflops: float, gbytes_per_s: float) -> tuple[list[float], list[float]]:
    """Return the roofline's log10 coordinates: bandwidth-bound up to the ridge point, and compute-bound after it."""
    ridge = log10(gflops / gbytes_per_s)
    x_values = [ridge, *(mark.left for mark in marks)]
    corners = [min(x_values) - 0.3, ridge, max(x_values) + 0.3]
    return corners, [log10(gflops) + min(x - ridge, 0) for x in corners]
