"""The operations of an OpenVINO model without their weights, read from IR text or from a loaded model."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from stridescope.backends.openvino.quantization import LEVEL_DTYPES
from stridescope.backends.openvino.runtime_tensors import read_port_shape
from stridescope.document import Size

_DTYPES_BY_PRECISION = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "boolean": "bool", "unspecified": None}


class Port(NamedTuple):
    operation_index: int
    output_index: int


class OperationOutput(NamedTuple):
    names: tuple[str, ...]
    dtype: str | None
    shape: tuple[Size, ...] | None = None


@dataclass
class Operation:
    name: str
    type: str
    inputs: list[Port]
    outputs: list[OperationOutput]
    fused_names: list[str] = field(default_factory=list)
    """The names of the operations that the passes replaced with it."""
    attributes: dict[str, str] = field(default_factory=dict)
    may_be_unscaled: bool = False
    """Whether it may compute on quantization levels, because a pass can have moved their scale after it."""


def _translate_precision(precision: str) -> str | None:
    return _DTYPES_BY_PRECISION.get(precision.lower(), precision.lower())


def read_model_operations(ordered_nodes: list[Any]) -> list[Operation]:
    """Read the result of `Model.get_ordered_ops`, without shapes or attributes."""
    indices = {node.get_instance_id(): index for index, node in enumerate(ordered_nodes)}
    return [
        Operation(
            name=node.get_friendly_name(),
            type=node.get_type_name(),
            inputs=[Port(indices[port.get_node().get_instance_id()], port.get_index()) for port in node.input_values()],
            outputs=[
                OperationOutput(tuple(port.get_names()), _translate_precision(port.get_element_type().get_type_name()))
                for port in node.outputs()
            ],
        )
        for node in ordered_nodes
    ]


def read_xml_operations(net: Element) -> list[Operation]:
    """Read IR that OpenVINO has serialized, in which the layers are in topological order."""
    layers = net.findall("layers/layer")
    ports = {
        (layer.get("id"), port.get("id")): Port(index, output_index)
        for index, layer in enumerate(layers)
        for output_index, port in enumerate(layer.iterfind("output/port"))
    }
    inputs = defaultdict[str | None, list[Port]](list)
    for edge in sorted(net.iterfind("edges/edge"), key=lambda edge: int(edge.attrib["to-port"])):
        inputs[edge.get("to-layer")].append(ports[edge.get("from-layer"), edge.get("from-port")])
    operations = [_read_layer(layer, inputs[layer.get("id")]) for layer in layers]
    _mark_unscaled_operations(operations)
    return operations


def _mark_unscaled_operations(operations: list[Operation]) -> None:
    """The pass that moves a scale gives the tensor's names to the Multiply, but leaves the operation its own name."""
    for operation in operations:
        if not any(output.names for output in operation.outputs):
            producers = (operations[port.operation_index] for port in operation.inputs)
            operation.may_be_unscaled = any(
                producer.may_be_unscaled or is_quantizer(producer) for producer in producers
            )


def is_quantizer(operation: Operation) -> bool:
    return operation.type in ("FakeQuantize", "Subgraph") and operation.outputs[0].dtype in LEVEL_DTYPES


def _read_layer(layer: Element, inputs: list[Port]) -> Operation:
    fused_names = [
        name
        for attribute in layer.iterfind("rt_info/attribute")
        if attribute.get("name") == "fused_names"
        for name in attribute.get("value", "").split(", ")
    ]
    # The body of any other layer has its own namespace.
    if layer.get("type") == "Subgraph":
        for inner_layer in layer.iterfind("body/layers/layer"):
            if inner_layer.get("type") not in ("Parameter", "Result", "Const"):
                fused_names += [inner_layer.get("name", ""), *_read_layer(inner_layer, []).fused_names]
    data = layer.find("data")
    return Operation(
        name=layer.get("name", ""),
        type=layer.get("type", ""),
        inputs=inputs,
        outputs=[
            OperationOutput(
                _split_names(port.get("names", "")),
                _translate_precision(port.get("precision", "unspecified")),
                read_port_shape(port),
            )
            for port in layer.iterfind("output/port")
        ],
        fused_names=fused_names,
        attributes={} if data is None else data.attrib,
    )


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name)
