"""Rich text fragments. Every string from a model is escaped by `render_text`."""

import re
from collections.abc import Iterable, Sequence
from html import escape, unescape

from stridescope.reports.formatting import escape_control_characters
from stridescope.reports.layer_names import LayerNames

_MAX_LINK_COUNT = 24
_NODE_LINK = re.compile(r'<a href="(node:[0-9a-f]*)">([^<]*)</a>')
_REASON = re.compile(r'<span class="reason">([^<]*)</span>')


def render_text(value: object, css_class: str = "") -> str:
    escaped = escape(escape_control_characters(str(value)))
    return f'<span class="{css_class}">{escaped}</span>' if css_class else escaped


def render_reason(text: str, css_class: str = "") -> str:
    """Like `render_text`, for a sentence that cites nodes by id. `insert_layer_names` adds their names."""
    reason = render_text(text, "reason") if text else ""
    return f'<span class="{css_class}">{reason}</span>' if css_class else reason


def insert_layer_names(html: str, names: LayerNames) -> str:
    """Put the layer's name before the id in each reason, and in each link whose label is a node's id."""

    def label_link(match: re.Match[str]) -> str:
        node_id = parse_link(match[1])[1]
        if node_id not in names or match[2] != render_text(node_id):
            return match[0]
        return f"{render_link('node', node_id, names[node_id])} {render_text(node_id, 'muted')}"

    return _REASON.sub(
        lambda match: render_text(names.expand_ids(unescape(match[1]))), _NODE_LINK.sub(label_link, html)
    )


def render_tooltip(*lines: str) -> str:
    """Always return rich text, since Qt otherwise guesses the format from the content."""
    return f"<qt>{'<br>'.join(map(render_text, filter(None, lines)))}</qt>"


def render_link(kind: str, target: str, label: str | None = None) -> str:
    # Hex-encoded, because Qt normalizes URLs and a node id may contain any character.
    return f'<a href="{kind}:{target.encode(errors="surrogatepass").hex()}">{render_text(label or target)}</a>'


def parse_link(url: str) -> tuple[str, str]:
    kind, _, target = url.partition(":")
    return kind, bytes.fromhex(target).decode(errors="surrogatepass")


def render_node_links(node_ids: Sequence[str], separator: str = ", ") -> str:
    overflow = [f"and {len(node_ids) - _MAX_LINK_COUNT:,} more"] if len(node_ids) > _MAX_LINK_COUNT else []
    return separator.join([*(render_link("node", node_id) for node_id in node_ids[:_MAX_LINK_COUNT]), *overflow])


def render_paragraph(*parts: str) -> str:
    return f"<p>{' '.join(filter(None, parts))}</p>" if any(parts) else ""


def render_section(title: str, *parts: str) -> str:
    return f"<h4>{render_text(title)}</h4>{''.join(parts)}" if any(parts) else ""


def render_properties(rows: Iterable[tuple[str, str]]) -> str:
    """Render a table of plain-text labels and rich-text values. Rows with an empty value are omitted."""
    cells = "".join(
        f'<tr><td class="label">{render_text(label)}</td><td>{value}</td></tr>' for label, value in rows if value
    )
    return f'<table cellspacing="0">{cells}</table>' if cells else ""
