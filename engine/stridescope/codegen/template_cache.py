"""Compiled templates on disk. Compiling a model's templates takes longer than rendering its kernels."""

import sys
from pathlib import Path
from typing import override

import jinja2
from jinja2.bccache import Bucket

from stridescope.cache_files import get_cache_path, read_cache_file, write_cache_file
from stridescope.version import __version__


class TemplateCache(jinja2.BytecodeCache):
    """Jinja's own file cache raises if a file is corrupt or its directory is read-only."""

    @override
    def load_bytecode(self, bucket: Bucket) -> None:
        if data := read_cache_file(_get_path(bucket)):
            bucket.bytecode_from_string(data)

    @override
    def dump_bytecode(self, bucket: Bucket) -> None:
        write_cache_file(_get_path(bucket), bucket.bytecode_to_string())


def _get_path(bucket: Bucket) -> Path:
    return get_cache_path("templates", repr((bucket.key, __version__, jinja2.__version__, sys.version)))
