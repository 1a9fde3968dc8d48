"""A run's memory, divided into weights, activations and cache."""

from typing import TypedDict

from stridescope.document import Document
from stridescope.reports import formatting
from stridescope.reports.summary.cache import count_cache_bytes, find_cache


class MemorySummary(TypedDict):
    """None means unknown."""

    weight_bytes: int | None
    """The plan's constants or, if the engine does not expose those, the file's initializers."""
    weights_from: str | None
    """Either "plan" or "file"."""
    activation_bytes: int | None
    """The arena without the cache."""
    cache_bytes: int | None
    """The cache outputs. 0 if the model has no cache."""


def summarize_memory(document: Document) -> MemorySummary:
    run, model = document["outcome"], document["model"]
    buffers = run["buffers"] if run else []
    cache_bytes = count_cache_bytes(document, find_cache(document))
    activation_bytes = run["summary"]["arena_bytes"] if run else None
    # Only an engine that lists its buffers shows that the outputs are in the arena.
    if activation_bytes is not None and buffers:
        activation_bytes = None if cache_bytes is None else max(activation_bytes - cache_bytes, 0)
    weight_bytes, weights_from = None, None
    if buffers:
        weight_bytes, weights_from = sum(buffer["bytes"] for buffer in buffers if buffer["kind"] == "constant"), "plan"
    if not weight_bytes and model and (file_record := model.get("file")):
        weight_bytes, weights_from = file_record["weight_bytes"], "file"
    return MemorySummary(
        weight_bytes=weight_bytes, weights_from=weights_from, activation_bytes=activation_bytes, cache_bytes=cache_bytes
    )


def list_memory_parts(memory: MemorySummary) -> list[tuple[str, int | None]]:
    """Return the label and the size of each part. A model without a cache has two parts."""
    parts = [
        ("weights (as in the file)" if memory["weights_from"] == "file" else "weights", memory["weight_bytes"]),
        ("activations", memory["activation_bytes"]),
    ]
    return parts if memory["cache_bytes"] == 0 else [*parts, ("cache", memory["cache_bytes"])]


def format_memory_parts(memory: MemorySummary) -> list[str]:
    return [f"{label} {formatting.format_bytes(size) or 'unknown'}" for label, size in list_memory_parts(memory)]
