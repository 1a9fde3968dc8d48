"""Differences between two stages, per node and per field."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from stridescope.document import NodeRecord
from stridescope.reports import formatting
from stridescope.reports.formatting import label_attributes
from stridescope.reports.layout import is_constant

type NodeChangeKind = Literal["added", "removed", "changed"]
type ChangeLookup = Callable[[str], NodeChangeKind | None]

_TENSOR_FIELDS = (
    "dtype",
    "format",
    "phase",
    "halo_lower",
    "halo_upper",
    "dynamic_padding",
    "strides",
    "offset",
    "buffer",
)


class StageDiffRow(NamedTuple):
    node: str
    name: str
    op: str
    change: NodeChangeKind
    field: str
    before: str
    after: str


def format_fields(node: NodeRecord) -> dict[str, str]:
    """Format every field that a pass can change."""
    in_place = node["in_place"]
    fields = {
        "op": node["op"],
        "inputs": ", ".join(node["inputs"]),
        "ports": ", ".join(map(str, node["ports"])),
        "fused": " + ".join(node["fused"]),
        "origin": ", ".join(node["origin"]),
        **{f"attr {name}": value for name, value in label_attributes(node).items()},
        "in place": f"{in_place['planned']}  {in_place['rule']}" if in_place else "",
        "reason": in_place["reason"] if in_place else "",
        "runs on": node["runs_on"] or "",
        "kernel": node["kernel"] or "",
        "problem": node["problem"] or "",
    }
    for port, tensor in enumerate(node["outputs"]):
        prefix = f"output {port} " if port else ""
        fields[f"{prefix}shape"] = formatting.format_shape(tensor["shape"])
        fields[f"{prefix}padding"] = formatting.format_padding(tensor)
        for name in _TENSOR_FIELDS:
            value = tensor.get(name)
            is_blank = value is None or (isinstance(value, list) and not any(value))
            fields[prefix + name.replace("_", " ")] = "" if is_blank else formatting.format_value(value)
    return fields


def find_changed_fields(before: NodeRecord, after: NodeRecord) -> list[tuple[str, str, str]]:
    old, new = format_fields(before), format_fields(after)
    rows = ((name, old.get(name, ""), new.get(name, "")) for name in old | new)
    return [row for row in rows if row[1] != row[2]]


class StageDiff:
    def __init__(self, before: Mapping[str, NodeRecord], after: Mapping[str, NodeRecord]) -> None:
        self.before, self.after = before, after

    def get_change(self, node_id: str) -> NodeChangeKind | None:
        old, new = self.before.get(node_id), self.after.get(node_id)
        if old is new or old == new:
            return None
        return "added" if old is None else "removed" if new is None else "changed"

    @cached_property
    def rows(self) -> list[StageDiffRow]:
        rows = []
        # Constants are sorted last, since they outnumber the ops.
        nodes = sorted({**self.before, **self.after}.values(), key=is_constant)
        for node in nodes:
            node_id, name = node["id"], formatting.get_layer_name(node)
            match change := self.get_change(node_id):
                case "changed":
                    rows += [
                        StageDiffRow(node_id, name, node["op"], change, *row)
                        for row in find_changed_fields(self.before[node_id], node)
                    ]
                case "added":
                    rows.append(StageDiffRow(node_id, name, node["op"], change, "", "", formatting.format_op(node)))
                case "removed":
                    rows.append(StageDiffRow(node_id, name, node["op"], change, "", formatting.format_op(node), ""))
        return rows
