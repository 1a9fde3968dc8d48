"""The definition of a menu command."""

from collections.abc import Callable
from typing import NamedTuple


class MenuCommand(NamedTuple):
    name: str
    title: str
    shortcuts: str
    """Alternatives are separated by "; "."""
    handler: Callable[[], object] | None
    """None if the target widget connects to the action itself."""
    is_enabled: Callable[[], bool] | None = None
    """If None, the command is enabled whenever a model is open."""
    is_checked: Callable[[], bool] | None = None
