"""Reading the user's text files, and writing files atomically without overwriting an input."""

import os
import shutil
import signal
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from stridescope.errors import InputError

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_active_temporary_paths: dict[Path, int] = {}
"""The pid of each path's writer. A forked child inherits this, and must not remove its parent's files."""


def read_text(path: str | Path) -> str:
    """Return the UTF-8 or UTF-16 text at `path` with LF line endings, or raise InputError."""
    try:
        data = Path(path).read_bytes()
        # Windows PowerShell writes UTF-16 when output is redirected to a file.
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error


def check_output_path(path: Path, suffixes: Iterable[str], input_paths: Iterable[str | None]) -> None:
    """Validate an output path before the work that produces its content.

    Args:
        path: The file to write.
        suffixes: The allowed suffixes, in lowercase.
        input_paths: The files that must not be overwritten. None entries are ignored.

    Raises:
        InputError: `path` is an input, has another suffix, is in a missing directory, or is not writable.
    """
    check_not_input(path, input_paths)
    if path.suffix.lower() not in suffixes:
        *other_suffixes, last_suffix = suffixes
        choices = f"{', '.join(other_suffixes)} or {last_suffix}" if other_suffixes else last_suffix
        raise InputError(f"cannot write {path}: the name must end in {choices}")
    if not os.path.isdir(directory := _resolve_parent_directory(path) if os.path.islink(path) else path.parent):
        raise InputError(f"cannot write {path}: there is no directory {directory}")
    _stat_writable_path(path)


def check_not_input(path: Path, input_paths: Iterable[str | None]) -> None:
    """Reject `path` if it is one of `input_paths`, under any name. `input_paths` is consumed only if `path` exists."""
    if os.path.exists(path) and any(
        input_path and os.path.exists(input_path) and path.samefile(input_path) for input_path in input_paths
    ):
        raise InputError(f"will not overwrite {path}: it is an input")


def _stat_writable_path(path: Path) -> os.stat_result | None:
    """Return the status of the file at `path`, or None if there is none. Raise if it must not be written."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    if os.path.realpath(path) == os.devnull:
        return status
    if stat.S_ISDIR(status.st_mode):
        problem = "it is a directory"
    elif _is_standard_stream(status):
        problem = "it is the standard output or standard error, which carry the command's messages"
    elif not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
        problem = "it is neither a regular file nor a FIFO"
    elif not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        # A rename ignores the file's mode, and so does os.access for root.
        problem = "it is write-protected"
    else:
        return status
    raise InputError(f"cannot write {path}: {problem}")


def _is_standard_stream(status: os.stat_result) -> bool:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds, with the permissions of the old file.

    Args:
        path: The file to write. A symbolic link is followed, and a FIFO receives the complete content.

    Yields:
        A seekable binary file.

    Raises:
        InputError: `path` is not writable, or a write fails.
    """
    status = _stat_writable_path(path)
    if status and not stat.S_ISREG(status.st_mode):
        import tempfile  # Imported here to keep it out of start-up.

        # A FIFO is written to, not replaced. Writers need to seek, and a failed export must send nothing.
        with _translate_write_errors(path), tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with path.open("wb") as stream:
                shutil.copyfileobj(spool, stream)
        return
    mode = status.st_mode & 0o600 if status else 0o666
    with _reserve_temporary_path(path) as temporary_path:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if status:
                _copy_permissions(path, status, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(os.path.realpath(path))


def _copy_permissions(source: Path, status: os.stat_result, destination: Path) -> None:
    """Copy the owner, group, mode and ACL, as far as the user and the file system allow."""
    destination_status = destination.stat()
    with suppress(OSError):
        if destination_status.st_gid != status.st_gid:
            os.chown(destination, -1, status.st_gid)
        # Not reached if the group cannot be kept, since its permissions would then go to another group.
        shutil.copystat(source, destination)
        os.utime(destination)
        if destination_status.st_uid != status.st_uid:
            os.chown(destination, status.st_uid, -1)


def write_bytes(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


@contextmanager
def create_temporary_directory(path: Path) -> Iterator[str]:
    """Create a scratch directory next to the output file `path`, and remove it when the block exits."""
    with _reserve_temporary_path(path) as temporary_path:
        temporary_path.mkdir(0o700)
        yield str(temporary_path)


def create_scratch_directory() -> "TemporaryDirectory[str]":
    """Create a private directory for another engine's files, which `remove_temporary_files` finds after a kill."""
    import tempfile  # Start-up does not need it.

    prefix, suffix = _format_temporary_name(os.getpid(), "*").split("*")
    with _translate_write_errors(Path("a temporary directory")):
        return tempfile.TemporaryDirectory(suffix, prefix, ignore_cleanup_errors=True)


def remove_temporary_files(output_paths: Iterable[Path], pid: int) -> None:
    """Remove the scratch directories of the killed process `pid`, and its temporary files next to `output_paths`."""
    import tempfile  # Start-up does not need it.

    paths = list(output_paths)
    with suppress(OSError):
        paths.append(Path(tempfile.gettempdir(), "scratch"))
    for path in paths:
        with suppress(OSError):
            for temporary_path in _resolve_parent_directory(path).glob(_format_temporary_name(pid, "*")):
                _remove_path(temporary_path)


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    temporary_path = _resolve_parent_directory(path) / _format_temporary_name(os.getpid(), os.urandom(16).hex())
    with _translate_write_errors(path), _remove_on_termination(temporary_path):
        try:
            yield temporary_path
        finally:
            _remove_path(temporary_path)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _remove_on_termination(temporary_path: Path) -> Iterator[None]:
    """Remove `temporary_path` before a signal ends the process, which runs no `finally` block."""
    # Only the main thread may set handlers. A signal that the application handles or ignores is left alone.
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        candidate
        for candidate in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(candidate) == signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, _handle_termination)
    _active_temporary_paths[temporary_path] = os.getpid()
    try:
        yield
    finally:
        del _active_temporary_paths[temporary_path]
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)


def _handle_termination(signal_number: int, frame: object) -> None:
    for temporary_path, pid in _active_temporary_paths.copy().items():
        if pid == os.getpid():
            _remove_path(temporary_path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def _resolve_parent_directory(path: Path) -> Path:
    return Path(os.path.realpath(path)).parent


def _format_temporary_name(pid: int, token: str) -> str:
    return f".stridescope-{pid}-{token}.part"


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically as a .npz file, or the first of them if `path` ends in .npy."""
    # Imported here to keep them out of start-up.
    import zipfile

    from numpy.lib.format import write_array

    with open_atomic(path) as file:
        if path.suffix.lower() == ".npy":
            write_array(file, next(iter(arrays.values())), allow_pickle=False)
            return
        # Not numpy.savez, whose own parameters would clash with arrays named "file" or "allow_pickle".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    write_array(member, array, allow_pickle=False)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard what native libraries write to standard error in the block."""
    with open(os.dup(2), "wb") as saved_stderr, open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr.fileno(), 2)
