"""The light and dark themes: named colors, and the palette, style sheets and icons derived from them."""

import json
from string import Template

from psygnal import Signal
from PySide6.QtCore import QByteArray, Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPainter, QPalette, QPixmap
from PySide6.QtSvg import QSvgRenderer
from PySide6.QtWidgets import QApplication, QWidget

from stridescope_resources import ROOT

THEMES = ("system", "light", "dark")

_Role = QPalette.ColorRole
_PALETTE_ROLES = {
    "window": (_Role.Window, _Role.Button),
    "base": (_Role.Base, _Role.ToolTipBase),
    "alternate": (_Role.AlternateBase,),
    "text": (_Role.WindowText, _Role.Text, _Role.ButtonText, _Role.ToolTipText, _Role.HighlightedText),
    "muted": (_Role.PlaceholderText,),
    "selection": (_Role.Highlight,),
    "accent": (_Role.Link, _Role.Accent),
    "border": (_Role.Mid, _Role.Dark),
    "hover": (_Role.Light, _Role.Midlight),
}


class Theme:
    changed = Signal()

    def __init__(self, window: QWidget, theme_name: str) -> None:
        self._window = window
        self.apply_theme(theme_name)

    def __getitem__(self, name: str) -> QColor:
        return QColor(self._colors[name])

    def blend_color(self, name: str, strength: float, background: str = "base") -> QColor:
        """Blend color `name` over `background`. The opaque result paints faster than a translucent color."""
        top, bottom = self[name], self[background]
        channels = (top.red(), bottom.red()), (top.green(), bottom.green()), (top.blue(), bottom.blue())
        red, green, blue = (round(source * strength + target * (1 - strength)) for source, target in channels)
        return QColor(red, green, blue)

    def apply_theme(self, theme_name: str) -> None:
        self.name = theme_name if theme_name in THEMES else "system"
        is_system_dark = QApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
        name = {"system": "dark" if is_system_dark else "light"}.get(self.name, self.name)
        self._colors: dict[str, str] = json.loads(_read_resource(f"themes/{name}.json"))
        self._icons: dict[tuple[str, str], QIcon] = {}
        palette = QPalette(self["window"])
        for color, roles in _PALETTE_ROLES.items():
            for role in roles:
                palette.setColor(role, self[color])
        for role in _PALETTE_ROLES["text"]:
            palette.setColor(QPalette.ColorGroup.Disabled, role, self["faint"])
        QApplication.setPalette(palette)
        # A style sheet takes icons only as files, so these have one for each theme.
        icon_paths = {icon: (ROOT / "icons" / f"{icon}-{name}.svg").as_posix() for icon in ("check", "close", "float")}
        self._window.setStyleSheet(
            Template(_read_resource("themes/widgets.qss")).substitute(self._colors, **icon_paths)
        )
        self.text_style = Template(_read_resource("themes/text.css")).substitute(
            self._colors, monospace=get_monospace_font().family()
        )
        self.changed.emit()

    def get_icon(self, name: str, color: str = "text") -> QIcon:
        if (name, color) not in self._icons:
            icon = self._icons[name, color] = QIcon(render_icon(name, 64, self._colors[color]))
            icon.addPixmap(render_icon(name, 64, self._colors["faint"]), QIcon.Mode.Disabled)
        return self._icons[name, color]


def render_icon(name: str, pixel_size: int, color: str = "") -> QPixmap:
    pixmap = QPixmap(pixel_size, pixel_size)
    pixmap.fill(Qt.GlobalColor.transparent)
    svg = _read_resource(f"icons/{name}.svg").replace("currentColor", color)
    with QPainter(pixmap) as painter:
        QSvgRenderer(QByteArray(svg.encode())).render(painter)
    return pixmap


def get_monospace_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setPointSizeF(QApplication.font().pointSizeF())
    return font


def _read_resource(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")
