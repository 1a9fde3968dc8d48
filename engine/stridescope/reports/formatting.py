"""Formatting of sizes, times and layouts, shared by the reports and the window."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

from stridescope.document import (
    DeviceRecord,
    Document,
    EngineRecord,
    InPlaceRecord,
    NodeRecord,
    OptionsRecord,
    RunSummary,
    Size,
    TensorRecord,
)
from stridescope.options import ENGINE_FEATURES, OWN_ENGINE

if TYPE_CHECKING:
    from stridescope.messages import ProgressMessage  # Imports msgspec, which would delay the start of the worker.

VERDICT_LABELS = {"yes": "in place", "at-run-time": "at run time", "no": "copy", "unknown": "unknown"}
_AXIS_LETTERS = {4: "bfyx", 5: "bfzyx", 6: "bfwzyx"}
_LINE_SEGMENT = re.compile(r"[^\n\t]+")
_OPERATOR = re.compile(r"[-+*/% ]")
_CALL = re.compile(r"^\w*\([^()]*\)$")
_SLIDING_WINDOW_LABELS = {"window": "kernel_shape", "lower": "pads_begin", "upper": "pads_end"}
_MAX_LISTED_OUTPUTS = 5


def escape_control_characters(text: str) -> str:
    """Escape line breaks and control codes, so that a name cannot split a row or control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escape_multiline_text(text: str) -> str:
    """Replace each non-printable character, except newline and tab, with its escape sequence."""
    return _LINE_SEGMENT.sub(lambda match: escape_control_characters(match[0]), text)


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_shape(shape: Sequence[Size] | None) -> str:
    if shape is None:
        return ""
    return "×".join(map(_format_size, shape)) or "scalar"


def _format_size(size: Size) -> str:
    """An expression is parenthesized, so that `batch*sequence` reads as one axis."""
    return f"({size})" if isinstance(size, str) and _OPERATOR.search(_CALL.sub("", size)) else str(size)


def format_abbreviated_shape(shape: Sequence[Size] | None, max_length: int) -> str:
    """Elide symbolic sizes, longest first, until the text fits `max_length`. Static sizes are always shown."""
    sizes = list(shape or ())
    for symbolic_size in sorted({size for size in sizes if isinstance(size, str)}, key=lambda size: (-len(size), size)):
        if len(format_shape(sizes)) > max_length:
            sizes = ["…" if size == symbolic_size else size for size in sizes]
    return "" if shape is None else format_shape(sizes)


def format_dims(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def format_bytes(byte_count: float | None) -> str:
    if byte_count is None:
        return ""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= size:
            return f"{format_three_digits(byte_count / size)} {unit}"
    return f"{byte_count:.0f} B"


def format_microseconds(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{format_three_digits(microseconds / size)} {unit}"
    return f"{format_three_digits(microseconds)} µs"


def format_milliseconds(milliseconds: float) -> str:
    return format_microseconds(milliseconds * 1e3)


def format_three_digits(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def get_axis_name(axis: int, rank: int) -> str:
    return _AXIS_LETTERS[rank][axis] if rank in _AXIS_LETTERS else f"d{axis}"


def format_padding(tensor: TensorRecord) -> str:
    """Return the lower and upper padding of each padded axis, as in "f 16|0"."""
    lower, upper = tensor["pad_lower"], tensor["pad_upper"]
    if lower is None or upper is None:
        if tensor["strides"] is not None:
            return "strided"
        # Only another engine's files give a format without strides.
        return "unknown" if tensor["format"] else ""
    return ", ".join(
        f"{get_axis_name(axis, len(lower))} {before}|{after}"
        for axis, (before, after) in enumerate(zip(lower, upper, strict=True))
        if before or after
    )


def get_effective_verdict(in_place: InPlaceRecord | None) -> str:
    """Return the verdict at the run's shapes if it is known, and otherwise the planned verdict."""
    if in_place is None:
        return ""
    if in_place["actual"] is None:
        return in_place["planned"]
    return "yes" if in_place["actual"] else "no"


def format_verdict(in_place: InPlaceRecord | None) -> str:
    verdict = get_effective_verdict(in_place)
    if in_place and in_place["planned"] == "at-run-time" and verdict != "at-run-time":
        return f"{verdict} (at run time)"
    return verdict


def get_layer_name(node: NodeRecord) -> str:
    """Return the node's name in the file, or its id if it has none. Nodes from one layer share a name."""
    return node["name"] or node["id"]


def format_node_label(node: NodeRecord) -> str:
    """Return the node's name in the file, followed by its id."""
    name = get_layer_name(node)
    return name if name == node["id"] else f"{name} ({node['id']})"


def format_dtypes(node: NodeRecord) -> str:
    """Return the distinct dtypes of the node's outputs."""
    return "; ".join(dict.fromkeys(filter(None, map(_format_element_type, node["outputs"]))))


def _format_element_type(tensor: TensorRecord) -> str | None:
    record = tensor.get("quantization")
    return f"u{record['bit_count']} in u32" if record and "packed_shape" in record else tensor["dtype"]


def format_category(category: str) -> str:
    """The stored value "normalise" is part of the capture format, so only its label is respelled."""
    return "normalize" if category == "normalise" else category


def format_op(node: NodeRecord) -> str:
    return " + ".join([node["op"], *node["fused"]])


def format_kernel(node: NodeRecord) -> str:
    kernel = node["kernel"] or ""
    return f"host {kernel}".strip() if node["runs_on"] == "host" and "host" not in kernel else kernel


def format_summary_items(summary: RunSummary) -> list[str]:
    copy_count, copied_size = summary["copy_kernels"], format_bytes(summary["bytes_copied"]) or "size unknown"
    items = [
        format_count(summary["kernel_launches"], "kernel"),
        "copies unknown" if copy_count is None else f"{format_count(copy_count, 'copy', 'copies')}, {copied_size}",
        f"arena {format_bytes(summary['arena_bytes']) or 'unknown'}",
    ]
    if summary["host_nodes"]:
        items.append(f"{format_count(summary['host_nodes'], 'node')} on the host")
    latency, kernel_time = summary["latency_ms"], summary["kernel_time_ms"]
    if latency is None and kernel_time is not None:
        return [*items, f"kernel time {format_milliseconds(kernel_time)}"]
    return [*items, "not run" if latency is None else f"latency {format_milliseconds(latency)}"]


def is_other_engine(engine: EngineRecord | None) -> TypeGuard[EngineRecord]:
    return engine is not None and engine["name"] != OWN_ENGINE


def format_device(device: DeviceRecord, engine: EngineRecord | None) -> str:
    """Return the device's name, after that of the engine if it is another engine that the name does not mention."""
    if not is_other_engine(engine) or engine["name"] not in ENGINE_FEATURES:
        return device["name"]
    title = ENGINE_FEATURES[engine["name"]].title
    return (
        device["name"]
        if title in device["name"]
        else f"{title} {engine['version'] or ''}".strip() + f", {device['name']}"
    )


def format_options(options: OptionsRecord, engine: EngineRecord | None) -> str:
    parts = [options["precision"], "" if is_other_engine(engine) else f"policy {options['policy']}"]
    if "optimization_level" in options:
        parts.append(f"optimization level {options['optimization_level']}")
    if "thread_count" in options:
        parts.append(format_count(options["thread_count"], "thread"))
    return ", ".join(filter(None, parts))


def format_run_conditions(document: Document) -> str:
    device, outcome = document["device"], document["outcome"]
    parts = [format_device(device, document.get("engine"))] if device else []
    if outcome and outcome["seeded"]:
        parts.append("random inputs")
    if outcome and outcome["dims"]:
        parts.append(format_dims(outcome["dims"]))
    if outcome and "missing_outputs" in outcome:
        parts.append(f"incomplete: {format_count(len(outcome['missing_outputs']), 'missing output')}")
    return f" ({'; '.join(parts)})" if parts else ""


def format_missing_outputs(missing_outputs: Mapping[str, str]) -> list[str]:
    """Return one line for each reason, with the names of its outputs."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in missing_outputs.items():
        names_by_reason.setdefault(reason, []).append(repr(name))
    lines = []
    for reason, names in names_by_reason.items():
        suffix = f" and {len(names) - _MAX_LISTED_OUTPUTS} more" if len(names) > _MAX_LISTED_OUTPUTS else ""
        subject = (
            f"outputs {', '.join(names[:_MAX_LISTED_OUTPUTS])}{suffix} are" if names[1:] else f"output {names[0]} is"
        )
        lines.append(f"the {subject} missing, because {reason}")
    return lines


def format_cost(finding: Mapping[str, Any]) -> str:
    """Return the time of a finding or of a group of findings or, if that is unknown, its size."""
    return format_microseconds(finding["time_us"]) or format_bytes(finding["bytes"]) or "unknown"


def format_progress(progress: "ProgressMessage") -> str:
    label = escape_control_characters(progress.label)
    return f"{label} ({progress.completed_count}/{progress.total_count})" if progress.total_count else label


def format_value(value: object) -> str:
    """Lists are written without the quotes that Python puts around symbolic sizes."""
    return f"[{', '.join(map(format_value, value))}]" if isinstance(value, list | tuple) else str(value)


def format_constant(node: NodeRecord) -> str:
    """Return a small constant's value, or a weight's shape."""
    if node["outputs"] and (record := node["outputs"][0].get("quantization")) and "packed_shape" in record:
        return f"⟨{format_shape(record['packed_shape'])} u{record['bit_count']}⟩"
    shape = node["outputs"][0]["shape"] if node["outputs"] else None
    value = node["attributes"].get("value", "")
    if value.startswith("[[") and "." in value:
        value = "" if any(size != 1 for size in shape or ()) else value.strip("[]")
    return value or (f"⟨{format_shape(shape)}⟩" if shape is not None else "")


def label_attributes(node: NodeRecord) -> dict[str, str]:
    """Return the attributes of `node` for display. Those of a convolution or pool get their usual names."""
    labels = _SLIDING_WINDOW_LABELS if "window" in node["attributes"] else {}
    return {labels.get(name, name): value for name, value in node["attributes"].items()}
