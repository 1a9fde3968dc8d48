"""The inputs of passes and rules besides the graph: the target device and the user's options."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from stridescope.ir.decisions import Decision
from stridescope.options import Options
from stridescope.overrides import ALL_NODES, Override
from stridescope.target import Target

type _OverrideKey = tuple[str, str, str]
_CUSTOM_SOURCE_KIND = "source"


@dataclass(frozen=True)
class PassConfig:
    """Passes read `overrides` and `kernels` only through the methods, which record each query for `is_equivalent`."""

    target: Target
    policy: str
    precision: str = "f32"
    overrides: tuple[Override, ...] = ()
    kernels: tuple[tuple[str, str], ...] = ()
    """Custom kernels, as pairs of a node name and OpenCL C source."""
    _queried_keys: set[_OverrideKey] = field(default_factory=set, init=False, compare=False, repr=False)
    _queried_kinds: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    @staticmethod
    def from_options(target: Target, options: Options) -> "PassConfig":
        return PassConfig(target, options.policy, options.precision, options.overrides, options.kernels)

    @property
    def is_openvino_policy(self) -> bool:
        return self.policy.startswith("openvino")

    @cached_property
    def _override_keys(self) -> frozenset[_OverrideKey]:
        return frozenset((override.node, override.kind, override.value) for override in self.overrides)

    @cached_property
    def _entries_by_kind(self) -> dict[str, list[tuple[str, str]]]:
        entries = {_CUSTOM_SOURCE_KIND: list(self.kernels)}
        for override in self.overrides:
            entries.setdefault(override.kind, []).append((override.node, override.value))
        return entries

    def is_equivalent(self, other: "PassConfig") -> bool:
        """Return whether `other` has the same result for every query that this config has answered."""
        return (
            (self.target, self.policy, self.precision) == (other.target, other.policy, other.precision)
            and self._queried_keys.isdisjoint(self._override_keys ^ other._override_keys)
            and all(self._entries_by_kind.get(kind) == other._entries_by_kind.get(kind) for kind in self._queried_kinds)
        )

    def has_override(self, node_id: str, kind: str, value: str = "") -> bool:
        self._queried_keys.add(key := (node_id, kind, value))
        return key in self._override_keys

    def has_any_override(self, kind: str) -> bool:
        self._queried_kinds.add(kind)
        return kind in self._entries_by_kind

    def has_waiver(self, rule_id: str, *node_ids: str) -> bool:
        """Return whether an override waives `rule_id` at one of `node_ids`, or in the whole model."""
        return any(self.has_override(node_id, "waive", rule_id) for node_id in (ALL_NODES, *node_ids))

    def get_forced_values(self, kind: str) -> dict[str, str]:
        """Return the value of each override of `kind`, by node id."""
        return dict(self._entries_by_kind[kind]) if self.has_any_override(kind) else {}

    def get_custom_sources(self) -> dict[str, str]:
        """Return the source of each custom kernel, by node name."""
        return self.get_forced_values(_CUSTOM_SOURCE_KIND)

    def check_overrides(self, pass_name: str, node_id: str, fused_ids: Iterable[str] = ()) -> Decision | None:
        """Return the rejection to record if an override prevents a rewrite, else None.

        Args:
            pass_name: The pass that would do the rewrite, as a `skip` override names it.
            node_id: The node that the decision is recorded for.
            fused_ids: The nodes that the rewrite would fuse, each checked for a `no-fusion` override.
        """
        if self.has_override(node_id, "skip", pass_name):
            return Decision.create_rejected(node_id, "override", f"An override disables {pass_name} for this node.")
        if blocked_id := next((fused_id for fused_id in fused_ids if self.has_override(fused_id, "no-fusion")), None):
            reason = f"An override forbids fusing {blocked_id}."
            return Decision.create_rejected(node_id, "override", reason, blocked_id)
        return None
