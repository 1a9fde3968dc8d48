"""Text formatting of the debugger's records, for the terminal and the window."""

import os
import shlex
import subprocess
from collections.abc import Callable

from stridescope.debug.records import (
    NON_FINITE_ERROR,
    ReductionResult,
    RunMetrics,
    ShapeRunResult,
    TensorStatistics,
    Verification,
)
from stridescope.options import Options
from stridescope.reports import formatting


def format_error(error: float | None) -> str:
    if error is None:
        return ""
    if error >= NON_FINITE_ERROR:
        return "not finite"
    return f"{error:.1e}" if error else "0"


def format_verification_status(verification: Verification) -> str:
    if verification["ok"]:
        return "verified"
    if verification["cause"] == "not-finite":
        return "inconclusive"
    if verification["cause"] == "missing-outputs":
        return "incomplete"
    if node_id := verification["first_bad_node"]:
        return f"first bad node: {node_id} ({verification['cause']})"
    return "failed"


def format_output_errors(verification: Verification) -> list[str]:
    lines = []
    for output in verification["outputs"]:
        line = f"error of the output {output['name']!r} against numpy: {format_error(output['error'])}"
        if output["oracle_error"] is not None:
            line += f"; against {verification['oracle']}: {format_error(output['oracle_error'])}"
        lines.append(line)
    return lines


def format_statistics(statistics: TensorStatistics) -> list[tuple[str, str]]:
    """Return (label, value) pairs. The range and moments are omitted if no element is finite."""
    rows = []
    if statistics["count"] > statistics["nan"] + statistics["infinite"]:
        rows += [("min", f"{statistics['low']:.6g}"), ("max", f"{statistics['high']:.6g}")]
        rows += [("mean", f"{statistics['mean']:.4g}"), ("std", f"{statistics['deviation']:.4g}")]
    counts = (("zeros", statistics["zeros"]), ("NaN", statistics["nan"]), ("infinite", statistics["infinite"]))
    return rows + [(label, f"{count:,}") for label, count in counts]


def _format_latency(metrics: RunMetrics) -> str:
    relative_half_iqr = metrics["latency_spread_ms"] / 2 / metrics["latency_ms"]
    return f"{formatting.format_milliseconds(metrics['latency_ms'])} ±{relative_half_iqr:.0%}"


def _format_copies(metrics: RunMetrics) -> str:
    if metrics["copy_kernels"] is None:
        return "unknown"
    return f"{metrics['copy_kernels']:,} ({formatting.format_bytes(metrics['bytes_copied']) or 'size unknown'})"


_METRIC_FORMATTERS: dict[str, Callable[[RunMetrics], str]] = {
    "verify": lambda metrics: "passes" if metrics["verification"]["ok"] else "fails",
    "latency": _format_latency,
    "this node": lambda metrics: formatting.format_microseconds(metrics["node_us"]) or "no kernel",
    "kernels": lambda metrics: f"{metrics['kernel_launches']:,}",
    "copies": _format_copies,
    "time in copies": lambda metrics: formatting.format_microseconds(metrics["copy_time_us"]) or "unknown",
    "arena": lambda metrics: formatting.format_bytes(metrics["arena_bytes"]) or "unknown",
    "output error": lambda metrics: format_error(metrics["error"]),
}


def format_metric_rows(before: RunMetrics | None, after: RunMetrics) -> list[tuple[str, str, str]]:
    """Return (label, before, after) for each metric. `before` is None if the baseline run failed."""
    rows = [
        (name, format_metric(before) if before else "", format_metric(after))
        for name, format_metric in _METRIC_FORMATTERS.items()
    ]
    if after["node_us"] is None and not (before and before["node_us"] is not None):
        rows = [row for row in rows if row[0] != "this node"]
    if after["waived_node_count"] or (before and before["waived_node_count"]):
        counts = (f"{metrics['waived_node_count']:,}" if metrics else "" for metrics in (before, after))
        rows.append(("nodes with a waiver", next(counts), next(counts)))
    return rows


def format_savings(before: RunMetrics, after: RunMetrics) -> str:
    """Return a sentence on the copies and the time that a change saves or adds."""
    copies = "The change in copies is unknown"
    if before["copy_kernels"] is not None and after["copy_kernels"] is not None:
        count = before["copy_kernels"] - after["copy_kernels"]
        copies = f"{'Adds' if count < 0 else 'Saves'} {formatting.format_count(abs(count), 'copy', 'copies')}"
    if before["bytes_copied"] is not None and after["bytes_copied"] not in (None, before["bytes_copied"]):
        saved_bytes = before["bytes_copied"] - (after["bytes_copied"] or 0)
        copies += f" ({formatting.format_bytes(abs(saved_bytes))} {'less' if saved_bytes > 0 else 'more'} copied)"
    saved_ms = before["latency_ms"] - after["latency_ms"]
    difference = f"{formatting.format_milliseconds(abs(saved_ms))} ({abs(saved_ms) / before['latency_ms']:.1%})"
    is_noise = abs(saved_ms) <= max(before["latency_spread_ms"], after["latency_spread_ms"])
    latency = f"latency is {difference} {'lower' if saved_ms > 0 else 'higher'}"
    return f"{copies}; {latency}{', which is within its IQR' if is_noise else ''}."


def format_shape_run(run: ShapeRunResult) -> str:
    shapes = ", ".join(f"{name}={formatting.format_shape(shape)}" for name, shape in run["shapes"].items())
    sizes = formatting.format_dims(run["dims"]) or shapes
    copies = formatting.format_count(run["copy_kernels"], "copy", "copies")
    line = f"{sizes}: {copies}, arena {formatting.format_bytes(run['arena_bytes'])}, error {format_error(run['error'])}"
    return line if run["ok"] else f"{line}, WRONG"


def format_reduction(reduction: ReductionResult) -> str:
    node_counts = f"{reduction['nodes']} of {formatting.format_count(reduction['original_nodes'], 'node')}"
    failure = f"{reduction['node']} fails there in the same way ({reduction['cause']})"
    return f"wrote {reduction['model']}, with {node_counts}; {failure}"


def format_reproducer_command(reduction: ReductionResult, options: Options) -> str:
    if script_path := reduction.get("script"):
        return _join_arguments(["python", script_path])
    argv = ["stridescope", "verify", reduction["model"], "--inputs", reduction["inputs"]]
    flags = {name: name for name in ("engine", "device", "precision", "policy")}
    for flag, name in (flags | {"optimization-level": "optimization_level", "threads": "thread_count"}).items():
        if (value := getattr(options, name)) != getattr(Options, name):
            argv += [f"--{flag}", str(value)]
    argv += [argument for name in options.disabled_passes for argument in ("--disable-pass", name)]
    if reduction["overrides"]:
        argv += ["--overrides", reduction["overrides"]]
    for node, path in zip(reduction["edited"], reduction["kernels"], strict=True):
        argv += ["--kernel", f"{node}={path}"]
    return _join_arguments(argv)


def _join_arguments(argv: list[str]) -> str:
    return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)
