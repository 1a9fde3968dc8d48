"""A node's verdict, layout, attributes, connections and kernel as rich text. All of it is read from records."""

from collections.abc import Mapping

from stridescope.document import DecisionRecord, InPlaceRecord, NodeRecord, RuleRecord, StageRecord, TensorRecord
from stridescope.reports import formatting
from stridescope.reports.formatting import label_attributes
from stridescope.reports.layout import ReportNode, get_input_ports, is_constant
from stridescope.reports.layout_text import describe_quantization, explain_padding, format_format_name
from stridescope_inspector.models.coloring import VERDICT_COLORS
from stridescope_inspector.models.markup import (
    render_link,
    render_node_links,
    render_paragraph,
    render_properties,
    render_reason,
    render_section,
    render_text,
)
from stridescope_inspector.models.query_cache import QueryResult
from stridescope_inspector.models.snapshot import Snapshot

_HEADLINES = {"yes": "In place", "no": "Not in place", "at-run-time": "Decided at run time", "unknown": "Unknown"}
_MAX_ORIGIN_COUNT = 24
_LOCATION_LABELS = {"device": "the device", "host": "the host", "nothing": "nothing: no launch", None: ""}


def render_details(
    node: ReportNode,
    snapshot: Snapshot,
    rules: Mapping[str, RuleRecord],
    policies: QueryResult | None,
    source_nodes: Mapping[str, NodeRecord],
    has_policies: bool = True,
) -> str:
    """Render the Details tab of `node`.

    Args:
        node: A node of `snapshot`.
        snapshot: The stage to describe it in.
        rules: The rules by id. Missing rules are listed without a description.
        policies: The node's verdict under each policy, or None to render a link that requests them.
        source_nodes: The nodes of the first stage.
        has_policies: False for another engine, to which no policy applies.
    """
    in_place, node_id = node["in_place"], node["id"]
    parts = []
    if node["problem"]:
        parts.append(render_paragraph(render_text(node["problem"], "red")))
    if in_place:
        parts += [
            _render_reasons(in_place, _render_headline(in_place)),
            _render_policies(policies) if has_policies else "",
        ]
    symbolic_outputs = snapshot.symbolic_nodes[node_id]["outputs"]
    for port, tensor in enumerate(node["outputs"]):
        title = f"Output {port}" if len(node["outputs"]) > 1 else "Layout"
        parts.append(render_section(title, _render_layout(node, tensor, symbolic_outputs[port])))
    host_reason = render_paragraph(render_text(snapshot.host_reasons.get(node_id, "")))
    attributes = [(name, render_text(value)) for name, value in label_attributes(node).items()]
    source_properties = [("name", render_text(node["name"])), ("scope", render_text("/".join(node["scope"])))]
    if node["origin"] != [node_id]:
        source_properties.append(("source nodes", _render_origin(node["origin"], source_nodes)))
    parts += [
        render_section("Run", _render_execution(node), host_reason),
        render_section("Attributes", render_properties(attributes)),
        render_section("Connections", _render_connections(node, snapshot)),
        render_section("In the file", render_properties(source_properties)),
    ]
    if in_place and in_place["checked"]:
        parts.append(render_section("Rules checked", *_render_rules(in_place, rules)))
    return "".join(parts)


def _render_origin(origin: list[str], source_nodes: Mapping[str, NodeRecord]) -> str:
    """A saved graph has only the names of its source nodes."""
    lines = [
        f"{render_text(source['op'])} {render_link('node', name, formatting.get_layer_name(source))}"
        if (source := source_nodes.get(name))
        else render_text(name)
        for name in origin[:_MAX_ORIGIN_COUNT]
    ]
    if len(origin) > len(lines):
        lines.append(render_text(f"and {len(origin) - len(lines):,} more", "muted"))
    return "<br>".join(lines)


def _render_headline(in_place: InPlaceRecord) -> str:
    verdict = formatting.get_effective_verdict(in_place)
    headline = _HEADLINES[verdict]
    if in_place["planned"] == "at-run-time" and verdict != "at-run-time":
        headline += " at these sizes"
    return f"<b>{render_text(headline, VERDICT_COLORS[verdict])}</b>"


def _render_reasons(in_place: InPlaceRecord, prefix: str) -> str:
    blamed_nodes = _render_blamed_nodes(in_place["blamed"], formatting.get_effective_verdict(in_place))
    paragraphs = [
        render_paragraph(prefix, "&nbsp;", render_text(in_place["rule"], "code")),
        render_paragraph(render_reason(in_place["reason"]), blamed_nodes),
    ]
    for violation in in_place["objections"]:
        if violation["rule"] != in_place["rule"]:
            rule, reason = render_text(violation["rule"], "code"), render_reason(violation["reason"])
            blamed_nodes = _render_blamed_nodes(violation["blamed"], "no")
            paragraphs.append(render_paragraph("Also", f"{rule}:", reason, blamed_nodes))
    return "".join(paragraphs)


def _render_blamed_nodes(blamed: list[str], verdict: str) -> str:
    prefix = "Involves" if verdict == "yes" else "Because of"
    return f"<br>{render_text(prefix, 'muted')} {render_node_links(blamed)}" if blamed else ""


def _render_policies(query: QueryResult | None) -> str:
    if query is None:
        return render_paragraph(render_link("policies", "show", "Compare policies"))
    if query.value is None:
        return render_paragraph(render_text(query.error or "Compiling under each policy…", "muted"))
    verdicts: dict[str, InPlaceRecord | None] = query.value
    summary = render_properties(
        (name, _render_headline(in_place) if in_place else render_text("no verdict", "muted"))
        for name, in_place in verdicts.items()
    )
    reasons = (
        _render_reasons(in_place, f"<b>{render_text(name)}</b>") for name, in_place in verdicts.items() if in_place
    )
    return render_section(
        "Under each policy", summary, render_paragraph(render_link("policies", "hide", "Hide")), *reasons
    )


def _render_rules(in_place: InPlaceRecord, rules: Mapping[str, RuleRecord]) -> list[str]:
    """Render the rules that applied, and then the rejections that did not."""
    outcomes = {objection["rule"]: ("rejects", "red") for objection in in_place["objections"]}
    if formatting.get_effective_verdict(in_place) != "no" and in_place["rule"] in in_place["checked"]:
        outcomes[in_place["rule"]] = "accepts", "green"
    outcomes |= dict.fromkeys(in_place.get("waived", ()), ("waived", "blue"))
    for rule_id in in_place["checked"]:
        # The record does not say whether an acceptance matched before another rule rejected the node.
        if rule_id in rules and not rules[rule_id]["is_acceptance"]:
            outcomes.setdefault(rule_id, ("does not apply", "muted"))
    paragraphs = []
    for rule_id, (outcome, css_class) in outcomes.items():
        lines = [f"{render_text(rule_id, 'code')} {render_text(outcome, css_class)}"]
        if rule := rules.get(rule_id):
            lines.append(render_text(rule["description"], "muted"))
            if rule["plugin_function"] and css_class != "muted":
                lines.append(render_text(f"In OpenVINO's GPU plugin: {rule['plugin_function']}", "muted"))
        paragraphs.append(render_paragraph("<br>".join(lines)))
    return paragraphs


def _render_layout(node: ReportNode, tensor: TensorRecord, symbolic_tensor: TensorRecord) -> str:
    # Only another engine leaves a shape or a format empty once the kernels are selected.
    node_id, placeholder = node["id"], "unknown" if node["runs_on"] else ""
    shape, rank = formatting.format_shape(tensor["shape"]), len(tensor["shape"] or ())
    halo = tensor.copy()
    halo["pad_lower"], halo["pad_upper"] = list(tensor["halo_lower"] or []), list(tensor["halo_upper"] or [])
    dynamic_axes = [
        formatting.get_axis_name(axis, rank)
        for axis, is_dynamic in enumerate(tensor["dynamic_padding"] or ())
        if is_dynamic
    ]
    has_layout = tensor["strides"] is not None
    symbolic_shape = symbolic_tensor["shape"]
    rows = {
        "shape": f"{tensor['dtype'] or ''} {shape or placeholder}".strip() or "not inferred yet",
        "symbolic shape": formatting.format_shape(symbolic_shape) if symbolic_shape != tensor["shape"] else "",
        "format": format_format_name(tensor, is_brief=False) or placeholder,
        **describe_quantization(tensor),
        "padding": formatting.format_padding(tensor) or ("none" if has_layout else ""),
        "of which halo": formatting.format_padding(halo),
        "dynamic padding": ", ".join(dynamic_axes),
        "strides": formatting.format_value(tensor["strides"]) if has_layout else "",
        "offset": str(tensor["offset"]) if has_layout else "",
        "size": formatting.format_bytes(tensor["bytes"]),
        "tensor": tensor["name"],
    }
    owner = tensor["buffer"]
    buffer = "" if not owner else "its own" if owner == node_id else f"that of {render_link('node', owner)}"
    cells = {label: render_text(value) for label, value in rows.items()}
    cells["padding"] += "".join(f"<br>{render_text(sentence, 'muted')}" for sentence in explain_padding(tensor))
    return render_properties([*cells.items(), ("buffer", buffer)])


def _render_execution(node: ReportNode) -> str:
    is_unknown = formatting.get_effective_verdict(node["in_place"]) == "unknown"
    time_us = node["time_us"]
    time_text = formatting.format_microseconds(time_us) if time_us else ""
    if time_us and (iqr := formatting.format_microseconds(node["spread_us"])):
        time_text += f" median, IQR {iqr}"
    rows = {
        "runs on": "unknown" if is_unknown else _LOCATION_LABELS[node["runs_on"]],
        "kernel": node["kernel"] or "",
        "fused": ", ".join(node["fused"]),
        "time": time_text,
        "arithmetic": _format_rate(node["flops"], time_us, "FLOP/s"),
        "memory": _format_rate(node["bytes_moved"], time_us, "B/s"),
        "memory in use": formatting.format_bytes(node.get("live_bytes")),
    }
    return render_properties((label, render_text(value)) for label, value in rows.items())


def _format_rate(amount: int | None, microseconds: float | None, unit: str) -> str:
    if not (amount and microseconds):
        return ""
    millions = amount / microseconds
    return f"{millions / 1e3:,.1f} G{unit}" if millions >= 1e3 else f"{millions:.3g} M{unit}"


def _render_connections(node: ReportNode, snapshot: Snapshot) -> str:
    rows = []
    for slot, (node_id, port) in enumerate(get_input_ports(node)):
        producer, tensor = snapshot.nodes.get(node_id), snapshot.get_tensor(node_id, port)
        shape = formatting.format_shape(tensor["shape"]) if tensor else ""
        description = formatting.format_constant(producer) if producer and is_constant(producer) else shape
        rows.append(
            (
                f"input {slot}",
                f"{render_link('node', node_id)} {render_text(description, 'muted')}" if producer else "omitted",
            )
        )
    alias_ids = [node_id for node_id in snapshot.get_buffer_members(node["id"]) if node_id != node["id"]]
    rows += [
        ("consumers", render_node_links(snapshot.get_consumers(node["id"]), "<br>")),
        ("same buffer", render_node_links(alias_ids, "<br>")),
    ]
    return render_properties(rows)


def render_decision(record: DecisionRecord) -> str:
    style = {"yes": "green", "no": "muted", "at-run-time": "blue"}[record["verdict"]]
    prefix = render_text(record["verdict"].replace("-", " "), style)
    return render_paragraph(
        prefix,
        render_text(record["rule"], "code"),
        "<br>" + render_reason(record["reason"]),
        _render_blamed_nodes(record["blamed"], record["verdict"]),
    )


def render_kernel_choice(node: ReportNode, stages: list[StageRecord]) -> str:
    """Render the selected kernel and the skipped candidates, from the pass that assigned the kernel."""
    node_id = node["id"]
    if not node["kernel"]:
        reason = "No kernel is selected at this pass." if node["runs_on"] is None else "This node launches no kernel."
        return render_paragraph(render_text(reason, "muted"))

    def has_assigned_kernel(stage: StageRecord) -> bool:
        return any(changed["id"] == node_id and changed["kernel"] for changed in stage["changed"])

    def render_candidate(record: DecisionRecord, css_class: str = "") -> str:
        return render_paragraph(
            render_text(record["rule"], "code"), "<br>" + render_reason(record["reason"], css_class)
        )

    decisions = next(filter(has_assigned_kernel, stages), stages[-1])["decisions"]
    records = [record for record in decisions if record["node"] == node_id]
    selected = [render_candidate(record) for record in records if record["verdict"] != "no"]
    skipped = [render_candidate(record, "muted") for record in records if record["verdict"] == "no"]
    selected = selected or [render_paragraph(render_text(formatting.format_kernel(node), "code"))]
    fallbacks = [render_paragraph(render_reason(node["kernel_fallback"]))] if "kernel_fallback" in node else []
    sections = {"Fallback": fallbacks, "Planned" if fallbacks else "Selected": selected, "Skipped": skipped}
    return "".join(render_section(title, *paragraphs) for title, paragraphs in sections.items())
