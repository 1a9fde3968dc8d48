"""Conversion of OpenVINO's exceptions, whose messages hold a C++ call stack, to one-line errors."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from stridescope.errors import ModelError, StridescopeError

_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:?|FrontEnd API failed with \w+:")
_MAX_MESSAGE_LENGTH = 400


@contextmanager
def translate_errors(action: str, error_type: type[StridescopeError] = ModelError) -> Iterator[None]:
    """Raise `error_type` for an exception of OpenVINO. `action` completes "OpenVINO cannot ..."."""
    try:
        yield
    except RuntimeError as error:
        cause = _SOURCE_LOCATION.sub("", str(error))
        # A failed conversion lists each node before its summary.
        cause = cause.rpartition("Summary:")[2].partition("To facilitate the conversion")[0].replace("-- ", "")
        raise error_type(f"OpenVINO cannot {action}: {textwrap.shorten(cause, _MAX_MESSAGE_LENGTH)}") from error
