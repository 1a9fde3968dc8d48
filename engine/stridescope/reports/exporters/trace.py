"""The layout report in the Trace Event format, which Perfetto and chrome://tracing open."""

from typing import Any

from stridescope.errors import InputError
from stridescope.reports import formatting
from stridescope.reports.columns import NODE_COLUMNS


def build_trace_events(report: dict[str, Any]) -> dict[str, Any]:
    """Return a trace with one slice per timed node, at its median start and of its median duration."""
    timed_nodes = [node for node in report["nodes"] if node["time_us"] and node["start_us"] is not None]
    if not timed_nodes:
        raise InputError("a trace needs start times, and no node in this report has one; use the final plan of a run")
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": report["model"]["name"]}}]
    track_processors: list[str] = []
    track_ends: list[float] = []
    for node in sorted(timed_nodes, key=lambda node: node["start_us"]):
        start, processor = node["start_us"], "host" if node["runs_on"] == "host" else "device"
        # Medians of different runs can overlap, and viewers drop a slice that partly overlaps another on its track.
        track = next(
            (index for index, end in enumerate(track_ends) if track_processors[index] == processor and end <= start),
            len(track_processors),
        )
        if track == len(track_processors):
            label = f"{processor} (overlapping medians)" if processor in track_processors else processor
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track + 1, "args": {"name": label}})
            track_processors.append(processor)
            track_ends.append(0)
        track_ends[track] = start + node["time_us"]
        cells = {column.title: text for column in NODE_COLUMNS if (text := column.format_cell(node))}
        events.append({
            "ph": "X", "name": formatting.get_layer_name(node), "cat": node["category"], "pid": 1, "tid": track + 1,
            "ts": start, "dur": node["time_us"], "args": cells | {"spread_us": node["spread_us"]},
        })  # fmt: skip
    return {"traceEvents": events, "displayTimeUnit": "ns"}
