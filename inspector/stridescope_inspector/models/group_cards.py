"""The text of a frame or a collapsed card: the group's name and totals, and which instances of a block differ."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter, countOf, itemgetter

from stridescope.reports import formatting, totals
from stridescope.reports.layout import ReportNode
from stridescope_inspector.graph_layout.folding import list_ancestors
from stridescope_inspector.graph_layout.records import Group
from stridescope_inspector.models.cards import Card, has_mismatch, shorten_name
from stridescope_inspector.models.coloring import rank_category
from stridescope_inspector.models.scene import Scene
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.models.topology import Weight

DIFFERENCE_COLOR = "text"
_FAULT_BADGES = ("wrong", "cannot run")
_MAX_TITLE_LENGTH = 25
_MAX_SUBTITLE_LENGTH = 27
_MAX_LISTED_DIFFERENCES = 6
_MAX_DTYPE_SAMPLE_COUNT = 300


def build_group_card(box: int, scene: Scene, snapshot: Snapshot, members: list[ReportNode]) -> Card:
    group = scene.get_group(box)
    if group.kind == "terminals":
        names = [formatting.get_layer_name(node) for node in members]
        title = formatting.format_count(len(members), group.label.removesuffix("s"))
        return Card(title, subtitle=names[0], layout="".join(names[1:2]), note=_join_fitting(names[2:], 38))
    node_totals = totals.compute_totals(members if snapshot.run_record else ())
    weights = snapshot.topology.find_weights(scene.get_members(box))
    flops_text = totals.format_quantity(node_totals["flops"] or None, "FLOP")
    items = (
        formatting.format_count(len(members), "node"),
        f"⟨{formatting.format_bytes(weight_bytes)}⟩" if (weight_bytes := _sum_bytes(weights)) else "",
        flops_text and ("≥" if None in map(itemgetter("flops"), members) else "") + flops_text,
    )
    badge, badge_color = _choose_badge(members, snapshot, node_totals["copy_count"])
    card = Card(
        shorten_name(group.label),
        tag=_format_dtypes(members, weights),
        time=formatting.format_microseconds(node_totals["time_us"]),
        layout=" · ".join(filter(None, items)),
        badge=badge,
        badge_color=badge_color,
    )
    if group.kind == "instance":
        return _describe_instances(card, box, scene, snapshot)
    ops = _count_ops(members)
    counted_ops = [f"{count} {op}" for op, count in ops.items()]
    card = card._replace(subtitle=_join_fitting(counted_ops, _MAX_SUBTITLE_LENGTH))
    if group.label:
        return card._replace(subtitle="") if scene.is_frame[box] else card
    if labels := list(dict.fromkeys(shorten_name(named.label) for named in _list_named_groups(scene.tree, group))):
        return card._replace(title=f"{_join_fitting(labels, _MAX_TITLE_LENGTH - 5)} etc.")
    return card._replace(title=_join_fitting(list(ops), _MAX_TITLE_LENGTH), note=_format_name_range(members))


def describe_group(box: int, scene: Scene, snapshot: Snapshot, card: Card, instance: int | None) -> list[str]:
    """Return the lines of a tooltip, for the cell of the group at index `instance` or else for the whole box."""
    members_by_group = scene.split_members(box)
    differences = _find_differences(box, scene, snapshot)
    indices = list(members_by_group) if instance is None else [instance]
    member_ids = tuple(member for index in indices for member in members_by_group[index])
    members = snapshot.get_nodes(member_ids)
    path = [scene.tree[index] for index in list_ancestors(scene.tree, indices[0])[::-1]]
    title = card.title if instance is None else scene.tree[instance].label
    weight_bytes = _sum_bytes(snapshot.topology.find_weights(member_ids))
    marked = [f"≠ {scene.tree[index].label} {differences[index]}" for index in indices if index in differences]
    action = "collapse" if scene.is_frame[box] else "open"
    return [
        "/".join([*(group.label for group in path if group.kind in ("scope", "instance")), title]),
        "The block and its name are inferred from the graph's structure." if card.cell_colors else "",
        f"{formatting.format_count(len(members), 'node')}, {formatting.format_bytes(weight_bytes)} of weights",
        totals.format_totals(totals.compute_totals(members), totals.get_total_time_us(snapshot.run_record)),
        _join_fitting([f"{count} {op}" for op, count in _count_ops(members).items()], 80),
        *marked[:_MAX_LISTED_DIFFERENCES],
        f"Double-click to {action}" if instance is None else "Click to open this instance",
    ]


def _describe_instances(card: Card, box: int, scene: Scene, snapshot: Snapshot) -> Card:
    members_by_group, differences = scene.split_members(box), _find_differences(box, scene, snapshot)
    indices = list(members_by_group)
    first, last = scene.tree[indices[0]], scene.tree[indices[-1]]
    block = scene.tree[first.parent]
    if scene.is_frame[box]:
        position = f"{block.label}, {block.children.index(indices[0]) + 1} of {len(block.children)}"
        title, subtitle = (position, "") if first.label.startswith("#") else (first.label, position)
        return card._replace(title=title, subtitle=subtitle, difference=first.note and f"≠ {first.note}")
    subtitle = _format_label_range(first.label, last.label)
    if first.label.startswith("#") and len(indices) == len(block.children):
        ops = _count_ops(snapshot.get_nodes(members_by_group[indices[len(indices) // 2]]))
        subtitle = _join_fitting(list(ops), _MAX_SUBTITLE_LENGTH) or subtitle
    elif block.note and len(f"{block.note}/{subtitle}") <= _MAX_SUBTITLE_LENGTH and block.note not in subtitle:
        subtitle = f"{block.note}/{subtitle}"

    def choose_cell_color(index: int) -> str:
        nodes = snapshot.get_nodes(members_by_group[index] if card.badge in _FAULT_BADGES else ())
        has_fault = any(node["problem"] or has_mismatch(node, snapshot) for node in nodes)
        return "red" if has_fault else DIFFERENCE_COLOR if index in differences else ""

    return card._replace(
        title=f"{block.label} ×{len(indices)}",
        subtitle=subtitle,
        difference=f"≠ {len(differences)}" if differences else "",
        cell_colors=tuple(map(choose_cell_color, indices)),
    )


def _find_differences(box: int, scene: Scene, snapshot: Snapshot) -> dict[int, str]:
    """Return how instances differ in the file or else, by their copies and host nodes, in this plan."""
    if scene.get_group(box).kind != "instance":
        return {}
    members_by_group = scene.split_members(box)
    differences = {index: scene.tree[index].note for index in members_by_group if scene.tree[index].note}
    nodes = [snapshot.get_nodes(members) for members in members_by_group.values()] if snapshot.run_record else []
    for key, value, nouns in (("copies", True, ("copy", "copies")), ("runs_on", "host", ("host node",))):
        counts = [countOf(map(itemgetter(key), members), value) for members in nodes]
        if counts and 2 * counts.count(typical := Counter(counts).most_common(1)[0][0]) > len(counts):
            for index, count in zip(members_by_group, counts, strict=True):
                if count != typical:
                    differences.setdefault(index, f"has {formatting.format_count(count, *nouns)}, not {typical}")
    return differences


def _format_label_range(first: str, last: str) -> str:
    stem = first.rstrip("0123456789")
    if first == last:
        return first
    return f"{first}–{last[len(stem) :]}" if stem == last.rstrip("0123456789") else f"{first} – {last}"


def _format_name_range(members: list[ReportNode]) -> str:
    """Return the names of the first and last nodes, or nothing if they are too long for a card."""
    first, last = (shorten_name(formatting.get_layer_name(node)) for node in (members[0], members[-1]))
    return text if first != last and len(text := f"{first} – {last}") <= _MAX_SUBTITLE_LENGTH else ""


def _list_named_groups(tree: Sequence[Group], section: Group) -> list[Group]:
    """Return the outermost named groups in `section`, largest first."""
    children = (tree[index] for index in section.children)
    groups = [group for child in children for group in ([child] if child.label else _list_named_groups(tree, child))]
    return sorted(groups, key=lambda group: group.start - group.stop)


def _count_ops(members: list[ReportNode]) -> dict[str, int]:
    """Return the count of each op, starting with those that characterize a layer."""
    counts = Counter(map(itemgetter("op", "category"), members))
    ranked_counts = sorted(counts.items(), key=lambda item: (rank_category(item[0][1]), -item[1]))
    return {op: count for (op, _), count in ranked_counts}


def _sum_bytes(weights: set[Weight]) -> int:
    return sum(map(attrgetter("bytes"), weights))


def _format_dtypes(members: list[ReportNode], weights: set[Weight]) -> str:
    """Return the dtype of most output bytes of the leading members and, if it differs, that of most weight bytes."""
    output_sizes, weight_sizes = Counter[str | None](), Counter[str | None]()
    for node in members[:_MAX_DTYPE_SAMPLE_COUNT]:
        for tensor in node["outputs"]:
            output_sizes[tensor["dtype"]] += tensor["bytes"] or 1
    for (dtype, size), count in Counter(map(attrgetter("dtype", "bytes"), weights)).items():
        weight_sizes[dtype] += size * count
    dtypes = (
        max(sorted(filter(None, sizes)), key=sizes.__getitem__, default="") for sizes in (output_sizes, weight_sizes)
    )
    return ", ".join(dict.fromkeys(filter(None, dtypes)))


def _choose_badge(members: list[ReportNode], snapshot: Snapshot, copy_count: int) -> tuple[str, str]:
    if snapshot.node_errors and any(has_mismatch(node, snapshot) for node in members):
        return "wrong", "red"
    if any(map(itemgetter("problem"), members)):
        return "cannot run", "red"
    if copy_count:
        return formatting.format_count(copy_count, "copy", "copies"), "red"
    host_count = countOf(map(itemgetter("runs_on"), members), "host")
    return f"{host_count:,} host" if host_count else "", "orange"


def _join_fitting(items: list[str], max_length: int) -> str:
    """Join as many of `items` as fit `max_length` characters, and at least one."""
    count = min(len(items), 1)
    while count < len(items) and len(", ".join(items[: count + 1])) <= max_length:
        count += 1
    return ", ".join(items[:count])
