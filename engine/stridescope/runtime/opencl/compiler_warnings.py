"""The warnings in a program's build log. They are stored, since a program that comes from a cache may have no log."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from stridescope.cache_files import get_cache_path
from stridescope.errors import InputError
from stridescope.files import write_bytes

# Clang puts "warning" after the source location, and PoCL before it. A back end's warnings have no location.
_WARNING = re.compile(r"\bwarning ?: (.*)")
_LOCATION = re.compile(r"\S*?:(\d+):\d+(?: <[^>]*>)?: ")
_UNROLL_WARNING = "loop not unrolled"
"""diagnostics.cl disables it, but Intel's back end does not see that."""
_logs_by_path: dict[Path, str] = {}
"""For a cache directory that cannot be written."""


class BuildWarning(NamedTuple):
    line_number: int | None
    message: str


def store_warnings(program: cl.Program, handle: cl.Device, source: str) -> None:
    log = program.get_build_info(handle, cl.program_build_info.LOG)
    if parse_warnings(log):
        path = _get_log_path(handle, source)
        _logs_by_path[path] = log
        with suppress(OSError, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, log.encode())


def load_warnings(handle: cl.Device, source: str) -> list[BuildWarning]:
    """Return the warnings from the build of `source`, in this process or an earlier one."""
    path = _get_log_path(handle, source)
    with suppress(OSError):
        return parse_warnings(_logs_by_path.get(path) or path.read_text("utf-8", "replace"))
    return []


def parse_warnings(log: str) -> list[BuildWarning]:
    warnings = []
    for line in log.splitlines():
        if (match := _WARNING.search(line)) and _UNROLL_WARNING not in line:
            location = _LOCATION.search(line)
            warnings.append(BuildWarning(location and int(location[1]), _LOCATION.sub("", match[1], 1).strip()))
    return list(dict.fromkeys(warnings))


def format_notice(subject: str, warnings: list[BuildWarning]) -> str:
    """Return one line with the first of `warnings`, which must not be empty, and the number of others."""
    (line_number, message), *others = warnings
    location = f"line {line_number}: " if line_number else ""
    return f"the compiler warns about {subject}: {location}{message}{f' (and {len(others)} more)' if others else ''}"


def _get_log_path(handle: cl.Device, source: str) -> Path:
    identity = "\n".join((handle.platform.version, handle.name, handle.driver_version, source))
    return get_cache_path("warnings", identity)
