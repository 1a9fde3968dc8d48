"""The what-if choices that apply to a whole model on another engine, as rich text."""

import os
from collections.abc import Iterable, Sequence

from stridescope.document import StageRecord
from stridescope.options import ENGINE_FEATURES, OPTIMIZATION_LEVELS, Options
from stridescope_inspector.models.markup import render_link, render_properties, render_section, render_text


def render_engine_choices(options: Options, stages: Sequence[StageRecord]) -> str:
    """Render a link for each other optimization level and thread count, and for each pass that can be toggled."""
    features, core_count = ENGINE_FEATURES[options.engine], os.cpu_count() or 1
    thread_counts = sorted(
        {core_count, options.thread_count or 1, *(1 << power for power in range(core_count.bit_length()))}
    )
    thread_labels = {"0": "default"} | {str(count): str(count) for count in thread_counts}
    levels = OPTIMIZATION_LEVELS if features.has_optimization_levels else ()
    optional_names = dict.fromkeys(stage["name"] for stage in stages if not (stage["required"] or stage["disabled"]))
    rows = [
        ("Level", _render_alternatives("level", zip(levels, levels, strict=True), options.optimization_level)),
        ("Threads", _render_alternatives("threads", thread_labels.items(), str(options.thread_count or 0))),
        ("Disable", "<br>".join(render_link("disable", name) for name in optional_names)),
        ("Enable", "<br>".join(render_link("enable", name) for name in options.disabled_passes)),
    ]
    return render_section(f"The whole model on {features.title}", render_properties(rows))


def _render_alternatives(kind: str, labels_by_value: Iterable[tuple[str, str]], current_value: str) -> str:
    return ", ".join(
        f"<b>{render_text(label)}</b>" if value == current_value else render_link(kind, value, label)
        for value, label in labels_by_value
    )
