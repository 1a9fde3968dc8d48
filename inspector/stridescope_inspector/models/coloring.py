"""Color schemes for cards. Colors are symbolic names, which each theme maps to RGB values."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple

from stridescope.debug.formatting import format_error
from stridescope.reports import formatting
from stridescope.reports.accuracy.tables import format_db
from stridescope.reports.columns import sum_output_bytes
from stridescope.reports.layout import ReportNode, is_constant
from stridescope_inspector.models.snapshot import Snapshot

CATEGORY_COLORS: dict[str, str] = {
    "io": "slate", "convolution": "blue", "matrix": "indigo", "pool": "teal", "normalise": "green",
    "elementwise": "olive", "lookup": "pink", "movement": "orange", "shape": "gray", "constant": "gray",
    "host": "red", "control": "slate", "unknown": "red",
}  # fmt: skip
VERDICT_COLORS = {"yes": "green", "at-run-time": "blue", "no": "red", "unknown": "orange", "": "gray"}
_CATEGORY_RANKS = {
    name: rank
    for rank, name in enumerate(
        (
            "unknown",
            "convolution",
            "matrix",
            "control",
            "host",
            "lookup",
            "pool",
            "normalise",
            "elementwise",
            "movement",
        )
    )
}
_SERIES_COLORS = ("blue", "orange", "green", "pink", "teal", "indigo", "olive", "red")
_HEAT_FRACTIONS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)
_ERROR_FACTORS = (0.1, 1, 30)
_SQNR_THRESHOLDS_DB = (10, 20, 30, 40)
_SQNR_COLORS = ("heat4", "heat3", "heat1", "heat0", "green")
_ERROR_COLORS = ("green", "heat0", "heat2", "heat4")


class ColorScheme(NamedTuple):
    get_node_color: Callable[[ReportNode], str]
    legend: list[tuple[str, str]]
    """Pairs of color name and label."""
    get_group_color: Callable[[list[ReportNode]], str] | None = None
    format_metric: Callable[[ReportNode], str] = lambda node: formatting.format_microseconds(node["time_us"])
    """Formats the number that is shown on a card."""

    def choose_group_color(self, members: list[ReportNode]) -> str:
        """The default is the most common color of `members` other than gray."""
        if self.get_group_color:
            return self.get_group_color(members)
        counts = Counter(map(self.get_node_color, members))
        return max(counts, key=lambda color: (color != "gray", counts[color]))


def rank_category(category: str) -> int:
    """Return 0 for the category that characterizes a group of nodes the most."""
    return _CATEGORY_RANKS.get(category, len(_CATEGORY_RANKS))


def build_category_legend(categories: Collection[str]) -> list[tuple[str, str]]:
    return [(color, formatting.format_category(name)) for name, color in CATEGORY_COLORS.items() if name in categories]


def build_category_scheme(snapshot: Snapshot) -> ColorScheme:
    categories = snapshot.topology.categories
    return ColorScheme(
        lambda node: CATEGORY_COLORS[node["category"]],
        build_category_legend(categories),
        lambda members: CATEGORY_COLORS[min(sorted(set(map(itemgetter("category"), members))), key=rank_category)],
    )


def build_time_scheme(snapshot: Snapshot) -> ColorScheme:
    return _build_heat_scheme(snapshot, lambda node: node["time_us"] or 0, formatting.format_microseconds, "no time")


def build_bytes_scheme(snapshot: Snapshot) -> ColorScheme:
    return _build_heat_scheme(snapshot, sum_output_bytes, formatting.format_bytes, "no size")


def build_format_scheme(snapshot: Snapshot) -> ColorScheme:
    def get_format(node: ReportNode) -> str | None:
        tensor = snapshot.get_primary_tensor(node)
        return tensor["format"] if tensor else None

    counts = Counter(get_format(node) for node in snapshot.nodes.values() if not is_constant(node))
    names = [name for name, _ in counts.most_common() if name]
    colors: dict[str | None, str] = dict(zip(names, _SERIES_COLORS, strict=False))
    legend = [(color, str(name)) for name, color in colors.items()]
    if len(counts) > len(colors):
        legend.append(("gray", "other" if names else "not selected yet"))
    return ColorScheme(lambda node: colors.get(get_format(node), "gray"), legend)


def build_verdict_scheme(snapshot: Snapshot) -> ColorScheme:
    has_unknown = any(
        formatting.get_effective_verdict(node["in_place"]) == "unknown" for node in snapshot.nodes.values()
    )
    legend = [
        (color, formatting.VERDICT_LABELS.get(verdict, "not applicable"))
        for verdict, color in VERDICT_COLORS.items()
        if verdict != "unknown" or has_unknown
    ]

    def get_color(*nodes: ReportNode) -> str:
        """A group has the color of its worst verdict."""
        verdicts = {formatting.get_effective_verdict(node["in_place"]) for node in nodes}
        return VERDICT_COLORS[min(verdicts, key=("no", "unknown", "at-run-time", "yes", "").index)]

    return ColorScheme(get_color, legend, lambda members: get_color(*members))


def build_error_scheme(kind: Literal["own", "accumulated"], snapshot: Snapshot) -> ColorScheme:
    if snapshot.verification is None:
        return ColorScheme(lambda node: "gray", [("gray", "not verified (F12)")])
    tolerance = snapshot.verification["tolerance"]
    thresholds = [tolerance * factor for factor in _ERROR_FACTORS]

    def get_error(node: ReportNode) -> float | None:
        return snapshot.node_errors[node["id"]][kind] if node["id"] in snapshot.node_errors else None

    def get_color(*nodes: ReportNode) -> str:
        errors = [error for error in map(get_error, nodes) if error is not None]
        return _ERROR_COLORS[bisect(thresholds, max(errors))] if errors else "gray"

    labels = [*(f"< {limit:.0e}" for limit in thresholds), f"≥ {thresholds[-1]:.0e}"]
    legend = [("gray", "not compared"), *zip(_ERROR_COLORS, labels, strict=True)]
    return ColorScheme(
        get_color, legend, lambda members: get_color(*members), lambda node: format_error(get_error(node))
    )


def build_sqnr_scheme(field: Literal["sqnr_db", "local_sqnr_db"], snapshot: Snapshot) -> ColorScheme:
    if (index := snapshot.accuracy) is None:
        return ColorScheme(lambda node: "gray", [("gray", "not compared (see the Accuracy tab)")])

    def get_sqnr(node: ReportNode) -> float | None:
        return getattr(index.get_errors(node), field)

    def get_color(*nodes: ReportNode) -> str:
        values = [value for value in map(get_sqnr, nodes) if value is not None]
        return _SQNR_COLORS[bisect(_SQNR_THRESHOLDS_DB, min(values))] if values else "gray"

    labels = [*(f"< {limit} dB" for limit in _SQNR_THRESHOLDS_DB), f"≥ {_SQNR_THRESHOLDS_DB[-1]} dB"]
    legend = [*zip(_SQNR_COLORS, labels, strict=True), ("gray", "not compared" if field == "sqnr_db" else "unchanged")]
    return ColorScheme(
        get_color,
        legend,
        lambda members: get_color(*members),
        lambda node: "" if (value := get_sqnr(node)) is None else format_db(value),
    )


def _build_heat_scheme(
    snapshot: Snapshot, get_value: Callable[[ReportNode], float], format_value: Callable[[float], str], zero_label: str
) -> ColorScheme:
    max_value = max((get_value(node) for node in snapshot.nodes.values() if not is_constant(node)), default=0)
    thresholds = [max_value * fraction for fraction in _HEAT_FRACTIONS]

    def get_color(value: float) -> str:
        return f"heat{bisect(thresholds, value)}" if value else "gray"

    labels = (
        [*(f"< {format_value(limit)}" for limit in thresholds), f"≥ {format_value(thresholds[-1])}"]
        if max_value
        else []
    )
    legend = [("gray", zero_label), *((f"heat{level}", label) for level, label in enumerate(labels))]
    return ColorScheme(
        lambda node: get_color(get_value(node)), legend, lambda members: get_color(sum(map(get_value, members)))
    )


COLOR_MODES: dict[str, Callable[[Snapshot], ColorScheme]] = {
    "Op category": build_category_scheme,
    "Time": build_time_scheme,
    "Format": build_format_scheme,
    "In-place verdict": build_verdict_scheme,
    "Bytes": build_bytes_scheme,
    "Own error": partial(build_error_scheme, "own"),
    "Accumulated error": partial(build_error_scheme, "accumulated"),
    "Local SQNR": partial(build_sqnr_scheme, "local_sqnr_db"),
    "Accumulated SQNR": partial(build_sqnr_scheme, "sqnr_db"),
}
