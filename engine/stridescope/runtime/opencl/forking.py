"""OpenCL after `fork`. The driver's threads do not exist in the child, so any call there can block forever."""

import ctypes
import os
from weakref import WeakSet

from stridescope.errors import DeviceError

_owners: WeakSet[object] = WeakSet()
_is_driver_loaded = _is_driver_inherited = False


def mark_driver_loaded() -> None:
    global _is_driver_loaded
    _is_driver_loaded = True


def register_owner(owner: object) -> None:
    """Keep `owner` alive in forked children, where releasing its OpenCL objects would block."""
    _owners.add(owner)


def check_not_forked() -> None:
    if _is_driver_inherited:
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after the driver was loaded; start the process with "
            "the 'spawn' or 'forkserver' method and compile there, or fork before the first compile"
        )


def _handle_fork_in_child() -> None:
    global _is_driver_inherited
    _is_driver_inherited = _is_driver_loaded
    for owner in _owners:
        # A reference from a module would be dropped at interpreter shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    if _is_driver_inherited:
        _skip_c_exit_handlers()


def _skip_c_exit_handlers() -> None:
    """End the process after Python's finalization. PoCL's linker has an exit handler that waits for its threads."""
    libc = ctypes.CDLL(None)
    # glibc passes the exit status to these handlers, and runs the most recently registered one first.
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handle_fork_in_child)
