"""Cached hashes for the immutable values that are keys of caches in per-node code."""

from typing import Any

_ATTRIBUTE_NAME = "_hash"


def cache_hash[Value](cls: type[Value]) -> type[Value]:
    """Make each instance of the frozen dataclass `cls` compute its hash once."""
    compute_hash: Any = cls.__hash__

    def get_hash(self: Any) -> Any:
        try:
            return self._hash
        except AttributeError:
            return vars(self).setdefault(_ATTRIBUTE_NAME, compute_hash(self))

    def get_state(self: Any) -> dict[str, Any]:
        # A string has a different hash in each process.
        return {name: value for name, value in vars(self).items() if name != _ATTRIBUTE_NAME}

    cls.__hash__, cls.__getstate__ = get_hash, get_state  # type: ignore[method-assign]
    return cls
