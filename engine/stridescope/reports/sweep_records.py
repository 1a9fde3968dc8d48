"""The request and the result of a sweep, as plain data."""

from typing import NamedTuple, TypedDict

MAX_SIZE_COUNT = 256
CONTEXT_AXIS = "context length"


class SweepSpec(NamedTuple):
    dims: tuple[str, ...] = ()
    """The dims that all get each size. If there are none, the context length of a decoder is swept."""
    sizes: tuple[int, ...] = ()
    """If empty, sizes are chosen around the current one."""


class VerdictChange(TypedDict):
    """The nodes whose in-place verdict changed in the same way since the previous size."""

    op: str
    before: str
    after: str
    rule: str
    reason: str
    """That of the first node."""
    nodes: list[str]


class SweepPoint(TypedDict):
    """None means unknown. If `error` is set, the model does not accept this size, and nothing else is known."""

    size: int
    error: str | None
    dims: dict[str, int]
    latency_ms: float | None
    latency_spread_ms: float | None
    kernel_time_ms: float | None
    tokens_per_second: float | None
    weight_bytes: int | None
    activation_bytes: int | None
    cache_bytes: int | None
    copy_kernels: int | None
    changes: list[VerdictChange]


class SweepSeries(TypedDict):
    name: str
    """For a decoder, "prefill" or "decode"; otherwise "run"."""
    points: list[SweepPoint]


class SweepResult(TypedDict):
    axis: str
    """The swept dims, or "context length"."""
    device: str | None
    series: list[SweepSeries]
