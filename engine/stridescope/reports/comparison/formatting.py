"""The tables of a diff, and their rendering as terminal text and as Markdown."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stridescope.backends.openvino import RUNTIME_GRAPH
from stridescope.reports import formatting
from stridescope.reports.comparison import alignment_text
from stridescope.reports.exporters import markdown, terminal

_MAX_ROW_COUNT = 40
_ALIGNMENT_TITLE = "Side by side, by source node, largest difference first"
_MIN_SIDE_BY_SIDE_WIDTH = 190
_NUMERIC_TITLES = {
    "time",
    "copies",
    *(column.title for column in alignment_text.ALIGNMENT_COLUMNS if column.is_numeric),
}
_TOTALS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kernel_launches": ("kernels", "{:,}".format),
    "copy_kernels": ("copies", "{:,}".format),
    "bytes_copied": ("bytes copied", formatting.format_bytes),
    "host_nodes": ("host nodes", "{:,}".format),
    "arena_bytes": ("arena", formatting.format_bytes),
    "kernel_time_ms": ("kernel time", formatting.format_milliseconds),
    "latency_ms": ("latency", formatting.format_milliseconds),
}


class DiffRow(NamedTuple):
    level: str
    a: str | None
    b: str | None
    op: str
    change: str
    field: str
    before: str
    after: str
    note: str = ""
    name: str = ""

    @property
    def node(self) -> str:
        return " → ".join(dict.fromkeys(filter(None, (self.a, self.b))))

    @property
    def label(self) -> str:
        return self.node if self.name in ("", self.a, self.b) else f"{self.name} ({self.node})"


class DiffSection(NamedTuple):
    title: str
    rows: list[DiffRow]


class _Table(NamedTuple):
    title: str
    cells_by_column: dict[str, list[str]]
    row_count: int


def format_caption(side: dict[str, Any]) -> str:
    return "; ".join(terminal.format_heading(side | {"inputs": [], "selection": {"after": None, "matching": None}}))


def format_total_rows(diff: dict[str, Any]) -> Iterator[list[str]]:
    for key, (title, format_metric) in _TOTALS.items():
        old, new = values = [diff[side]["summary"][key] for side in "ab"]
        if values != [None, None]:
            change = f"{new / old - 1:+.1%}" if old and new is not None and new != old else ""
            if change and key == "latency_ms":
                spread = sum(diff[side]["timing"]["latency_spread_ms"] for side in "ab" if diff[side]["timing"])
                if abs(new - old) <= spread:
                    change += " (within the IQR)"
            yield [title, *("unknown" if value is None else format_metric(value) for value in values), change]


def is_cross_engine(diff: dict[str, Any]) -> bool:
    """Whether the sides' nodes are comparable only as rows of the alignment: two engines, or a file and a live run."""
    a, b = (((diff[side]["engine"] or {}).get("name"), diff[side]["options"] is None) for side in "ab")
    return bool(diff["alignment"]) and a != b


def summarize_diff(diff: dict[str, Any]) -> str:
    if not is_cross_engine(diff):
        line = _count_changes(diff)
    elif alignment_text.has_shared_rows(diff["alignment"]):
        line = f"{alignment_text.summarize_alignment(diff['alignment'])}."
    else:
        line = alignment_text.UNRELATED_SIDES_MESSAGE
    return f"{line} {_summarize_verdicts(diff)}" if diff["verdicts"] else line


def _count_changes(diff: dict[str, Any]) -> str:
    counts = [f"{len(diff[change]):,} {change}" for change in ("added", "removed", "changed") if diff[change]]
    line = f"Nodes: {', '.join(counts)}." if counts else "No change in structure."
    if diff["consequences"]:
        count_text = formatting.format_count(len(diff["consequences"]), "node differs", "nodes differ")
        line += f" As a result, {count_text} in the plan."
    return line


def _summarize_verdicts(diff: dict[str, Any]) -> str:
    known = [entry for entry in diff["verdicts"] if entry["openvino"] != "unknown"]
    paired = [entry for entry in known if entry["ours"]]
    agreeing_count = sum(entry["ours"] == entry["openvino"] for entry in paired)
    line = f"{agreeing_count} of {len(paired)} verdicts agree with OpenVINO;"
    line += f" {len(known) - len(paired)} of its movements have no partner."
    if unknown_count := len(diff["verdicts"]) - len(known):
        line += f" Its file does not give the verdict of {unknown_count} more."
    external, builtin = (diff[side] for side in ("ab" if diff["a"]["options"] is None else "ba"))
    if not RUNTIME_GRAPH.is_modeled_by_policy(external, builtin):
        line += " No rule is shown: only the openvino policies model OpenVINO, and only its GPU plugin."
    return line


def build_sections(diff: dict[str, Any]) -> list[DiffSection]:
    listed = [*diff["added"], *diff["removed"], *diff["changed"]]
    times = list(map(_build_time_row, diff["times"]))
    candidates = [
        DiffSection("OpenVINO's copies, and verdicts that differ", list(_build_verdict_rows(diff))),
        DiffSection("In the model", list(_build_entry_rows([entry for entry in listed if entry["level"] == "model"]))),
    ]
    plan_sections = [
        DiffSection("In the plan, because of those edits", list(_build_entry_rows(diff["consequences"]))),
        DiffSection("In the plan", list(_build_entry_rows([entry for entry in listed if entry["level"] == "plan"]))),
        DiffSection("Times that differ by more than their IQRs", [] if diff["alignment"] else times),
    ]
    if not is_cross_engine(diff):
        candidates += plan_sections
    return [section for section in candidates if section.rows]


def _build_time_row(entry: dict[str, Any]) -> DiffRow:
    change = "slower" if entry["b_us"] > entry["a_us"] else "faster"
    before, after, spread = (formatting.format_microseconds(entry[key]) for key in ("a_us", "b_us", "spread_us"))
    return DiffRow(
        "plan", entry["a"], entry["b"], entry["op"], change, "time", before, after, f"IQR sum {spread}", entry["name"]
    )


def _build_entry_rows(entries: list[dict[str, Any]]) -> Iterator[DiffRow]:
    for entry in entries:
        for name, (old, new) in (entry["fields"] or {"": ("", "")}).items():
            yield DiffRow(
                entry["level"], entry["a"], entry["b"], entry["op"], entry["change"], name, old, new, name=entry["name"]
            )


def _build_verdict_rows(diff: dict[str, Any]) -> Iterator[DiffRow]:
    sides = ("openvino", "ours") if diff["a"]["options"] is None else ("ours", "openvino")
    for entry in diff["verdicts"]:
        if entry["openvino"] == "no" or entry["ours"] == "no":
            if entry["openvino"] == "unknown":
                change = "unknown"
            elif not entry["ours"]:
                change = "unpaired"
            else:
                change = "agrees" if entry["ours"] == entry["openvino"] else "differs"
            old, new = (formatting.VERDICT_LABELS.get(entry[side], "no such node") for side in sides)
            note = f"{entry['rule']}: {entry['reason']}" if entry["rule"] else ""
            yield DiffRow("plan", entry["a"], entry["b"], entry["op"], change, "", old, new, note, entry["name"])


def _format_columns(rows: list[DiffRow]) -> dict[str, list[str]]:
    fields = {"node": "label", "op": "op", "change": "change", "field": "field", "A": "before", "B": "after"}
    columns = {
        title: [formatting.escape_control_characters(getattr(row, name)) for row in rows]
        for title, name in fields.items()
    }
    columns["note"] = [formatting.escape_control_characters(row.note) for row in rows]
    return {title: cells for title, cells in columns.items() if any(cells)}


def _build_tables(diff: dict[str, Any], stacks_sides: bool = False) -> list[_Table]:
    tables = [_Table(title, _format_columns(rows), len(rows)) for title, rows in build_sections(diff)]
    if rows := diff["alignment"]:
        columns = (
            alignment_text.format_stacked_columns(rows)
            if stacks_sides
            else {column.title: list(map(column.format_cell, rows)) for column in alignment_text.ALIGNMENT_COLUMNS}
        )
        columns = {
            key: list(map(formatting.escape_control_characters, cells)) for key, cells in columns.items() if any(cells)
        }
        tables.append(_Table(_ALIGNMENT_TITLE, columns, len(rows)))
    return tables


def format_terminal_diff(diff: dict[str, Any], width: int) -> str:
    lines = terminal.wrap_lines([f"{side.upper()}: {format_caption(diff[side])}" for side in "ab"], width)
    for title, cells_by_title, row_count in _build_tables(diff, stacks_sides=width < _MIN_SIDE_BY_SIDE_WIDTH):
        lines_per_row = max(map(len, cells_by_title.values())) // row_count
        shown_cells = {key: cells[:_MAX_ROW_COUNT] for key, cells in cells_by_title.items()}
        lines += ["", *terminal.wrap_lines([title], width), *terminal.format_table(shown_cells, width, _NUMERIC_TITLES)]
        if (hidden_count := row_count - _MAX_ROW_COUNT // lines_per_row) > 0:
            lines += terminal.wrap_lines([f"and {hidden_count:,} more; --json or -o gives them all"], width)
    if total_rows := list(format_total_rows(diff)):
        columns = zip(("total", "A", "B", "change"), map(list, zip(*total_rows, strict=True)), strict=True)
        lines += ["", *terminal.format_table(dict(columns), width, right_aligned={"A", "B"})]
    return "\n".join([*lines, "", *terminal.wrap_lines(_format_conclusion(diff), width)])


def format_markdown_diff(diff: dict[str, Any]) -> str:
    sides = "\n".join(f"- {side.upper()}: {markdown.escape_markup(format_caption(diff[side]))}" for side in "ab")
    parts = ["## Comparison", sides, *map(markdown.escape_markup, _format_conclusion(diff))]
    parts.append(markdown.format_table(("total", "A", "B", "change"), format_total_rows(diff)))
    for title, columns, row_count in _build_tables(diff):
        body = markdown.format_table(list(columns), zip(*columns.values(), strict=True))
        parts.append(markdown.format_collapsible_section(f"{title} ({row_count:,})", body))
    return "\n\n".join(parts) + "\n"


def _format_conclusion(diff: dict[str, Any]) -> list[str]:
    return [summarize_diff(diff), *(f"FAILED: {failure}" for failure in diff["failures"])]
