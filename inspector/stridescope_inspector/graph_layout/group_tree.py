"""The hierarchy in which a model is folded: repeated blocks, name scopes, and sections of the remaining nodes.

It is built once from the model's own ops. The nodes of later stages are assigned to it by origin, so that a group and
its folding persist across passes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from stridescope.document import NodeRecord
from stridescope.reports.blocks.description import find_common_prefix, format_scope
from stridescope.reports.blocks.detection import Block, BlockStructure, detect_blocks
from stridescope.reports.blocks.ordering import count_live_values
from stridescope.reports.layout import get_input_ports, is_constant
from stridescope_inspector.graph_layout.folding import MAX_OPEN_NODE_COUNT
from stridescope_inspector.graph_layout.records import GraphOutline, Group, GroupKind

type Scope = tuple[str, ...]

_MIN_SCOPE_SIZE = 3
_MAX_SCOPE_FRACTION = 0.9
_MAX_TERMINALS_PER_ROW = 6
_MIN_SPLIT_FRACTION = 1 / 12
"""A group with a larger share of the nodes is split into sections, so that some level of it fits any viewport."""


@dataclass(slots=True)
class _Item:
    """A group under construction or, if `kind` is None, one node."""

    start: int
    stop: int
    scope: Scope = ()
    kind: GroupKind | None = None
    label: str = ""
    children: list["_Item"] = field(default_factory=list)
    note: str = ""


class GroupTree:
    def __init__(self, nodes: Mapping[str, NodeRecord]) -> None:
        """`nodes` are those of one stage, in execution order."""
        structure = detect_blocks(nodes)
        leading, trailing, self._floating_ids = _classify_terminals(nodes, structure)
        outer_ids = {*leading, *trailing}
        inner_ids = [node_id for node_id in structure.order if node_id not in outer_ids]
        self._structure = BlockStructure(structure.blocks, (*leading, *inner_ids, *trailing))
        self._split_ports = {
            tensor["name"]: port
            for node in nodes.values()
            if len(node["outputs"]) > 1
            for port, tensor in enumerate(node["outputs"])
        }
        self.groups = _TreeBuilder(nodes, self._structure, range(len(leading), len(leading) + len(inner_ids))).groups
        self.outline = self.build_outline(nodes)
        """That of the tree's own stage."""

    def build_outline(self, nodes: Mapping[str, NodeRecord]) -> GraphOutline:
        """Return the outline of `nodes`, which are those of the tree's stage or of a later one."""
        indices: dict[str, int] = {}
        inputs, terminals, positions, split_ports = [], [], [], []
        # One loop, since reading a node's record again costs more than anything done with it.
        for node_id, node in nodes.items():
            if is_constant(node):
                continue
            index = indices[node_id] = len(indices)
            if node["ports"]:
                inputs.append(tuple([(indices[key], port) for key, port in get_input_ports(node) if key in indices]))
            else:
                inputs.append(tuple([(indices[key], 0) for key in node["inputs"] if key in indices]))
            if (position := self._structure.positions.get(node_id)) is None:
                position = self._structure.positions.get(self._structure.find_source_id(node) or "")
            if node["category"] == "io":
                terminals.append(index)
                position = None if node_id in self._floating_ids else position
            elif node["category"] == "movement" and len(outputs := node["outputs"]) == 1:
                split_ports += (
                    [(index, self._split_ports[name])] if (name := outputs[0]["name"]) in self._split_ports else []
                )
            positions.append(position)
        return GraphOutline(
            tuple(indices), tuple(inputs), frozenset(terminals), tuple(positions), self.groups, tuple(split_ports)
        )


def _classify_terminals(
    nodes: Mapping[str, NodeRecord], structure: BlockStructure
) -> tuple[list[str], list[str], set[str]]:
    """Return the inputs to draw above every group, the outputs to draw below, and the inputs to draw where first read.

    Terminals that exceed one row, as with a key-value cache, stay next to the nodes that they connect to.
    """
    terminals = [node for node in nodes.values() if node["category"] == "io"]
    inputs, outputs = ([node["id"] for node in terminals if bool(node["inputs"]) == flag] for flag in (False, True))
    if max(len(inputs), len(outputs)) <= _MAX_TERMINALS_PER_ROW:
        return inputs, outputs, set()
    locations = structure.locate_nodes(nodes)
    readers: dict[str, set[tuple[int, int] | None]] = {node_id: set() for node_id in inputs}
    for node in nodes.values():
        for input_id in readers.keys() & node["inputs"] if node["category"] != "shape" else ():
            readers[input_id].add(locations.get(node["id"]))
    rows = []
    for row in (inputs, outputs):
        if len(row) > _MAX_TERMINALS_PER_ROW:
            owners = [readers.get(node_id, {locations.get(node_id)}) for node_id in row]
            row = [node_id for node_id, owner in zip(row, owners, strict=True) if len(owner) > 1 or None in owner]
        rows.append(row if len(row) <= _MAX_TERMINALS_PER_ROW else [])
    return rows[0], rows[1], {node_id for node_id in inputs if readers[node_id]} - {*rows[0]}


class _TreeBuilder:
    def __init__(self, nodes: Mapping[str, NodeRecord], structure: BlockStructure, inner: range) -> None:
        self._positions, self._inner = structure.positions, inner
        ordered_nodes = [nodes[node_id] for node_id in structure.order]
        self._scopes = _fill_missing_scopes(_list_scopes(ordered_nodes))
        self._live_counts = count_live_values(
            [[self._positions[key] for key in node["inputs"] if key in self._positions] for node in ordered_nodes]
        )
        self._max_section_size = min(MAX_OPEN_NODE_COUNT, _MIN_SPLIT_FRACTION * len(inner))
        items, position = [], inner.start
        for block in map(self._build_block, structure.blocks):
            items += [*self._list_nodes(position, block.start), block]
            position = block.stop
        children = self._build_sections(self._group_by_scope([*items, *self._list_nodes(position, inner.stop)], 0))
        inputs, outputs = (
            [_Item(start, stop, (), "terminals", label)] if stop - start > 1 else []
            for start, stop, label in ((0, inner.start, "inputs"), (inner.stop, len(ordered_nodes), "outputs"))
        )
        self._groups: list[Group] = []
        self._flatten_item(_Item(0, len(ordered_nodes), (), "section", "", [*inputs, *children, *outputs]), -1)
        self.groups = tuple(self._groups)

    def _list_nodes(self, start: int, stop: int) -> list[_Item]:
        return [_Item(position, position + 1, self._scopes[position]) for position in range(start, stop)]

    def _build_block(self, block: Block) -> _Item:
        instances = []
        for instance in block.instances:
            positions = [self._positions.get(node_id, -1) for node_id in instance.node_ids]
            positions = [position for position in positions if position in self._inner]
            start, stop = positions[0], positions[-1] + 1
            scope = find_common_prefix(set(self._scopes[start:stop]))
            children = self._group_by_scope(self._list_nodes(start, stop), len(scope), stop - start)
            # A frame inside the instance must not repeat its title.
            children = [
                item
                for child in children
                for item in (child.children if child.kind and child.label == instance.label else [child])
            ]
            if stop - start > MAX_OPEN_NODE_COUNT:
                children = self._build_sections(children)
            instances.append(_Item(start, stop, scope, "instance", instance.label, children, instance.difference or ""))
        scope = find_common_prefix(instance.scope for instance in instances)
        scope_label = format_scope(scope, len(scope) - 1) if scope else ""
        return _Item(instances[0].start, instances[-1].stop, scope, "block", block.name, instances, scope_label)

    def _group_by_scope(self, items: list[_Item], depth: int, instance_size: int = 0) -> list[_Item]:
        """Group each run of `items` whose scopes agree at `depth`. `instance_size` is 0 outside of instances."""
        grouped_items = []
        for part, run in groupby(items, lambda item: item.scope[depth : depth + 1]):
            members = list(run)
            start, stop = members[0].start, members[-1].stop
            if not part or len(members) == 1 or stop - start < _MIN_SCOPE_SIZE:
                grouped_items += members
                continue
            scope = find_common_prefix({member.scope for member in members})
            children = self._group_by_scope(members, len(scope), instance_size)
            if stop - start > _MAX_SCOPE_FRACTION * (instance_size or len(self._inner)):
                grouped_items += children
                continue
            if not instance_size or stop - start > MAX_OPEN_NODE_COUNT:
                children = self._build_sections(children)
            grouped_items.append(_Item(start, stop, scope, "scope", format_scope(scope, depth), children))
        return grouped_items

    def _build_sections(self, items: list[_Item]) -> list[_Item]:
        """Make a section of each run of nodes between groups, and split long sequences."""
        if not any(item.kind for item in items):
            return self._split_items(items)
        sections = []
        for is_group, run in groupby(items, lambda item: item.kind is not None):
            members = list(run)
            sections += members if is_group else [self._create_section(members)]
        return self._split_items(sections)

    def _create_section(self, items: list[_Item]) -> _Item:
        if len(items) == 1:
            return items[0]
        return _Item(items[0].start, items[-1].stop, (), "section", "", self._split_items(items))

    def _split_items(self, items: list[_Item]) -> list[_Item]:
        """Split `items` around one that has most of their nodes, or else near the middle, where few values cross."""
        count = len(items)
        if count <= 3 or items[-1].stop - items[0].start <= self._max_section_size:
            return items
        main = max(range(count), key=lambda index: items[index].stop - items[index].start)
        if 2 * (items[main].stop - items[main].start) > items[-1].stop - items[0].start:
            return [self._create_section(part) for part in (items[:main], [items[main]], items[main + 1 :]) if part]
        cut = min(
            range(count // 4, count - count // 4 + 1),
            key=lambda index: (self._live_counts[items[index].start], abs(2 * index - count)),
        )
        return [self._create_section(items[:cut]), self._create_section(items[cut:])]

    def _flatten_item(self, item: _Item, parent: int) -> int:
        index = len(self._groups)
        group = Group(item.kind or "section", item.label, item.start, item.stop, parent, (), item.note)
        self._groups.append(group)
        if children := tuple(self._flatten_item(child, index) for child in item.children if child.kind):
            self._groups[index] = group._replace(children=children)
        return index


def _list_scopes(nodes: list[NodeRecord]) -> list[Scope | None]:
    """Exporters share shape computations between layers, so these take the scope of the next other node."""
    shape_ids: set[str] = set()
    drawn_ids = {node["id"] for node in nodes}
    for node in nodes:
        producers = drawn_ids.intersection(node["inputs"])
        if node["category"] == "shape" or (producers and producers <= shape_ids):
            shape_ids.add(node["id"])
    scopes: list[Scope | None] = []
    for node in reversed(nodes):
        scopes.append(scopes[-1] if scopes and node["id"] in shape_ids else tuple(node["scope"]) or None)
    return scopes[::-1]


def _fill_missing_scopes(scopes: Sequence[Scope | None]) -> list[Scope]:
    """Give each unscoped node the common scope prefix of the scoped nodes before and after it."""
    filled_scopes: list[Scope] = []
    for scope, run in groupby(scopes):
        count = len(list(run))
        next_scope = scopes[next_index] if (next_index := len(filled_scopes) + count) < len(scopes) else None
        neighbors = [filled_scopes[-1], next_scope] if filled_scopes and next_scope else []
        filled_scopes += [scope or find_common_prefix(neighbors)] * count
    return filled_scopes
