"""A rich-text page that shows each node by its name in the file."""

from collections.abc import Callable
from typing import override

from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.models.markup import insert_layer_names
from stridescope_inspector.views.theme import Theme
from stridescope_inspector.views.widgets import RichTextView


class NodePage(RichTextView):
    def __init__(self, inspection: Inspection, theme: Theme, on_link: Callable[[str, str], None]) -> None:
        super().__init__(theme, on_link)
        self._inspection = inspection

    @override
    def show_html(self, subject: object, html: str) -> None:
        super().show_html(subject, insert_layer_names(html, self._inspection.layer_names))
