"""The columns of the side-by-side table, shared by the terminal, Markdown and the window."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from stridescope.reports import formatting
from stridescope.reports.columns import Column
from stridescope.reports.comparison.alignment import AlignedNode, AlignedRow, AlignedSide

type SideKey = Literal["a", "b"]

DIFFERENCE_TITLE = "B - A"
UNRELATED_SIDES_MESSAGE = "The two sides have no layer name in common; are they of the same model?"
SIDE_KEYS: tuple[SideKey, SideKey] = ("a", "b")
_MAX_SOURCE_OP_COUNT = 4
_OTHER_SIDES: dict[SideKey, SideKey] = {"a": "b", "b": "a"}


def format_side_ops(side: AlignedSide) -> str:
    """Return the side's nodes, as in "Conv, QuickGelu(Sigmoid+Mul)". Equal ones are counted."""
    counts = Counter(map(_format_node, side["nodes"]))
    return ", ".join(f"{count} × {label}" if count > 1 else label for label, count in counts.items()) or "no node"


def _format_node(node: AlignedNode) -> str:
    source_ops = [op.rpartition(".")[2] for op in node["source_ops"]]
    if len(source_ops) > _MAX_SOURCE_OP_COUNT:
        return f"{node['op']}({len(source_ops)} ops)"
    if len(source_ops) < 2:
        return node["op"]
    return "+".join(source_ops) if source_ops[0] == node["op"] else f"{node['op']}({'+'.join(source_ops)})"


def format_side_layout(row: AlignedRow, key: SideKey) -> str:
    """Return the formats that the side's nodes write, in order, with the dtypes if the row has several."""
    nodes = row[key]["nodes"]
    dtypes, other_dtypes = (
        {dtype for node in row[side]["nodes"] for dtype in node["dtypes"] if dtype} for side in (key, _OTHER_SIDES[key])
    )
    shows_dtype = len(dtypes) > 1 or bool(other_dtypes and dtypes != other_dtypes)
    labels = (
        " ".join(filter(None, (dtype if shows_dtype else None, format_name or "unknown")))
        for node in nodes
        for dtype, format_name in zip(node["dtypes"], node["formats"], strict=True)
    )
    return " → ".join(dict.fromkeys(labels))


def format_side_copies(side: AlignedSide) -> str:
    return "unknown" if side["copy_count"] is None else str(side["copy_count"] or "")


def format_side_time(side: AlignedSide) -> str:
    return "unknown" if side["time_us"] is None else formatting.format_microseconds(side["time_us"] or None) or "0"


def is_within_spread(row: AlignedRow) -> bool:
    return abs(row["difference_us"] or 0) <= (row["a"]["spread_us"] or 0) + (row["b"]["spread_us"] or 0)


def format_difference(row: AlignedRow) -> str:
    """Return B's time minus A's. A leading "~" marks a difference within the sum of the interquartile ranges."""
    if not (difference_us := row["difference_us"]):
        return ""
    sign = "+" if difference_us > 0 else "-"
    return f"{'~ ' if is_within_spread(row) else ''}{sign}{formatting.format_microseconds(abs(difference_us))}"


def summarize_alignment(rows: Sequence[AlignedRow]) -> str:
    """Return the counts and totals of `rows`, without a final period."""
    shared_count = sum(bool(row["a"]["nodes"] and row["b"]["nodes"]) for row in rows)
    sentences = [f"{shared_count:,} of {formatting.format_count(len(rows), 'row')} with nodes on both sides"]
    differences = [row["difference_us"] for row in rows if row["difference_us"] and not is_within_spread(row)]
    for label, sign in (("faster", -1), ("slower", 1)):
        if values := [sign * value for value in differences if sign * value > 0]:
            sentences.append(f"B is {label} in {len(values):,}, by {formatting.format_microseconds(sum(values))}")
    if any(row["difference_us"] and is_within_spread(row) for row in rows):
        sentences.append("Differences marked ~ are within the IQRs")
    return ". ".join(sentences)


def has_shared_rows(rows: Sequence[AlignedRow]) -> bool:
    return any(row["a"]["nodes"] and row["b"]["nodes"] for row in rows)


def format_stacked_columns(rows: Sequence[AlignedRow]) -> dict[str, list[str]]:
    """Return the cells by column title with a line for each side, for a terminal that is too narrow for both."""
    columns = {"layer": [cell for row in rows for cell in (row["name"], "")]}
    columns[DIFFERENCE_TITLE] = [cell for row in rows for cell in (format_difference(row), "")]
    columns[""] = ["A", "B"] * len(rows)
    for pair in zip(*map(_build_side_columns, SIDE_KEYS), strict=True):
        columns[pair[0].title.removeprefix("A ")] = [column.format_cell(row) for row in rows for column in pair]
    return columns


def _build_side_columns(key: SideKey) -> list[Column[AlignedRow]]:
    title = key.upper()
    return [
        Column(f"{title} ops", lambda row: format_side_ops(row[key])),
        Column(f"{title} layout", lambda row: format_side_layout(row, key)),
        Column(
            f"{title} copies",
            lambda row: format_side_copies(row[key]),
            lambda row: row[key]["copy_count"] or 0,
            is_numeric=True,
        ),
        Column(
            f"{title} time",
            lambda row: format_side_time(row[key]),
            lambda row: row[key]["time_us"] or 0,
            is_numeric=True,
        ),
    ]


ALIGNMENT_COLUMNS: tuple[Column[AlignedRow], ...] = (
    Column("layer", lambda row: row["name"]),
    Column(DIFFERENCE_TITLE, format_difference, lambda row: abs(row["difference_us"] or 0), is_numeric=True),
    *_build_side_columns("a"),
    *_build_side_columns("b"),
)
