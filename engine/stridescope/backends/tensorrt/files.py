"""Parsing of TensorRT's layer information and of trtexec's profile."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from stridescope.errors import InputError
from stridescope.files import read_text
from stridescope.ir.types import MAX_NODE_COUNT, MAX_RANK

type _Milliseconds = Annotated[float, Meta(ge=0, le=1e12)]
type _Sizes = Annotated[list[int], Meta(max_length=MAX_RANK)]

# trtexec writes one entry per line, does not escape its name, and divides by a total that may be 0.
_TRTEXEC_ENTRY = re.compile(r'^, \{ "name" : "(.*)", ("timeMs" : [^{}]*?)(?:, "percentage" : \S+)? \}$', re.MULTILINE)
_STRUCTURAL_KEYS = ("Name", "LayerType", "Inputs", "Outputs", "Constants", "Metadata", "TacticName", "ParameterType")


class Tensor(Struct, rename="pascal"):
    name: str
    dimensions: _Sizes | None = None
    """A dynamic size is -1."""
    format_and_datatype: str = field(name="Format/Datatype", default="")
    """Version 11 has `format` and `datatype` instead."""
    format: str = ""
    datatype: str = ""
    io_datatype: str = field(name="DataType", default="")
    """The spelling of `datatype` in "I/O Tensors"."""
    io_mode: str = field(name="IOMode", default="")
    strides: _Sizes | None = None

    @property
    def description(self) -> str:
        return " ".join(filter(None, (self.format_and_datatype, self.datatype or self.io_datatype, self.format)))


class Weights(Struct, rename="pascal"):
    type: str = ""
    count: Annotated[int, Meta(ge=0)] = 0


class Layer(Struct, rename="pascal"):
    name: str
    layer_type: str = ""
    """Empty unless the engine was built with detailed profiling verbosity."""
    parameter_type: str = ""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    constants: list[Tensor] = []
    metadata: str = ""
    tactic_name: str = ""
    weights: Weights | None = None
    bias: Weights | None = None
    parameters: dict[str, Any] = {}
    """The layer's other fields."""


class LayerInfo(Struct):
    layers: Annotated[list[str | dict[str, Any]], Meta(min_length=1, max_length=MAX_NODE_COUNT)] = field(name="Layers")
    bindings: list[str] = field(name="Bindings", default=[])
    io_tensors: list[Tensor] = field(name="I/O Tensors", default=[])


class LayerTime(Struct, rename="camel"):
    name: str
    average_ms: _Milliseconds
    median_ms: _Milliseconds | None = None
    """Absent from the profiles of early versions."""


def read_layers(path: Path) -> tuple[list[Layer], list[Tensor]]:
    """Return the engine's layers in execution order, and its inputs and outputs.

    Raises:
        InputError: The file is unreadable or corrupt.
    """
    try:
        # Metadata has unescaped control characters in some versions.
        content = json.loads(read_text(path), strict=False)
        info = msgspec.convert({"Layers": content} if isinstance(content, list) else content, LayerInfo)
        layers = [_convert_layer(entry) for entry in info.layers]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt, or is not TensorRT's layer information: {error}") from error
    return layers, info.io_tensors or [Tensor(name) for name in info.bindings]


def _convert_layer(entry: str | dict[str, Any]) -> Layer:
    if isinstance(entry, str):
        return Layer(entry)
    # Some layer types use these keys for a number.
    fields = {key: value for key, value in entry.items() if key not in ("Weights", "Bias") or isinstance(value, dict)}
    layer = msgspec.convert(fields, Layer)
    layer.parameters = {key: value for key, value in entry.items() if key not in _STRUCTURAL_KEYS}
    return layer


def read_layer_times(path: Path) -> list[LayerTime]:
    """Return the entries of a profile in execution order.

    Raises:
        InputError: The file is unreadable or corrupt, or has no entry.
    """
    text = _TRTEXEC_ENTRY.sub(lambda match: f', {{ "name": {json.dumps(match[1])}, {match[2]} }}', read_text(path))
    try:
        entries = msgspec.convert(json.loads(text, strict=False), list[dict[str, Any]])
        times = msgspec.convert([entry for entry in entries if entry.keys() != {"count"}], list[LayerTime])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt, or is not a profile from trtexec --exportProfile: {error}") from error
    if not times:
        raise InputError(f"{path} times no layer; run trtexec with --exportProfile and --separateProfileRun")
    return times
