"""Sums over sets of nodes."""

from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter
from typing import Any, TypedDict

from stridescope.document import RunRecord
from stridescope.reports import formatting
from stridescope.reports.layout import ReportNode

_COUNT_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


class NodeTotals(TypedDict):
    node_count: int
    copy_count: int
    time_us: float | None
    flops: int | None
    bytes_moved: int | None


def sum_known[Number: (int, float)](values: Iterable[Number | None]) -> Number | None:
    """Return the sum of the known values. It is None if they are all zeros and another value is unknown."""
    terms = list(values)
    total = sum(filter(None, terms))
    return total if total or (terms and None not in terms) else None


def compute_totals(nodes: Collection[ReportNode]) -> NodeTotals:
    return NodeTotals(
        node_count=len(nodes),
        copy_count=sum(map(bool, map(itemgetter("copies"), nodes))),
        time_us=sum_known(map(itemgetter("time_us"), nodes)),
        flops=sum_known(map(itemgetter("flops"), nodes)),
        bytes_moved=sum_known(map(itemgetter("bytes_moved"), nodes)),
    )


def get_total_time_us(run: Mapping[str, Any] | None) -> float | None:
    """Return the latency that node times are a share of. If they add up to more, as profiling can cause, their sum.

    Args:
        run: A `RunRecord` or a layout report.
    """
    if run is None:
        return None
    return max(run["summary"]["latency_ms"] or 0, run["summary"]["kernel_time_ms"] or 0) * 1e3 or None


def sum_copy_times(run: RunRecord) -> float | None:
    """Return the time of the nodes that only copy, or None if a time or the set of such nodes is unknown."""
    times = [node["time_us"] for node in run["nodes"].values() if node["copies"]]
    return None if run["summary"]["copy_kernels"] is None or None in times else sum(filter(None, times))


def compute_share(part: float | None, total: float | None) -> float | None:
    return None if part is None or not total else part / total


def format_share(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def format_quantity(count: float | None, unit: str = "") -> str:
    """Return `count` with a decimal prefix, as in "1.20 GFLOP" or "135 M"."""
    if count is None:
        return ""
    prefix, size = next(((prefix, size) for prefix, size in _COUNT_PREFIXES if count >= size), ("", 1))
    return f"{formatting.format_three_digits(count / size) if prefix else round(count)} {prefix}{unit}".strip()


def format_time_share(time_us: float | None, total_time_us: float | None) -> str:
    """Return the time with its share of `total_time_us`, or "" if it is unknown."""
    share = format_share(compute_share(time_us, total_time_us))
    return formatting.format_microseconds(time_us) + (f" ({share} of the run)" if share else "")


def format_totals(totals: NodeTotals, total_time_us: float | None) -> str:
    """Return the known, nonzero totals other than the node count."""
    items = (
        format_time_share(totals["time_us"], total_time_us),
        format_quantity(totals["flops"] or None, "FLOP"),
        totals["bytes_moved"] and f"{formatting.format_bytes(totals['bytes_moved'])} moved",
        totals["copy_count"] and formatting.format_count(totals["copy_count"], "copy", "copies"),
    )
    return ", ".join(item for item in items if isinstance(item, str) and item)
