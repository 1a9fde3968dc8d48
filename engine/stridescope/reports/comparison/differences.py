"""The differences between two documents: in the imported models, in the final plans, and in the measured times."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from stridescope.backends.openvino import RUNTIME_GRAPH
from stridescope.backends.registry import find_source_format
from stridescope.document import Document
from stridescope.errors import InputError
from stridescope.options import OWN_ENGINE
from stridescope.reports import formatting
from stridescope.reports.comparison.alignment import AlignedPlan, AlignedRow, align_plans
from stridescope.reports.comparison.matching import NodesById, match_by_origin, match_by_structure
from stridescope.reports.comparison.pairing import (
    DiffEntry,
    FieldExtractor,
    GraphPairing,
    extract_cross_engine_fields,
    extract_plan_fields,
    pair_models,
)
from stridescope.reports.comparison.source_keys import PlanSource, resolve_source_keys
from stridescope.reports.layout import build_layout_report, get_origin_ids, is_constant, merge_run_record, replay_stages
from stridescope.reports.redaction import redact_document

DIFF_VERSION = 1
_MAX_LISTED_ID_COUNT = 5
_SIDE_FIELDS = ("model", "engine", "device", "options", "dims", "inputs", "summary", "timing")


class RegressionLimits(NamedTuple):
    """The largest permitted regression from A to B. None disables a limit."""

    new_copies: int | None = None
    memory_percent: float | None = None
    slowdown_percent: float | None = None


class _ComparisonSide:
    def __init__(self, document: Document) -> None:
        self.unredacted_model = replay_stages(document["stages"][:1])
        self.unredacted_plan = merge_run_record(replay_stages(document["stages"]), document["outcome"])
        document = redact_document(document)
        self.report = build_layout_report(document)
        self.profile_format = find_source_format(document)
        """None unless the document is from another engine's file."""
        self.engine_name = (self.report["engine"] or {}).get("name", OWN_ENGINE)
        if self.profile_format is RUNTIME_GRAPH:
            self.engine_name = "openvino"  # Earlier reports do not name their engine.
        self.plan = {node["id"]: node for node in self.report["nodes"]}
        first = document["stages"][0]
        self.model = replay_stages([first]) if first["name"] == "import" else {}

    def translate_format_name(self, name: str) -> str:
        return self.profile_format.translate_format_name(name) if self.profile_format else name

    def map_origins(self, source_keys: Mapping[str, str]) -> dict[str, list[str]]:
        return {
            node_id: [source_keys[origin_id] for origin_id in get_origin_ids(node) if origin_id in source_keys]
            for node_id, node in self.plan.items()
            if not is_constant(node)
        }

    def get_layer_names(self) -> dict[str, list[str]]:
        """Return OpenVINO's names for the source ops of each node."""
        nodes = {node_id: node for node_id, node in self.plan.items() if not is_constant(node)}
        if self.profile_format:
            return {
                node_id: [name.removesuffix("/sink_port_0") for name in node["origin"]]
                for node_id, node in nodes.items()
            }
        source_names = self.map_origins({node_id: node["name"] for node_id, node in self.model.items()})
        names = {
            node_id: list(filter(None, source_names[node_id] or [node["name"]])) for node_id, node in nodes.items()
        }
        for node_id, node in nodes.items():
            for producer_id in filter(nodes.__contains__, node["inputs"]):
                # OpenVINO names a reorder after its consumer, and a result's producer after the result.
                is_reorder = nodes[producer_id]["op"] == "Reorder"
                if is_reorder or node["op"] == "Output":
                    names[producer_id] += names[node_id]
                if is_reorder and node["op"] == "Output":
                    for upstream_id in filter(names.__contains__, nodes[producer_id]["inputs"]):
                        names[upstream_id] += names[node_id]
        return names


def _pair_sibling_crops(layers: NodesById, nodes: NodesById, layer_ids: Mapping[str, str]) -> dict[str, str]:
    """Map each unpaired crop to the multi-output Split layer that its sibling has in `layer_ids`."""
    crop_origins = {key: tuple(node["origin"]) for key, node in nodes.items() if node["op"] == "Crop"}
    splits = {
        origin: layer_ids[key]
        for key, origin in crop_origins.items()
        if key in layer_ids and len(layers[layer_ids[key]]["outputs"]) > 1
    }
    return {key: splits[origin] for key, origin in crop_origins.items() if key not in layer_ids and origin in splits}


class DocumentComparison:
    """Pairs the nodes of documents A and B. With `show_parameters`, differences include the values of parameters."""

    def __init__(self, first: Document, second: Document, show_parameters: bool = False) -> None:
        self._a, self._b = a, b = _ComparisonSide(first), _ComparisonSide(second)
        has_runtime_graph = RUNTIME_GRAPH in (a.profile_format, b.profile_format)
        has_own_engine = OWN_ENGINE in (a.engine_name, b.engine_name)
        self._external_format = RUNTIME_GRAPH if has_runtime_graph and has_own_engine else None
        """Set if OpenVINO's saved run is compared with Stridescope's own plan, whose rules may model it."""
        self.model: GraphPairing | None = None
        """None unless both sides have the imported graph."""
        if a.model and b.model:
            self.model = pair_models(a.model, b.model, (a.unredacted_model, b.unredacted_model), show_parameters)
        a_source, b_source = (PlanSource(side.plan, side.model, side.profile_format is not None) for side in (a, b))
        self._keys = resolve_source_keys(a_source, b_source, self.model.b_to_a if self.model else {})
        self.plan = self._pair_plans(show_parameters)
        self.alignment: list[AlignedRow] = []
        """Empty if both sides are Stridescope's own engine, whose plans pair node by node."""
        if {a.engine_name, b.engine_name} != {OWN_ENGINE}:
            a_plan, b_plan = (AlignedPlan(side.plan, side.translate_format_name) for side in (a, b))
            self.alignment = align_plans(a_plan, b_plan, self._keys)

    def _pair_plans(self, shows_parameters: bool) -> GraphPairing:
        a, b, external_format = self._a, self._b, self._external_format
        is_cross_engine = a.engine_name != b.engine_name or a.profile_format is not b.profile_format
        has_edges = all(any(node["inputs"] for node in side.plan.values()) for side in (a, b))
        if external_format:
            pairs = match_by_origin(a.plan, b.plan, a.get_layer_names(), b.get_layer_names())
        elif self.model or is_cross_engine or not has_edges:
            pairs = match_by_origin(a.plan, b.plan, self._keys.a, self._keys.b)
        else:
            pairs = match_by_structure(a.plan, b.plan)
        extract_fields: FieldExtractor = extract_plan_fields
        if is_cross_engine:
            extract_fields = partial(
                extract_cross_engine_fields, lambda name: a.translate_format_name(b.translate_format_name(name))
            )
        pairing = GraphPairing(
            "plan",
            (a.plan, b.plan),
            pairs,
            extract_fields,
            unredacted_graphs=(a.unredacted_plan, b.unredacted_plan),
            shows_parameters=shows_parameters,
            skips_missing_fields=is_cross_engine,
        )
        if external_format and a.profile_format:
            pairing.b_to_a |= _pair_sibling_crops(a.plan, b.plan, pairing.b_to_a)
        elif external_format:
            pairing.a_to_b |= _pair_sibling_crops(b.plan, a.plan, pairing.a_to_b)
        return pairing

    def build_diff(self, limits: RegressionLimits | None = None) -> dict[str, Any]:
        """Return the JSON object that docs/comparison.md describes.

        Args:
            limits: Each limit that B exceeds adds an entry to "failures".

        Raises:
            InputError: A side lacks the metric that a limit needs.
        """
        a, b = self._a.report, self._b.report
        edits = self.model.entries if self.model else []
        edited_ids = [{entry[side] for entry in edits} for side in "ab"]
        differences, consequences = list(edits), list[DiffEntry]()
        # Compilation is deterministic, so under the same conditions only the edits can have changed the plan.
        has_same_conditions = all(a[key] == b[key] for key in ("device", "options", "dims"))
        for entry in self.plan.entries:
            sides = zip((self.plan.a.get(entry["a"]), self.plan.b.get(entry["b"])), edited_ids, strict=True)
            is_edited = any(node and not node_ids.isdisjoint(get_origin_ids(node)) for node, node_ids in sides)
            if is_edited or (edits and has_same_conditions):
                consequences.append(entry)
            else:
                differences.append(entry)
        return {
            "format_version": DIFF_VERSION,
            "a": {key: a[key] for key in _SIDE_FIELDS},
            "b": {key: b[key] for key in _SIDE_FIELDS},
            **{
                change: [entry for entry in differences if entry["change"] == change]
                for change in ("added", "removed", "changed")
            },
            "consequences": consequences,
            "times": sorted(self._find_time_differences(), key=lambda entry: -abs(entry["b_us"] - entry["a_us"])),
            "alignment": self.alignment,
            "new_copies": self._find_new_copies(),
            "verdicts": list(self._compare_verdicts()),
            "failures": list(self._check_limits(limits or RegressionLimits())),
        }

    def _find_time_differences(self) -> Iterator[DiffEntry]:
        for a_id, b_id in self.plan.a_to_b.items():
            a_node, b_node = self._a.plan[a_id], self._b.plan[b_id]
            if a_node["time_us"] is None or b_node["time_us"] is None:
                continue
            spread = (a_node["spread_us"] or 0) + (b_node["spread_us"] or 0)
            if abs(b_node["time_us"] - a_node["time_us"]) > spread:
                times = {"a_us": a_node["time_us"], "b_us": b_node["time_us"], "spread_us": spread}
                yield {"a": a_id, "b": b_id, "op": formatting.format_op(b_node), "name": b_node["name"], **times}

    def _find_new_copies(self) -> list[str]:
        copies = {key for key, node in self._a.plan.items() if node["copies"]}
        partners = self.plan.b_to_a
        return [key for key, node in self._b.plan.items() if node["copies"] and partners.get(key) not in copies]

    def _compare_verdicts(self) -> Iterator[DiffEntry]:
        """Yield each data movement of the other engine with both verdicts, and the rule if the policy models it."""
        if self._external_format is None:
            return
        external, builtin = (self._a, self._b) if self._a.profile_format else (self._b, self._a)
        partners = self.plan.a_to_b if external is self._a else self.plan.b_to_a
        is_modeled = self._external_format.is_modeled_by_policy(external.report, builtin.report)
        for node_id, node in external.plan.items():
            if node["in_place"] and node["category"] == "movement":
                partner = partners.get(node_id)
                record = builtin.plan[partner]["in_place"] if partner else None
                yield {
                    **dict(zip("ab" if external is self._a else "ba", (node_id, partner), strict=True)),
                    "op": node["op"],
                    "name": node["name"],
                    "time_us": node["time_us"],
                    "openvino": formatting.get_effective_verdict(node["in_place"]),
                    "ours": formatting.get_effective_verdict(record) or None,
                    "rule": record["rule"] if record and is_modeled else None,
                    "reason": record["reason"] if record and is_modeled else None,
                }

    def _check_limits(self, limits: RegressionLimits) -> Iterator[str]:
        if limits.new_copies is not None:
            self._get_metric_pair("summary", "copy_kernels", "a limit on copies needs their count")
            if len(new_copy_ids := self._find_new_copies()) > limits.new_copies:
                listed_ids = ", ".join(new_copy_ids[:_MAX_LISTED_ID_COUNT])
                if len(new_copy_ids) > _MAX_LISTED_ID_COUNT:
                    listed_ids += ", …"
                count_text = formatting.format_count(len(new_copy_ids), "new copy", "new copies")
                yield f"{count_text} (limit {limits.new_copies}): {listed_ids}"
        if limits.memory_percent is not None:
            old, new = self._get_metric_pair("summary", "arena_bytes", "a limit on memory needs the arena's size")
            if new > old * (1 + limits.memory_percent / 100):
                yield f"the arena grew from {old:,} to {new:,} bytes (limit {limits.memory_percent:g}%)"
        if limits.slowdown_percent is not None:
            old, new = self._get_metric_pair("timing", "latency_ms", "a limit on slowdown needs a timed run")
            spread = sum(self._get_metric_pair("timing", "latency_spread_ms", ""))
            if new > old * (1 + limits.slowdown_percent / 100) and new - old > spread:
                before, after = map(formatting.format_milliseconds, (old, new))
                yield f"the latency rose from {before} to {after} (limit {limits.slowdown_percent:g}%)"

    def _get_metric_pair(self, section: str, name: str, requirement: str) -> list[Any]:
        values = [(side.report[section] or {}).get(name) for side in (self._a, self._b)]
        if None in values:
            raise InputError(f"{requirement}, which {'AB'[values.index(None)]} does not have")
        return values
