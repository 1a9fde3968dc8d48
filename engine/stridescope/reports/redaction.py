"""Removing a model's parameters from what is exported. docs/captures.md defines parameters and structure.

It works on the document, so that it also applies to a stored capture or report that is exported again.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from stridescope.check_records import CheckResults, MemoryFault
from stridescope.document import Document, ModelRecord, NodeRecord, RunRecord, StageRecord, TensorRecord
from stridescope.reports.layout import is_constant

WITHHELD = "withheld"

_STRUCTURAL_ATTRIBUTES = frozenset({
    "epsilon", "eps", "scales", "formula", "epilogue", "declared",
    "post_transform", "kernel_type", "aggregate_function", "n_targets", "targets", "norm",
})  # fmt: skip
_PARAMETER_ATTRIBUTES = frozenset(
    {"alpha", "beta", "gamma", "bias", "scale", "min", "max", "limit", "clip", "halo_value"}
)
"""Floats that may print as integers."""
_DATA_OPS = frozenset({"Constant", "ConstantOfShape", "TfIdfVectorizer", "StringNormalizer"})
"""The ops of ONNX's default domain whose integer and string attributes are data."""
_SHAPE_ONLY_OPS = frozenset({"Shape", "ShapeOf", "Size"})
_SIZING_OPS = re.compile(
    "Reshape|Expand|Broadcast|Tile|Squeeze|Unsqueeze|Transpose|(Strided)?Slice|(Variadic)?Split|Reduce.*|TopK|CumSum"
    "|Resize|Upsample|Interpolate"
)
"""Every input but the first is a shape, an axis, a bound or a resize factor."""

_FLOAT = r"-?(?:\d+\.(?!\.)\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)"
_FLOAT_IN_ATTRIBUTE = re.compile(rf"(?<![\w.]){_FLOAT}", re.IGNORECASE)
# Not within a name such as layers.0.1, not an integer that ends a sentence, and not a size or a time.
_FLOAT_IN_MESSAGE = re.compile(r"(?<![\w./])-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w/%]|\.\w| (?:[kMG]B|[µm]?s)\b)")
_QUOTED_ATTRIBUTE = re.compile(r"(attribute '[^']*' = )(?:\[[^\]]*\]|b?'[^']*'|[^\s,;]+)")
_QUOTED_QUANTIZER = re.compile(r"\b(scale |zero point )-?\d[\d.e+-]*(?<!\.)(?: to -?\d[\d.e+-]*(?<!\.))?")
_QUOTING_NOTICE = re.compile(" cannot run: |^the compiler warns ")
_SOURCE_LITERAL = re.compile(rf"\({_FLOAT}f?\)")
_SOURCE_DIGEST = re.compile(r"_[0-9a-f]{10}\b")


def redact_document(document: Document) -> Document:
    """Return a copy of `document` without the values of parameters."""
    if not document["stages"]:
        return document
    imported = document["stages"][0]["added"]
    structural_ids = _find_structural_nodes(imported)
    # Nothing is known of what the attributes of a rejected node mean.
    records = (node for stage in document["stages"] for node in (*stage["added"], *stage["changed"]))
    unknown_ids = {node["id"] for node in records if node["category"] == "unknown"}

    def redact_nodes(nodes: list[NodeRecord]) -> list[NodeRecord]:
        return [_redact_node(node, node["id"] in structural_ids, node["id"] in unknown_ids) for node in nodes]

    def redact_stage(stage: StageRecord) -> StageRecord:
        return stage | {
            "added": redact_nodes(stage["added"]),
            "changed": redact_nodes(stage["changed"]),
            "decisions": [decision | {"reason": redact_message(decision["reason"])} for decision in stage["decisions"]],
        }

    if "checks" in document:
        document = document | {"checks": _redact_checks(document["checks"])}
    return document | {
        "model": document["model"] and _redact_model(document["model"]),
        "notices": [redact_message(x) if _QUOTING_NOTICE.search(x) else x for x in document["notices"]],
        "stages": list(map(redact_stage, document["stages"])),
        "outcome": document["outcome"] and _redact_run_record(document["outcome"]),
    }


def redact_kernels(kernels: Mapping[str, str], redacted_nodes: Mapping[str, NodeRecord]) -> dict[str, str]:
    """Remove the literals from the source of each node that has a withheld attribute."""
    sources = dict(kernels)
    for node_id, source in kernels.items():
        if node_id in redacted_nodes and WITHHELD in redacted_nodes[node_id]["attributes"].values():
            # The kernel's name ends in a digest of its source, from which one float could be found by search.
            sources[node_id] = _SOURCE_DIGEST.sub("", _SOURCE_LITERAL.sub(WITHHELD.upper(), source))
    return sources


def find_weight_nodes(nodes: Mapping[str, NodeRecord]) -> set[str]:
    """Return the ids of the nodes whose values depend on no input's elements: constants, and what is made of them."""
    activation_ids: set[str] = set()
    weight_ids: set[str] = set()
    for node_id, node in nodes.items():
        if node["op"] == "Input" or not activation_ids.isdisjoint(node["inputs"]):
            activation_ids.add(node_id)
        elif node["op"] != "ShapeValue" or _is_literal(node["attributes"].get("value", "")):
            weight_ids.add(node_id)
    return weight_ids


def _find_structural_nodes(nodes: list[NodeRecord]) -> set[str]:
    """Return the ids of the imported nodes whose values decide only shapes, axes and bounds."""
    sizing_ids: set[str] = set()
    data_ids: set[str] = set()
    for node in reversed(nodes):
        is_structural = node["id"] in sizing_ids and node["id"] not in data_ids
        first_sizing_index = len(node["inputs"])
        if _SIZING_OPS.fullmatch(node["op"]):
            first_sizing_index = 1
        if is_structural and node["op"] not in _SHAPE_ONLY_OPS and node["category"] in ("movement", "shape", "lookup"):
            first_sizing_index = 0
        data_ids.update(node["inputs"][:first_sizing_index])
        sizing_ids.update(node["inputs"][first_sizing_index:])
    return sizing_ids - data_ids


def _redact_checks(checks: CheckResults) -> CheckResults:
    """A reason may quote the elements that differ."""

    def redact_faults(faults: list[MemoryFault]) -> list[MemoryFault]:
        return [fault | {"reason": redact_message(fault["reason"])} for fault in faults]

    verification, blame, faults = checks["verification"], checks["blame"], checks["memory_faults"]
    if verification:
        reason, memory = redact_message(verification["reason"]), redact_faults(verification["memory"])
        note = verification["oracle_note"] and redact_message(verification["oracle_note"])
        verification = verification | {"reason": reason, "memory": memory, "oracle_note": note}
    return CheckResults(
        verification=verification,
        memory_faults=faults and redact_faults(faults),
        blame=blame and blame | {"reason": redact_message(blame["reason"])},
    )


def _redact_model(model: ModelRecord) -> ModelRecord:
    """Metadata is free text, which may hold a vocabulary, normalization constants or the exporter's paths."""
    if "file" not in model:
        return model
    return model | {"file": model["file"] | {"metadata": dict.fromkeys(model["file"]["metadata"], WITHHELD)}}


def _redact_tensors(tensors: list[TensorRecord]) -> list[TensorRecord]:
    """A parameter that is described in words, such as one per block, has no value to withhold."""

    def redact_parameter(text: str) -> str:
        return text if text[:1].isalpha() else WITHHELD

    redacted = []
    for tensor in tensors:
        if record := tensor.get("quantization"):
            scale = record["scale"] and redact_parameter(record["scale"])
            tensor = tensor | {
                "quantization": record | {"scale": scale, "zero_point": redact_parameter(record["zero_point"])}
            }
        redacted.append(tensor)
    return redacted


def _redact_node(node: NodeRecord, is_structural: bool, is_unknown: bool) -> NodeRecord:
    if any("quantization" in tensor for tensor in node["outputs"]):
        node = node | {"outputs": _redact_tensors(node["outputs"])}
    if node["problem"]:
        node = node | {"problem": redact_message(node["problem"])}
    attributes = node["attributes"]
    if not attributes or is_structural:
        return node
    if is_constant(node):
        return node | {"attributes": {}}
    domain = node["op"].rpartition(".")[0]
    is_opaque = is_unknown or domain not in ("", "com.microsoft") or node["op"] in _DATA_OPS
    return node | {"attributes": attributes | dict.fromkeys(_find_parameters(attributes, is_opaque), WITHHELD)}


def _find_parameters(attributes: Mapping[str, str], is_opaque: bool) -> Iterable[str]:
    for name, value in attributes.items():
        if name not in _STRUCTURAL_ATTRIBUTES and (
            is_opaque
            or name in _PARAMETER_ATTRIBUTES
            or (name == "value" and _is_literal(value))
            or _FLOAT_IN_ATTRIBUTE.search(value)
        ):
            yield name


def _is_literal(value: str) -> bool:
    """Whether `value` holds no symbolic dim."""
    return not any(map(str.isalpha, value))


def _redact_run_record(run_record: RunRecord) -> RunRecord:
    if missing_outputs := run_record.get("missing_outputs"):
        run_record = run_record | {"missing_outputs": {name: redact_message(x) for name, x in missing_outputs.items()}}
    return run_record | {
        "findings": [finding | {"cause": redact_message(finding["cause"])} for finding in run_record["findings"]],
        "nodes": {
            key: node | {"outputs": _redact_tensors(node["outputs"])} for key, node in run_record["nodes"].items()
        },
    }


@lru_cache(maxsize=1 << 12)
def redact_message(message: str) -> str:
    """Replace the floats and the quoted attribute values in a reason or a message."""
    message = _QUOTED_QUANTIZER.sub(rf"\1({WITHHELD})", message)
    return _FLOAT_IN_MESSAGE.sub(f"({WITHHELD})", _QUOTED_ATTRIBUTE.sub(rf"\1({WITHHELD})", message))
