"""SVG text elided to an available width. Widths are estimated, since the viewer's font is unknown."""

from functools import lru_cache
from html import escape

from rich.cells import cell_len

from stridescope.reports.formatting import escape_control_characters

FONT_FAMILIES = "'DejaVu Sans', Verdana, 'Segoe UI', Helvetica, Arial, 'Liberation Sans', 'Noto Sans', sans-serif"
_FONT_SIZES = {"title": 12 * 1.13, "body": 11, "small": 10, "badge": 10}
_CHARACTER_WIDTHS = {
    **dict.fromkeys("ijl.,:;' |", 0.34), **dict.fromkeys("frtIJ()[]/-⟨⟩", 0.42), **dict.fromkeys("cszkvxy_", 0.57),
    **dict.fromkeys("abdeghnopquµ0123456789", 0.64), **dict.fromkeys("mMW%@…", 1.0),
}  # fmt: skip
"""Widths in ems in the widest of `FONT_FAMILIES`, rounded up."""


@lru_cache(maxsize=1 << 14)
def estimate_text_width(text: str, style: str) -> float:
    return (
        sum(_CHARACTER_WIDTHS.get(char) or (0.8 if cell_len(char) < 2 else 1.2) for char in text) * _FONT_SIZES[style]
    )


@lru_cache(maxsize=1 << 14)
def _elide_and_escape(text: str, style: str, available_width: int) -> str:
    text = escape_control_characters(text)[: max(available_width, 0)]
    if (text_width := estimate_text_width(text, style)) > available_width:
        text_width += estimate_text_width("…", style)
        while text and text_width > available_width:
            text, text_width = text[:-1], text_width - estimate_text_width(text[-1], style)
        if text:
            text += "…"
    return escape(text)


def render_svg_text(text: str, x: float, baseline: float, style: str, available_width: float, anchor: str = "") -> str:
    escaped_text = _elide_and_escape(text, style, int(available_width) + 1) if text else ""
    classes = f"{style} {anchor}".strip()
    return f'<text x="{x:.0f}" y="{baseline:.0f}" class="{classes}">{escaped_text}</text>' if escaped_text else ""
