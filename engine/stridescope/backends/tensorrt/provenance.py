"""The names of the ONNX nodes that a TensorRT layer computes."""

import re

from stridescope.backends.tensorrt.files import Layer

INSERTED_COPY_PREFIX = "Reformatting CopyNode for "
OPTIMIZATION_PROFILE_SUFFIX = re.compile(r" \[profile (\d{1,6})\]")

_METADATA_ITEM = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\s*\[ONNX Layer: |\s*$)", re.DOTALL)
_FOREIGN_NODE = re.compile(r"\{ForeignNode\[(.*)\]\}")
_FUSION_SEPARATOR = re.compile(r" \+ | \|\| |, |PWN\(")
_GENERATED_NAME = re.compile(r"\(Unnamed Layer\* |^__my|^_gem[mv]_mha|^\[trainStation|^ONNXTRT_|^(un)?squeeze_| copy$")
_GENERATED_AFFIXES = re.compile(r"^reshape_(?:before|after)_|_myl\d+_\d+$|_clone_\d+$")


def find_source_names(layer: Layer) -> list[str]:
    """Return the names in the layer's Metadata or, without it, those of which its own name consists.

    A layer's name also lists the initializers that it absorbed, which only the model can tell from nodes. Of a region
    that TensorRT's compiler backend took over, it has only the first and the last node.
    """
    names = _METADATA_ITEM.findall(layer.metadata)
    if not names and not layer.name.startswith(INSERTED_COPY_PREFIX):
        name = OPTIMIZATION_PROFILE_SUFFIX.sub("", layer.name)
        region = _FOREIGN_NODE.fullmatch(name)
        parts = _FUSION_SEPARATOR.split(region[1].replace("...", " + ") if region else name)
        parts = [_strip_unmatched_parentheses(part) for part in parts]
        names = [_GENERATED_AFFIXES.sub("", part) for part in parts if not _GENERATED_NAME.search(part)]
    return list(dict.fromkeys(filter(None, names)))


def _strip_unmatched_parentheses(part: str) -> str:
    """Remove the parentheses that close `PWN(`, and keep those of the name itself."""
    excess_count = max(part.count(")") - part.count("("), 0)
    return part[: max(len(part) - excess_count, len(part.rstrip(")")))]
