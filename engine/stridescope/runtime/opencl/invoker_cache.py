"""Creating kernels without pyopencl's on-disk invoker cache.

An invoker is the function that pyopencl generates to set a kernel's arguments. `pyopencl.invoker` opens a database of
them when it is imported, and no kernel can be created while that database is corrupt, read-only or full. The only
public switch, PYOPENCL_NO_CACHE, disables all of pyopencl's caching for the whole process.

So a private copy of that module, with an in-memory cache, stands in for it only while one of our kernels is created.
The rest of the process keeps pyopencl's own behavior. test_driver_workarounds.py checks the private names used here.
"""

import sys
import threading
from collections.abc import Sequence
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any, override

import pyopencl as cl

from stridescope.runtime.opencl.patching import patch_item

_MODULE_NAME = "pyopencl.invoker"
_NO_CACHE_FLAG = "_PYOPENCL_NO_CACHE"


class _InMemoryInvokerCache(dict[tuple[Any, ...], Any]):
    """A key starts with the kernel's name, which only labels the invoker, so equal parameter lists share one entry."""

    @override
    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        return super().__getitem__(key[1:])

    def store_if_not_present(self, key: tuple[Any, ...], invoker: Any) -> None:
        self[key[1:]] = invoker


def _load_private_module() -> ModuleType:
    spec = find_spec(_MODULE_NAME)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    with patch_item(vars(cl), _NO_CACHE_FLAG, True):
        spec.loader.exec_module(module)
    vars(module)["invoker_cache"] = _InMemoryInvokerCache()
    return module


_private_module = _load_private_module()
_lock = threading.Lock()


def create_kernel(program: cl.Program, name: str) -> cl.Kernel:
    with _lock, patch_item(sys.modules, _MODULE_NAME, _private_module):
        return cl.Kernel(program, name)


def set_scalar_dtypes(kernel: cl.Kernel, dtypes: Sequence[Any]) -> None:
    """Declare the dtype of each scalar parameter, with None for a buffer. pyopencl then sets them 30 times faster."""
    with _lock, patch_item(sys.modules, _MODULE_NAME, _private_module):
        kernel.set_scalar_arg_dtypes(dtypes)
