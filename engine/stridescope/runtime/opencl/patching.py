"""Limiting a change to process-wide state, such as the environment, to one block."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager


@contextmanager
def patch_item[Value](mapping: MutableMapping[str, Value], key: str, value: Value) -> Iterator[None]:
    """Set one item, and restore it on exit. Unlike `mock.patch.dict`, this keeps concurrent changes to other items."""
    original = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if original is None:
            del mapping[key]
        else:
            mapping[key] = original
