"""A decoder's cache: the inputs that the caller feeds back from the previous run's outputs. It is inferred."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridescope.document import Document, InputRecord, NodeRecord, Size, TensorRecord
from stridescope.reports.layout import get_input_ports, merge_run_record, replay_stages

_PAST_PREFIX = re.compile(r"past(_key_values?)?")
_TOKEN_INPUT_NAMES = ("decoder_input_ids", "input_ids", "inputs_embeds")


class DecoderCache(NamedTuple):
    output_names: list[str]
    past_dims: list[str]
    """The dims that count cached tokens. Empty if the state has a fixed size."""
    token_input: InputRecord | None
    """The input of new tokens, whose shape starts with the batch size and the token count."""


def find_cache(document: Document) -> DecoderCache | None:
    """Return the cache, or None if the model has none.

    An output is part of it if it is an input that has grown along a dynamic dim, or if the two names follow a
    convention: `past_key_values.N` and `present.N`, or `NAME` and `NAME.next`.
    """
    if not (model := document["model"]):
        return None
    outputs = _get_output_tensors(replay_stages(document["stages"]))
    shapes = {name: outputs[name]["shape"] if name in outputs else None for name in model["outputs"]}
    names_by_input_shape = _index_grown_outputs(shapes, model["dims"])
    output_names: dict[str, None] = {}
    past_dims: dict[str, None] = {}
    other_inputs = []
    for record in model["inputs"]:
        name, shape = record["name"], record["shape"]
        grown = names_by_input_shape.get(tuple(shape), {})
        candidates = {f"{name}.next", _PAST_PREFIX.sub("present", name, count=1)} - {name}
        conventional_names = sorted(candidates & shapes.keys())
        output_names |= dict.fromkeys([*grown, *conventional_names])
        # A cross-attention cache comes back with the length that it had.
        kept_sizes = {size for output_name in conventional_names for size in shapes[output_name] or ()}
        dynamic_sizes = [size for size in shape[1:] if isinstance(size, str) and size in model["dims"]]
        if grown:
            past_dims |= dict.fromkeys(grown.values())
        elif conventional_names and "encoder" not in name:
            past_dims |= dict.fromkeys(size for size in dynamic_sizes[-1:] if size not in kept_sizes)
        elif not conventional_names and not _PAST_PREFIX.match(name):
            other_inputs.append(record)
    if not output_names:
        return None
    return DecoderCache(list(output_names), list(past_dims), _find_token_input(other_inputs))


def _index_grown_outputs(
    shapes: Mapping[str, Sequence[Size] | None], dims: Sequence[str]
) -> dict[tuple[Size, ...], dict[str, str]]:
    """For each output with a size `dim + other`, return its name and that dim under the shape that has `dim` there."""
    index: dict[tuple[Size, ...], dict[str, str]] = {}
    for name, shape in shapes.items():
        for axis, size in enumerate(shape if shape and len(shape) >= 3 else ()):
            terms = [term.strip() for term in str(size).split("+")]
            for dim in filter(dims.__contains__, terms if len(terms) == 2 else ()):
                assert shape is not None
                index.setdefault((*shape[:axis], dim, *shape[axis + 1 :]), {})[name] = dim
    return index


def _find_token_input(inputs: Sequence[InputRecord]) -> InputRecord | None:
    candidates = {
        record["name"]: record
        for record in inputs
        if len(record["shape"]) >= 2 and not any(word in record["name"].lower() for word in ("mask", "encoder"))
    }
    name = next(filter(candidates.__contains__, (*_TOKEN_INPUT_NAMES, *candidates)), None)
    return None if name is None else candidates[name]


def _get_output_tensors(nodes: Mapping[str, NodeRecord]) -> dict[str, TensorRecord]:
    """Return the tensor of each graph output, by the output's name."""
    tensors = {}
    for node in nodes.values():
        if node["category"] == "io" and node["inputs"]:
            source_id, port = get_input_ports(node)[0]
            if source_id in nodes and port < len(nodes[source_id]["outputs"]):
                tensors[node["name"]] = nodes[source_id]["outputs"][port]
    return tensors


def count_cache_bytes(document: Document, cache: DecoderCache | None) -> int | None:
    """Return the size of the cache after the document's run: 0 without a cache, and None if a size is unknown."""
    if cache is None:
        return 0
    tensors = _get_output_tensors(merge_run_record(replay_stages(document["stages"]), document["outcome"]))
    sizes = [tensors[name]["bytes"] if name in tensors else None for name in cache.output_names]
    return None if None in sizes else sum(filter(None, sizes))
