"""The debugger's results as rich text."""

from collections.abc import Iterable, Sequence

from stridescope.debug import formatting as debug_formatting
from stridescope.debug.records import (
    BlameResult,
    MemoryFault,
    OverrideOptions,
    ReductionResult,
    ShapeRunResult,
    Verification,
)
from stridescope.document import OptionsRecord
from stridescope.options import Options
from stridescope.overrides import OVERRIDE_KINDS, Override
from stridescope.reports import formatting
from stridescope_inspector.models.debugging import DebuggerModel
from stridescope_inspector.models.experiments import ExperimentResult, PlanEdits
from stridescope_inspector.models.markup import (
    render_link,
    render_paragraph,
    render_properties,
    render_reason,
    render_section,
    render_text,
)
from stridescope_inspector.models.query_cache import QueryResult

_MAX_ERROR_ROWS = 12
_MAX_CHANGE_ROWS = 200


def render_hint(text: str) -> str:
    return render_paragraph(render_text(text, "muted"))


def render_grid(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f'<td class="label">{render_text(title)}</td>' for title in titles)
    body = "".join(f"<tr>{''.join(f'<td class=cell>{cell}</td>' for cell in cells)}</tr>" for cells in rows)
    return f'<table cellspacing="0"><tr>{head}</tr>{body}</table>' if body else ""


def render_checks(debugger: DebuggerModel) -> str:
    """Render all results with the latest first, since a small window shows only a few lines."""
    verification, faults, reduction = debugger.inspection.verification, debugger.memory_faults, debugger.reduction
    parts = {
        "verify": _render_verification(verification) if verification else "",
        "blame": _render_blame(debugger.blame_result) if debugger.blame_result else "",
        "reduce": _render_reduction(reduction, debugger.inspection.job.options) if reduction else "",
        "memory": "" if faults is None else _render_memory_faults(faults),
    }
    latest = parts.pop(debugger.latest_result_name or "", "")
    largest_errors = _render_largest_errors(verification) if verification else ""
    return "".join([latest, *parts.values(), largest_errors]) or render_hint(
        "Verify compares every node of the device run with numpy, and identifies the first incorrect node. "
        "Blame then finds the decision that causes it, and Reduce extracts a small model with the same failure."
    )


def _render_reduction(reduction: ReductionResult, options: Options) -> str:
    command = debug_formatting.format_reproducer_command(reduction, options)
    return render_section(
        "Reduced",
        render_paragraph(render_text(debug_formatting.format_reduction(reduction))),
        render_paragraph(render_text(command, "code")),
    )


def _render_memory_faults(faults: list[MemoryFault]) -> str:
    paragraphs = [
        render_paragraph(render_link("node", fault["node"]), render_reason(f"— {fault['reason']}")) for fault in faults
    ]
    return render_section(
        "Memory check", *paragraphs or [render_paragraph(render_text("No node misuses memory.", "green"))]
    )


def _render_verification(verification: Verification) -> str:
    node = verification["first_bad_node"]
    if verification["ok"]:
        headline = render_text("Verified.", "green")
    elif verification["cause"] == "not-finite":
        headline = render_text("Inconclusive.", "red")
    elif node:
        headline = f"{render_text('First bad node:', 'red')} {render_link('node', node)} · "
        headline += render_link("difference", node, "show the difference")
    else:
        headline = render_text("The outputs are wrong.", "red")
    return (
        render_paragraph(f"<b>{headline}</b>")
        + (render_paragraph(f"<b>{render_text(note)}</b>") if (note := verification["oracle_note"]) else "")
        + render_paragraph(render_reason(verification["reason"]))
        + "".join(map(render_hint, debug_formatting.format_output_errors(verification)))
    )


def _render_largest_errors(verification: Verification) -> str:
    ranked = sorted(verification["nodes"].items(), key=lambda pair: (pair[1]["ok"], -(pair[1]["own"] or 0)))
    rows = (
        (
            render_link("node", node),
            render_text(debug_formatting.format_error(entry["own"]), "" if entry["ok"] else "red"),
            render_text(debug_formatting.format_error(entry["accumulated"])),
        )
        for node, entry in ranked[:_MAX_ERROR_ROWS]
    )
    title = f"Largest errors (tolerance {verification['tolerance']:g})"
    return render_section(title, render_grid(("node", "own", "accumulated"), rows))


def _render_blame(blame: BlameResult) -> str:
    fix = ", ".join(str(Override(**row)) for row in blame["mend"])
    return render_section(
        f"Blame, after {formatting.format_count(blame['trials'], 'trial')}",
        render_paragraph(
            render_reason(blame["reason"]), render_link("node", blame["node"], "Show it") if blame["node"] else ""
        ),
        render_paragraph(render_link("mend", "", f"Apply the fix: {fix}")) if fix else "",
        _render_pass_fix(blame["disabled_passes"], blame["code"]) if "code" in blame else "",
        render_paragraph(render_link("revert", blame["node"] or "", "Revert the edit"))
        if blame["kind"] == "edit"
        else "",
    )


def _render_pass_fix(pass_names: list[str], code: str) -> str:
    link = render_link("disable", "", f"Apply the fix: disable {', '.join(pass_names)}")
    return render_paragraph(link) + render_hint("In your own script:") + render_paragraph(render_text(code, "code"))


def render_what_if(choices: QueryResult | None, edits: PlanEdits, result: ExperimentResult | None) -> str:
    if choices is None:
        choices_html = render_hint("Select a node to see which of its decisions can be overridden.")
    elif choices.value:
        choices_html = _render_override_choices(choices.value)
    else:
        choices_html = render_hint(choices.error or "Fetching…")
    result_html = render_experiment_result(result) if result else ""
    return choices_html + result_html + _render_active_edits(edits)


def render_recorded_edits(options: OptionsRecord | None) -> str:
    """Render the changes with which a capture or a report was made."""
    changes = []
    if options:
        changes += options["overrides"]
        changes += (f"edited kernel at {node_id}" for node_id in options["edited_kernels"])
        changes += (f"disabled pass {name}" for name in options["disabled_passes"])
    paragraphs = (render_paragraph(render_reason(change)) for change in changes)
    return render_section("Recorded changes", *paragraphs) + render_hint("Open the model itself to try a change.")


def _render_active_edits(edits: PlanEdits) -> str:
    rows = []
    for index, override in enumerate(edits.overrides):
        description = f"{OVERRIDE_KINDS[override.kind]} {override.value}"
        rows.append((override.node_id, description, render_link("remove", str(index), "remove")))
    rows += [(node, "edited kernel", render_link("revert", node, "revert")) for node, _ in edits.kernels]
    paragraphs = (
        render_paragraph(
            render_text(description),
            f"at {render_link('node', node)}" if node else "in the whole model",
            "·",
            undo_link,
        )
        for node, description, undo_link in rows
    )
    return render_section("Active changes", *paragraphs)


def _render_override_choices(choices: OverrideOptions) -> str:
    def render_choice(kind: str, value: str = "", label: str = "") -> str:
        return render_link("override", f"{kind}:{value}", label or value)

    forbid_links = []
    if choices["in_place"]:
        forbid_links.append(render_choice("no-in-place", label="in-place"))
    if choices["fusion"]:
        forbid_links.append(render_choice("no-fusion", label="fusion"))
    waivers = (
        f"{render_text(rule_id, 'code')}<br>{render_choice('waive', rule_id, 'at this node')} or "
        + render_link("waive", rule_id, "in the whole model")
        for rule_id in choices["waivable_rules"]
    )
    rows = [
        ("Waive", "<br>".join(waivers)),
        ("Forbid", ", ".join(forbid_links)),
        ("Force", render_choice("in-place", label="in-place") if choices["costly_view"] else ""),
        ("Force format", ", ".join(render_choice("format", name) for name in choices["formats"])),
        ("Force kernel", ", ".join(render_choice("kernel", name) for name in choices["kernels"])),
        ("Force precision", render_choice("f32", label="f32") if choices["f32"] else ""),
    ]
    if table := render_properties(rows):
        return table + render_hint("A click compiles, verifies and times the change.")
    return render_hint(f"Nothing can be overridden at {choices['node']}.")


def render_experiment_result(result: ExperimentResult) -> str:
    title = result.title[0].upper() + result.title[1:]
    if result.after is None:
        return render_section(title, render_paragraph(render_text("Not applied:", "red"), render_text(result.error)))
    rows = debug_formatting.format_metric_rows(result.before, result.after)
    verification = result.after["verification"]
    grid = render_grid(
        ("", "before", "after"),
        ((render_text(name, "muted"), render_text(old), render_text(new)) for name, old, new in rows),
    )
    if not verification["ok"]:
        return render_section(title, render_paragraph(render_reason(verification["reason"], "red")), grid)
    savings = debug_formatting.format_savings(result.before, result.after) if result.before else ""
    return render_section(title, render_paragraph(render_text(savings)), grid)


def render_shape_runs(runs: list[ShapeRunResult], dims: Sequence[str]) -> str:
    if not runs:
        return render_hint(
            f"Run several sizes of {', '.join(dims)} on this compiled model, to see which verdicts and paddings change."
            if dims
            else "This model has no dynamic dims, so every run has the same verdicts and paddings."
        )
    parts = []
    for index, run in enumerate(runs):
        rows = [
            (
                render_link("node", change["node"]),
                *map(render_text, (change["what"], change["before"], change["after"])),
                render_reason(change["reason"]),
            )
            for change in run["changes"][:_MAX_CHANGE_ROWS]
        ]
        omitted_count = len(run["changes"]) - len(rows)
        changes = render_grid(("node", "property", "before", "after", "reason"), rows)
        if omitted_count:
            changes += render_hint(f"and {omitted_count:,} more")
        parts.append(
            render_section(
                debug_formatting.format_shape_run(run),
                changes or render_hint("Nothing changed." if index else "The first run."),
            )
        )
    return "".join(parts)
