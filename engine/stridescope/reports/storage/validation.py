"""Consistency checks on a document from a file. The views rely on invariants that the engine guarantees."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from stridescope.document import Document, NodeRecord, RunRecord, TensorRecord, apply_stage
from stridescope.errors import InputError
from stridescope.overrides import parse_override_entries

_PER_AXIS_FIELDS = ("phase", "pad_lower", "pad_upper", "halo_lower", "halo_upper", "strides")


def validate_format_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(
            f"{path} is from a newer Stridescope (format {version}; this one reads up to {max_version});"
            " upgrade to open it"
        )


def validate_document(document: Document) -> None:
    """Raise ValueError if `document`, which has the right types, violates an invariant."""
    if not (document["model"] and document["stages"]):
        raise ValueError("it holds no graph")
    _validate_overrides(document)
    nodes: dict[str, NodeRecord] = {}
    for stage in document["stages"]:
        try:
            nodes = apply_stage(nodes, stage)
        except KeyError as error:
            raise ValueError(f"pass {stage['name']!r} refers to the unknown node {error}") from error
        for node in (*stage["added"], *stage["changed"]):
            if node["ports"] and (len(node["ports"]) != len(node["inputs"]) or min(node["ports"]) < 0):
                raise ValueError(f"the ports of {node['id']} do not match its inputs")
    _validate_node_order(nodes)
    if document["outcome"]:
        _validate_run_record(document["outcome"], nodes)


def _validate_overrides(document: Document) -> None:
    options, checks = document["options"], document.get("checks")
    try:
        parse_override_entries(options.get("override_entries", ()) if options else (), "its options")
        parse_override_entries(checks["blame"]["mend"] if checks and checks["blame"] else (), "its blame result")
    except InputError as error:
        raise ValueError(str(error)) from error


def _validate_node_order(nodes: Mapping[str, NodeRecord]) -> None:
    pending_ids = set(nodes)
    for node_id, node in nodes.items():
        if not pending_ids.isdisjoint(node["inputs"]):
            raise ValueError(f"{node_id} reads a node that runs after it")
        pending_ids.remove(node_id)


def _validate_run_record(run_record: RunRecord, nodes: Mapping[str, NodeRecord]) -> None:
    for node_id, measurement in run_record["nodes"].items():
        if (
            node_id not in nodes
            or len(measurement["outputs"]) != len(nodes[node_id]["outputs"])
            or not _has_consistent_ranks(measurement["outputs"])
        ):
            raise ValueError(f"the run's record of {node_id} does not match the plan")
    for buffer in run_record["buffers"]:
        if buffer["offset"] is not None and not 0 <= buffer["first"] <= len(nodes):
            raise ValueError(f"the buffer of {buffer['owner']} begins outside the run")


def _has_consistent_ranks(tensors: Iterable[TensorRecord]) -> bool:
    for tensor in tensors:
        rank = len(tensor["shape"] or ())
        if any(isinstance(sizes := tensor.get(name), list) and len(sizes) != rank for name in _PER_AXIS_FIELDS):
            return False
        if not all(len(block) == 2 and 0 <= block[0] < rank and block[1] > 0 for block in tensor["blocks"]):
            return False
    return True
