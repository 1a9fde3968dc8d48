"""User overrides of the passes' decisions, and their JSON file format. The file never contains kernel source."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stridescope.errors import InputError
from stridescope.files import read_text, write_bytes

FORMAT_VERSION = 1
OVERRIDE_KINDS = {
    "in-place": "force in-place",
    "no-in-place": "forbid in-place",
    "no-fusion": "forbid fusion",
    "format": "force the format",
    "kernel": "force the kernel",
    "f32": "force f32",
    "skip": "skip the pass",
    "waive": "waive the rule",
}
KINDS_WITH_VALUE = ("format", "kernel", "skip", "waive")
ALL_NODES = "*"
"""The `node` of a waiver that applies to the whole model."""
_REPEATABLE_KINDS = ("skip", "waive")


@dataclass(frozen=True)
class Override:
    """A decision that is forced at one node, for `compile(overrides=...)` and `Debugger.what_if`.

    Args:
        node: The node's id. For "waive", "*" stands for every node.
        kind: "in-place", "no-in-place", "no-fusion", "format", "kernel", "f32", "skip" or "waive".
        value: The name of the format, kernel, pass or rule for "format", "kernel", "skip" and "waive"; otherwise empty.

    Raises:
        InputError: `kind` is unknown, `value` is missing or not allowed for that kind, or `node` is "*" for another
            kind than "waive".
    """

    node: str
    kind: str
    value: str = ""

    def __post_init__(self) -> None:
        if self.kind not in OVERRIDE_KINDS:
            raise InputError(f"unknown kind of override {self.kind!r}; choose from {', '.join(OVERRIDE_KINDS)}")
        if bool(self.value) != (self.kind in KINDS_WITH_VALUE):
            raise InputError(f"the override {self.kind} at {self.node} {'takes no' if self.value else 'needs a'} value")
        if self.node == ALL_NODES and self.kind != "waive":
            raise InputError(f"the override {self.kind} needs a node; only a waiver can apply to the whole model")

    def __str__(self) -> str:
        scope = f"at {self.node}" if self.node_id else "in the whole model"
        return " ".join(filter(None, (OVERRIDE_KINDS[self.kind], self.value, scope)))

    @property
    def node_id(self) -> str | None:
        """`node`, or None if the override applies to the whole model."""
        return None if self.node == ALL_NODES else self.node

    def conflicts_with(self, other: "Override") -> bool:
        """Whether only one of them can apply: a node has one verdict, format and kernel, but many skips and waivers."""
        is_same_decision = self.kind.removeprefix("no-") == other.kind.removeprefix("no-")
        return self == other or (self.kind not in _REPEATABLE_KINDS and self.node == other.node and is_same_decision)


def merge_overrides(existing: Iterable[Override], *added: Override) -> tuple[Override, ...]:
    """Return the overrides of `existing` that conflict with none of `added`, followed by `added`."""
    return (*(override for override in existing if not any(other.conflicts_with(override) for other in added)), *added)


def serialize_overrides(overrides: Iterable[Override]) -> str:
    rows = [{key: value for key, value in asdict(override).items() if value} for override in overrides]
    return json.dumps({"format_version": FORMAT_VERSION, "overrides": rows}, indent=2) + "\n"


def write_overrides(path: Path, overrides: Iterable[Override]) -> None:
    write_bytes(path, serialize_overrides(overrides).encode())


def read_overrides(path: str | Path) -> tuple[Override, ...]:
    """Read an overrides file. Of two overrides that conflict, the later one applies.

    Raises:
        InputError: The file cannot be read, is not an overrides file, or has another `format_version`.
    """
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        position = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path} is not an overrides file: invalid JSON{position}") from error
    if not isinstance(content, dict) or not isinstance(content.get("overrides"), list):
        raise InputError(f'{path} is not an overrides file: it has no list of "overrides"')
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version!r}; this Stridescope reads {FORMAT_VERSION}")
    return parse_override_entries(content["overrides"], str(path))


def parse_override_entries(entries: Iterable[Any], path: str) -> tuple[Override, ...]:
    """Raise InputError if one of the `entries` of the file `path` is invalid."""
    overrides: tuple[Override, ...] = ()
    for number, row in enumerate(entries, 1):
        has_valid_keys = isinstance(row, dict) and {"node", "kind"} <= row.keys() <= {"node", "kind", "value"}
        if not has_valid_keys or not all(isinstance(value, str) for value in row.values()):
            raise InputError(f'override {number} in {path} must have the strings "node", "kind" and optionally "value"')
        overrides = merge_overrides(overrides, Override(**row))
    return overrides
