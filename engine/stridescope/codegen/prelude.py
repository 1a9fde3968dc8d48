"""The part of the prelude that a program needs. The compiler checks every function, even one that nothing calls."""

import re

_FUNCTION = re.compile(r"^(INLINE [^(\n]* (\w+)\(.*\{\n(?:.*\n)*?\}\n)", re.MULTILINE)
_IDENTIFIER = re.compile(r"\w+")


def prepend_prelude(prelude: str, text: str) -> str:
    """Return `text` after `prelude`, without the functions of `prelude` that neither `text` nor a macro reaches."""
    parts = _FUNCTION.split(f"{prelude}\n")
    gaps, functions, names = parts[::3], parts[1::3], parts[2::3]
    used_names = set(_IDENTIFIER.findall(" ".join([text, *gaps])))
    # A function calls only earlier ones.
    for index in reversed(range(len(functions))):
        if names[index] in used_names:
            used_names.update(_IDENTIFIER.findall(functions[index]))
            gaps[index] += functions[index]
    return "".join([*gaps, text])
