"""Escapes control codes on the standard streams, since printed text may come from a user's file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from stridescope.reports.formatting import escape_control_characters, escape_multiline_text


def print_notice(text: str) -> None:
    print(f"stridescope: {escape_control_characters(text)}", file=sys.stderr)


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_multiline_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escape_standard_streams() -> Iterator[None]:
    """Escape everything that is written to sys.stdout and sys.stderr within the block."""
    # Python sets a stream to None if its descriptor is closed.
    stdout, stderr = (cast(TextIO, stream and _EscapingStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
