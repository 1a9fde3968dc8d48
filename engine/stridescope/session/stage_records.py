"""Conversion of nodes and stages to document records."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter

from stridescope.document import (
    DecisionRecord,
    InPlaceRecord,
    NodeRecord,
    ObjectionRecord,
    RunsOn,
    Size,
    StageRecord,
    TensorRecord,
)
from stridescope.ir.decisions import InPlaceVerdict
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import TensorType
from stridescope.ops.base import Output
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.host import ReferenceCall
from stridescope.passes.stage import REFERENCE_KERNEL, Stage

_KERNEL_PASS_NAME = "select-kernels"
_PLACEMENT_FIELDS = ("layout", "alias", "in_place", "kernel")
_get_placement = attrgetter(*_PLACEMENT_FIELDS)
_get_computation = attrgetter(*({field.name for field in fields(Node)} - {*_PLACEMENT_FIELDS, "lifetime"}))


def serialize_dims(sizes: Iterable[Dim]) -> list[Size]:
    return [size if isinstance(size, int) else str(size) for size in sizes]


@lru_cache(maxsize=1 << 12)
def _build_tensor_template(
    type: TensorType | None, layout: Layout | None, dynamic_axes: frozenset[int]
) -> TensorRecord:
    padding = layout and layout.padding
    is_ranked = type is not None and type.is_ranked
    return TensorRecord(
        name="",
        dtype=type and type.dtype,
        shape=serialize_dims(type.shape) if type and is_ranked else None,
        format=layout and layout.format.name,
        blocks=list(map(list, layout.format.blocks)) if layout else [],
        phase=layout and serialize_dims(layout.phase),
        pad_lower=padding and serialize_dims(padding[0]),
        pad_upper=padding and serialize_dims(padding[1]),
        halo_lower=layout and list(layout.halo_lower),
        halo_upper=layout and list(layout.halo_upper),
        dynamic_padding=layout and [axis in dynamic_axes for axis in range(layout.rank)],
        strides=layout and serialize_dims(layout.strides),
        offset=layout and serialize_dims([layout.offset])[0],
        buffer=None,
        bytes=type.byte_count if type and is_ranked and isinstance(type.byte_count, int) else None,
    )


def build_tensor_records(node: Node, owner_id: str, bound_layout: Layout | None = None) -> list[TensorRecord]:
    """Return a record for each output of `node`. `bound_layout` is its layout at the sizes of a run."""
    if isinstance(node.op, Output):
        return []
    types: Iterable[TensorType | None] = (
        [node.type.with_shape(bound_layout.shape)]
        if bound_layout
        else node.types or [None] * max(len(node.tensor_names), 1)
    )
    records, dynamic_axes = [], node.layout.dynamic_axes if node.layout else frozenset[int]()
    for port, type in enumerate(types):
        record = _build_tensor_template(type, bound_layout or node.layout, dynamic_axes).copy()
        record["name"] = node.tensor_names[port] if port < len(node.tensor_names) else node.id
        record["buffer"] = owner_id if node.layout else None
        if node.quantization:
            record["quantization"] = node.quantization
        if node.layout and node.layout.halo_value:
            record["halo_is_zero_point"] = True
        records.append(record)
    return records


def build_in_place_record(verdict: InPlaceVerdict | None, sizes: SymbolBindings | None = None) -> InPlaceRecord | None:
    """With `sizes`, the record has the rule and reason that decided the run at those sizes."""
    if verdict is None:
        return None
    violations = [violation for violation in verdict.violations if sizes is None or sizes(violation.condition)]
    actual = bool(sizes(verdict.condition)) if sizes else None
    decisive = violations[0] if verdict.planned == "at-run-time" and actual is False else verdict
    record = InPlaceRecord(
        planned=verdict.planned,
        actual=actual,
        rule=decisive.rule,
        reason=decisive.reason,
        blamed=list(decisive.blamed),
        checked=list(verdict.checked_rules),
        objections=[
            ObjectionRecord(
                rule=violation.rule,
                reason=violation.reason if sizes or violation.condition == 1 else f"At some shapes: {violation.reason}",
                blamed=list(violation.blamed),
            )
            for violation in violations
        ],
    )
    if verdict.waived_rules:
        record["waived"] = list(verdict.waived_rules)
    return record


def get_execution_target(node: Node) -> RunsOn:
    return "nothing" if node.kernel is None else "host" if node.kernel == REFERENCE_KERNEL else "device"


def build_node_record(node: Node, owner_id: str, has_kernels: bool) -> NodeRecord:
    attributes = node.op.format_attributes()
    computed = node.op.node if isinstance(node.op, ReferenceCall) else node
    fused = computed.op.formula.titles[1:] if isinstance(computed.op, Elementwise) else []
    if computed.epilogue:
        attributes["epilogue"] = str(computed.epilogue)
        fused += computed.epilogue.titles
    return NodeRecord(
        id=node.id,
        name=node.name,
        op=node.op.title,
        category="unknown" if node.error else node.op.category,
        origin=list(node.origin),
        scope=list(node.scope),
        inputs=list(node.inputs),
        ports=list(node.ports),
        attributes=attributes,
        fused=fused,
        runs_on=get_execution_target(node) if has_kernels else None,
        kernel=node.kernel,
        in_place=build_in_place_record(node.in_place),
        outputs=build_tensor_records(node, owner_id),
        problem=node.error,
    )


class StageRecorder:
    """Encodes each stage as its difference from the previous one."""

    def __init__(self, previous: "StageRecorder | None" = None) -> None:
        """The records of `previous` are reused for the leading stages that both recorders receive."""
        self._graph = Graph({})
        self._owners: dict[str, str] | None = {}
        self._records: dict[str, NodeRecord] = {}
        self._has_kernels = False
        self._history: list[tuple[Stage, StageRecord]] = []
        self._previous_history = previous._history if previous else []

    def record_stage(self, stage: Stage) -> StageRecord:
        self._has_kernels |= stage.name == _KERNEL_PASS_NAME
        index = len(self._history)
        if index < len(self._previous_history) and self._previous_history[index][0] is stage:
            record, self._owners = self._previous_history[index][1], None
        else:
            record, self._previous_history = self._build_stage_record(stage), []
        self._records |= {node["id"]: node for node in (*record["added"], *record["changed"])}
        self._graph = stage.graph
        self._history.append((stage, record))
        return record

    def _build_changed_records(self, stage: Stage) -> Iterator[NodeRecord]:
        """Yield the record of each node that is new, or whose record differs from its previous one."""
        previous_nodes, previous_owners = self._graph.nodes, self._owners or self._graph.compute_buffer_owners()
        owners = self._owners = stage.graph.compute_buffer_owners()
        needs_refresh = stage.name == _KERNEL_PASS_NAME
        for node_id, node in stage.graph.nodes.items():
            previous = previous_nodes.get(node_id)
            has_same_owner = previous_owners.get(node_id) == owners[node_id]
            if previous is node and has_same_owner and not needs_refresh:
                continue
            if not previous or _get_computation(previous) != _get_computation(node):
                record = build_node_record(node, owners[node_id], self._has_kernels)
            elif needs_refresh or not has_same_owner or _get_placement(previous) != _get_placement(node):
                record = self._update_placement(node, previous, owners[node_id], has_same_owner)
            else:
                continue
            if not previous or record != self._records[node_id]:
                yield record

    def _update_placement(self, node: Node, previous: Node, owner_id: str, has_same_owner: bool) -> NodeRecord:
        """Return the record of `node`, which computes the same as `previous`."""
        record = self._records[node.id].copy()
        record["runs_on"], record["kernel"] = get_execution_target(node) if self._has_kernels else None, node.kernel
        if node.in_place is not previous.in_place:
            record["in_place"] = build_in_place_record(node.in_place)
        if node.layout is not previous.layout or not has_same_owner:
            record["outputs"] = build_tensor_records(node, owner_id)
        return record

    def _build_stage_record(self, stage: Stage) -> StageRecord:
        nodes, previous_nodes = stage.graph.nodes, self._graph.nodes
        is_unchanged = nodes == previous_nodes and stage.name != _KERNEL_PASS_NAME
        records = [] if is_unchanged else list(self._build_changed_records(stage))
        order, previous_order, removed = list(nodes), list(previous_nodes), []
        if order != previous_order:
            removed = [node_id for node_id in previous_order if node_id not in nodes]
            previous_order = [node_id for node_id in previous_order if node_id in nodes]
        return StageRecord(
            name=stage.name,
            purpose=stage.purpose,
            required=stage.required_reason,
            disabled=stage.is_disabled,
            seconds=stage.seconds,
            node_count=len(nodes),
            added=[record for record in records if record["id"] not in previous_nodes],
            changed=[record for record in records if record["id"] in previous_nodes],
            removed=removed,
            order=None if order == previous_order else order,
            decisions=[
                DecisionRecord(
                    node=decision.node,
                    rule=decision.rule,
                    verdict=decision.verdict,
                    reason=decision.reason,
                    blamed=list(decision.blamed),
                )
                for decision in stage.decisions
            ],
        )
