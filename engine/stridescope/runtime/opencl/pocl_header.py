"""The declarations of only those built-in functions that a program names.

PoCL parses the 15,000 declarations of `opencl-c.h` for each program, which takes longer than compiling a small one.
"""

import re
from functools import cache
from importlib import metadata

SKIP_HEADER_OPTION = "-D_OPENCL_H_"
"""Defines the include guard of the header."""
_DISTRIBUTION_NAME = "pocl-binary-distribution"
_HEADER_PATH = "pocl_binary_distribution/.libs/share/pocl/include/opencl-c.h"
_COMMENT_PATTERN = r"//.*|/\*(?s:.*?)\*/"
_DIRECTIVE_PATTERN = r"(#(?:.*\\\n)*.*)"


def prepend_declarations(source: str, platform_version: str) -> str | None:
    """Return `source` in the form that builds with `SKIP_HEADER_OPTION`, or None if the header is unknown."""
    if not (items := _read_header_items(platform_version)):
        return None
    names = {"", *re.findall(r"\w+", re.sub(_COMMENT_PATTERN, " ", source))}
    return "\n".join([*(text for text, name in items if name in names), "#line 1", source])


@cache
def _read_header_items(platform_version: str) -> list[tuple[str, str]]:
    """Return the header's directives and declarations, each with its name. Only the PoCL from pip has any."""
    try:
        distribution = metadata.distribution(_DISTRIBUTION_NAME)
        text = distribution.locate_file(_HEADER_PATH).read_text(encoding="utf-8")
    except (metadata.PackageNotFoundError, OSError):
        return []
    if f"PoCL {distribution.version} " not in platform_version:
        return []
    items = []
    for part in re.split(_DIRECTIVE_PATTERN, re.sub(_COMMENT_PATTERN, "", text)):
        if not part.startswith("#"):
            items += [(f"{item.lstrip()};", item.partition("(")[0].split()[-1]) for item in part.split(";")[:-1]]
        elif not part.startswith("#include"):
            items.append((part, ""))
    # The first two directives and the last one are the include guard.
    return items[2:-1]
