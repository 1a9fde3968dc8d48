"""Two graphs whose nodes are paired, and the fields in which the pairs differ."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal

from stridescope.document import NodeRecord
from stridescope.reports import formatting
from stridescope.reports.comparison.matching import (
    NodesById,
    format_weights,
    get_activation_producers,
    match_by_structure,
)
from stridescope.reports.layout import is_constant

type ComparisonLevel = Literal["model", "plan"]
type ChangeKind = Literal["added", "removed", "changed"]
type DiffEntry = dict[str, Any]
type FieldExtractor = Callable[[NodeRecord, NodesById], dict[str, str]]


def extract_model_fields(node: NodeRecord, nodes: NodesById) -> dict[str, str]:
    attributes = {f"attr {name}": value for name, value in node["attributes"].items()}
    return {"op": node["op"], **attributes, "weights": format_weights(node, nodes)}


def extract_cross_engine_fields(
    translate_format_name: Callable[[str], str], node: NodeRecord, nodes: NodesById
) -> dict[str, str]:
    """Return the fields that are comparable between engines.

    Formats below rank 4 are omitted, because OpenVINO extends those tensors to four axes.
    """
    is_movement = node["category"] == "movement"
    names = [tensor["format"] or "" for tensor in node["outputs"] if len(tensor["shape"] or ()) >= 4]
    # Duplicates are dropped, because another engine's Split has several outputs where a crop has one.
    formats = "; ".join(dict.fromkeys(map(translate_format_name, names)))
    fields = {"format": formats, "in place": formatting.get_effective_verdict(node["in_place"]) if is_movement else ""}
    return {name: value for name, value in fields.items() if value not in ("", "unknown")}


def extract_plan_fields(node: NodeRecord, nodes: NodesById) -> dict[str, str]:
    tensors = node["outputs"]
    return {
        "op": formatting.format_op(node),
        **{f"attr {name}": value for name, value in node["attributes"].items()},
        "dtype": "; ".join(tensor["dtype"] or "" for tensor in tensors),
        "shape": "; ".join(formatting.format_shape(tensor["shape"]) for tensor in tensors),
        "format": "; ".join(tensor["format"] or "" for tensor in tensors),
        "padding": "; ".join(map(formatting.format_padding, tensors)),
        "in place": formatting.get_effective_verdict(node["in_place"]),
        "kernel": formatting.format_kernel(node),
    }


class GraphPairing:
    """Two redacted graphs, and the correspondence between their nodes."""

    def __init__(
        self,
        level: ComparisonLevel,
        graphs: tuple[NodesById, NodesById],
        pairs: dict[str, str],
        extract_fields: FieldExtractor,
        *,
        unredacted_graphs: tuple[NodesById, NodesById] | None = None,
        shows_parameters: bool = False,
        skips_missing_fields: bool = False,
    ) -> None:
        """Pair two graphs.

        Args:
            level: Whether the graphs are imported models or final plans.
            graphs: The nodes of A and of B.
            pairs: Ids in B by id in A.
            extract_fields: Returns the fields of a node that are compared.
            unredacted_graphs: The same graphs with their parameters, which are compared too.
            shows_parameters: Whether the entries contain the values of parameters that differ.
            skips_missing_fields: Whether a field that only one node has is ignored, and not reported as a difference.
        """
        self.level = level
        self.a, self.b = graphs
        self.a_to_b = pairs
        self.b_to_a = {b_id: a_id for a_id, b_id in pairs.items()}
        self._extract_fields = extract_fields
        self._unredacted_graphs = unredacted_graphs or graphs
        self._shows_parameters = shows_parameters
        self._skips_missing_fields = skips_missing_fields

    @cached_property
    def entries(self) -> list[DiffEntry]:
        entries = [
            self._make_entry("removed", node_id, None, {})
            for node_id, node in self.a.items()
            if node_id not in self.a_to_b and not is_constant(node)
        ]
        for node_id, node in self.b.items():
            if (a_id := self.b_to_a.get(node_id)) is None:
                if not is_constant(node):
                    entries.append(self._make_entry("added", None, node_id, {}))
            elif fields := self._compare_fields(a_id, node_id):
                entries.append(self._make_entry("changed", a_id, node_id, fields))
        return entries

    def _make_entry(
        self, change: ChangeKind, a_id: str | None, b_id: str | None, fields: dict[str, list[str]]
    ) -> DiffEntry:
        node = self.a[a_id or ""] if b_id is None else self.b[b_id]
        description = {"op": formatting.format_op(node), "name": node["name"], "fields": fields}
        return {"level": self.level, "change": change, "a": a_id, "b": b_id, **description}

    def _compare_fields(self, a_id: str, b_id: str) -> dict[str, list[str]]:
        old, new = self._extract_fields(self.a[a_id], self.a), self._extract_fields(self.b[b_id], self.b)
        names = [name for name in old if name in new] if self._skips_missing_fields else old | new
        fields = {name: [old.get(name, ""), new.get(name, "")] for name in names}
        if self.level == "model":
            a_producers = _find_paired_producers(a_id, self.a, self.a_to_b)
            b_producers = _find_paired_producers(b_id, self.b, self.b_to_a)
            if [(self.a_to_b.get(node_id), port) for node_id, port in a_producers] != b_producers:
                fields["inputs"] = [
                    ", ".join(
                        f"{side} {node_id}:{port}" if port else f"{side} {node_id}" for node_id, port in producers
                    )
                    for side, producers in (("A", a_producers), ("B", b_producers))
                ]
        differences = {name: values for name, values in fields.items() if values[0] != values[1]}
        return differences | self._compare_parameters(a_id, b_id, fields)

    def _compare_parameters(self, a_id: str, b_id: str, fields: dict[str, list[str]]) -> dict[str, list[str]]:
        """Return the fields that differ in a parameter which both sides have."""
        a, b = self._unredacted_graphs
        old, new = self._extract_fields(a[a_id], a), self._extract_fields(b[b_id], b)
        differences = {}
        for name, (redacted_old, redacted_new) in fields.items():
            if old.get(name, redacted_old) == redacted_old or new.get(name, redacted_new) == redacted_new:
                continue
            if old[name] != new[name] and self._shows_parameters:
                differences[name] = [old[name], new[name]]
            elif old[name] != new[name] and redacted_old == redacted_new:
                differences[name] = [redacted_old, f"{redacted_new} (another value)"]
        return differences


def pair_models(
    a: NodesById,
    b: NodesById,
    unredacted_graphs: tuple[NodesById, NodesById] | None = None,
    shows_parameters: bool = False,
) -> GraphPairing:
    """Pair two imported graphs by structure. The other parameters are those of `GraphPairing`."""
    pairs = match_by_structure(a, b)
    return GraphPairing(
        "model",
        (a, b),
        pairs,
        extract_model_fields,
        unredacted_graphs=unredacted_graphs,
        shows_parameters=shows_parameters,
    )


def _find_paired_producers(node_id: str, nodes: NodesById, paired: Mapping[str, str]) -> list[tuple[str, int]]:
    """Return the producers, skipping unpaired nodes so that an insertion is one difference and not two."""
    paired_producers = []
    for source, port in get_activation_producers(nodes[node_id], nodes):
        while source not in paired and (upstream := get_activation_producers(nodes[source], nodes)):
            source, port = upstream[0]
        if source in paired:
            paired_producers.append((source, port))
    return paired_producers
