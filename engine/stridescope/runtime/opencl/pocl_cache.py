"""A private kernel cache for PoCL and, on Linux, its validation.

PoCL loads every kernel from a file in its cache directory. It lists no device if it cannot write there, and aborts the
process if the disk fills or a file is corrupt. Corrupt files therefore have to be deleted, which happens only in a
directory that no other program is configured to use. test_kernel_cache.py checks the layout that is assumed here.
"""

import hashlib
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from stridescope.runtime.opencl.patching import patch_item

PLATFORM_NAME = "Portable Computing Language"
_DIRECTORY_VARIABLE = "POCL_CACHE_DIR"
_MIN_FREE_BYTES = 32 << 20
_CLOCK_SLACK_SECONDS = 2
"""The coarsest resolution of a file system's timestamps."""


@cache
def get_cache_directory() -> Path:
    """Return the private cache directory or, if that is unusable, one in the temporary directory."""
    if parent := os.environ.get(_DIRECTORY_VARIABLE):
        preferred = Path(parent, "stridescope")
    else:
        preferred = platformdirs.user_cache_path("stridescope") / "pocl"
    if _diagnose_directory(preferred):
        return _create_fallback_directory() or preferred
    return preferred


def use_private_directory() -> AbstractContextManager[None]:
    """Wrap the first device query, when PoCL reads the variable. Child processes inherit its original value."""
    return patch_item(os.environ, _DIRECTORY_VARIABLE, str(get_cache_directory()))


def get_error_message() -> str | None:
    """Return why the cache directory is unusable, or None if it is usable."""
    directory = get_cache_directory()
    if reason := _diagnose_directory(directory):
        return f"PoCL's cache {directory} {reason}; fix that, or set {_DIRECTORY_VARIABLE} to another directory"
    return None


def _diagnose_directory(path: Path) -> str | None:
    if sys.platform != "linux":
        return None
    existing = next(ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor))
    # A run under sudo leaves subdirectories that belong to root.
    directories = [existing, *(_list_subdirectories(path) if existing == path else ())]
    if not (existing.is_dir() and all(os.access(name, os.R_OK | os.W_OK | os.X_OK) for name in directories)):
        return "cannot be written"
    if os.statvfs(existing).f_flag & os.ST_NOEXEC:
        return "is on a file system that is mounted noexec"
    return "is on a full disk" if shutil.disk_usage(existing).free < _MIN_FREE_BYTES else None


def _create_fallback_directory() -> Path | None:
    assert sys.platform == "linux"
    with suppress(OSError):
        path = Path(tempfile.gettempdir(), f"stridescope-pocl-{os.getuid()}")
        path.mkdir(0o700, exist_ok=True)
        # Code is loaded from it, so no other user may own it or have access to it.
        status = path.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077 and not _diagnose_directory(path):
            return path
    return None


def has_marker(key: str) -> bool:
    """Return whether `key` was marked. PoCL cannot be asked what it has cached, so this hint stands in."""
    return os.path.exists(_get_marker_path(key))


def create_marker(key: str) -> None:
    path = _get_marker_path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def _get_marker_path(key: str) -> Path:
    return get_cache_directory() / "markers" / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def discard_corrupt_files(since: float) -> bool:
    """Delete the corrupt files of the programs that PoCL accessed after `since`. Return whether there were any."""
    programs = _find_accessed_programs(since) if sys.platform == "linux" else ()
    corrupt_files = [file for program in programs for file in _list_completed_files(program) if not _is_intact(file)]
    _discard_files(corrupt_files)
    return bool(corrupt_files)


def discard_bitcode() -> None:
    """Delete every program's bitcode, since PoCL does not report which it failed to read. It is quick to rebuild."""
    _discard_files(get_cache_directory().glob("??/*/program.bc"))


def _discard_files(files: Iterable[Path]) -> None:
    """Never delete a directory: another process may be compiling into it."""
    for file in files:
        with suppress(OSError):
            file.unlink()


def _list_subdirectories(path: Path) -> list[str]:
    """PoCL stores each program under the first two letters of its hash."""
    with suppress(OSError):
        return [os.path.join(path, name) for name in os.listdir(path) if len(name) == 2]
    return []


def _find_accessed_programs(since: float) -> Iterator[Path]:
    for subdirectory in _list_subdirectories(get_cache_directory()):
        for name in os.listdir(subdirectory) if os.path.isdir(subdirectory) else ():
            with suppress(OSError):
                if os.stat(f"{subdirectory}/{name}/last_accessed").st_mtime >= since - _CLOCK_SLACK_SECONDS:
                    yield Path(subdirectory, name)


def _list_completed_files(program: Path) -> Iterator[Path]:
    """PoCL writes each file under a temporary name, and renames it once it is complete."""
    yield program / "program.bc"
    yield from (file for file in program.glob("*/*/*.so") if file.stem == file.parent.parent.name)


def _is_intact(file: Path) -> bool:
    try:
        return (_is_intact_library if file.suffix == ".so" else _is_intact_bitcode)(file.read_bytes())
    except FileNotFoundError:
        return True  # PoCL rebuilds a missing file.
    except (OSError, struct.error):
        return False


def _is_intact_bitcode(data: bytes) -> bool:
    """After the magic number, LLVM bitcode is a sequence of blocks, each with a header and a length in words."""
    offset = 4
    while offset < len(data):
        header, word_count = struct.unpack_from("<II", data, offset)
        if header & 3 != 1:
            return False
        offset += 8 + 4 * word_count
    return data.startswith(b"BC\xc0\xde") and offset == len(data) > 4


def _is_intact_library(data: bytes) -> bool:
    """A linker writes the ELF section header table last, and each entry but the first has a nonzero type."""
    table_offset, entry_bytes, entry_count = struct.unpack_from("=Q10xHH", data, 0x28)
    end = table_offset + entry_bytes * entry_count
    return data.startswith(b"\x7fELF") and end <= len(data) and any(data[end - entry_bytes : end])
