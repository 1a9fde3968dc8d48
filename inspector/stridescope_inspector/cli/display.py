"""Checks whether a window can open. Qt aborts if it cannot, so the check runs in a subprocess."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_MISSING_LIBRARY = re.compile(r"(lib[\w.+-]+?)\.so\.(\d+)[.\d]*(?:: cannot open shared object| => not found)")
_PLUGIN_VARIABLES = ("QT_PLUGIN_PATH", "QT_QPA_PLATFORM_PLUGIN_PATH")
_IRREGULAR_PACKAGES = {"libglib-2.0": "libglib2.0-0", "libgthread-2.0": "libglib2.0-0"}


def find_display_error() -> str | None:
    """Return the reason that no window can open, or None if one can."""
    widgets = sys.modules.get("PySide6.QtWidgets")
    if widgets and widgets.QApplication.instance():
        return None
    if _connect_to_x_server():
        return None
    # Run by its path, it does not import this package.
    argv = [sys.executable, "-P", os.fspath(Path(__file__).parents[1] / "views" / "display_probe.py")]
    probe = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    return describe_probe_failure(probe.stderr + _list_platform_libraries()) if probe.returncode else None


def _connect_to_x_server() -> bool:
    """Return whether Qt's own X11 plugin loads and the server accepts a connection. This is far cheaper than the probe.

    The connection stays open, because an X server resets when its last client disconnects.
    """
    is_redirected = any(name in os.environ for name in _PLUGIN_VARIABLES)
    if sys.platform != "linux" or is_redirected or _get_platform_name() != "xcb" or not (plugin := _find_plugin()):
        return False
    try:
        # Symbol lookup includes the plugin's dependencies, one of which is libxcb.
        library = ctypes.CDLL(plugin)
    except OSError:
        return False
    library.xcb_connect.restype = ctypes.c_void_p
    return not library.xcb_connection_has_error(ctypes.c_void_p(library.xcb_connect(None, None)))


def describe_probe_failure(probe_output: str) -> str:
    packages = {_get_package_name(stem, version) for stem, version in _MISSING_LIBRARY.findall(probe_output)}
    if not packages:
        return "no display is available"
    return f"Qt lacks system libraries (on Debian or Ubuntu: apt install {' '.join(sorted(packages))})"


def _get_package_name(stem: str, version: str) -> str:
    """Debian derives a library's package name from its soname."""
    separator = "-" if stem[-1].isdigit() else ""
    return _IRREGULAR_PACKAGES.get(stem, f"{stem.lower()}{separator}{version}")


def _list_platform_libraries() -> str:
    """Return `ldd`'s list. Qt always blames xcb-cursor, and the loader reports only the first missing library."""
    if plugin := _find_plugin():
        with suppress(OSError):
            return subprocess.run(["ldd", plugin], capture_output=True, text=True, errors="replace").stdout
    return ""


def _get_platform_name() -> str:
    default_platform = (
        "wayland" if os.environ.get("WAYLAND_DISPLAY") else "xcb" if os.environ.get("DISPLAY") else "offscreen"
    )
    return os.environ.get("QT_QPA_PLATFORM") or default_platform


def _find_plugin() -> Path | None:
    """Return the path that Qt's platform plugin has on Linux."""
    if (qt := find_spec("PySide6")) and qt.origin:
        return Path(qt.origin).parent / "Qt" / "plugins" / "platforms" / f"libq{_get_platform_name()}.so"
    return None
