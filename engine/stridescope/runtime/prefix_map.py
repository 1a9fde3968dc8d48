"""An immutable mapping that is extended in time proportional to the added items."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import override


class PrefixMap[Key, Value](Mapping[Key, Value]):
    """The first `len(self)` items of a dict that it shares with the maps that extend it."""

    def __init__(self, entries: dict[Key, tuple[int, Value]]) -> None:
        """`entries` has the insertion index and the value of each key."""
        self._entries, self._length = entries, len(entries)

    @staticmethod
    def extend_mapping(base: Mapping[Key, Value], items: Mapping[Key, Value]) -> "PrefixMap[Key, Value]":
        """Return `base` with those of `items` whose keys it lacks. Only its first extension avoids a copy."""
        if isinstance(base, PrefixMap) and len(base._entries) == base._length:
            entries = base._entries
        else:
            entries = {key: (index, value) for index, (key, value) in enumerate(base.items())}
        for key, value in items.items():
            entries.setdefault(key, (len(entries), value))
        return PrefixMap(entries)

    @override
    def __getitem__(self, key: Key) -> Value:
        index, value = self._entries[key]
        if index >= self._length:
            raise KeyError(key)
        return value

    @override
    def __iter__(self) -> Iterator[Key]:
        return iter(list(islice(self._entries, self._length)))

    @override
    def __len__(self) -> int:
        return self._length
