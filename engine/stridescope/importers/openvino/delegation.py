"""Running a layer that Stridescope cannot lower in OpenVINO, as a network of that one layer."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from xml.etree.ElementTree import Element, SubElement, tostring

from stridescope.errors import InputError, ModelError
from stridescope.importers.lazy_weights import validate_tensor_type
from stridescope.importers.openvino.ops.registry import IrOp, format_element_type, parse_element_type
from stridescope.ir.types import Array, TensorType
from stridescope.lowering.control import UNKNOWN_DIM, call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.host import DelegatedCall

_STATEFUL_OPS = frozenset({"RandomUniform", "Multinomial", "ReadValue", "Assign", "PagedAttentionExtension"})
"""Their results do not depend on their inputs alone."""


def delegate_layer(
    op: IrOp, emit: Emitter, inputs: Sequence[Value], declared_types: Sequence[TensorType | None], reason: str
) -> Sequence[Value] | None:
    """Implements `Composite.delegate`."""
    is_self_contained = op.opset and op.is_output_used and not op.bodies and op.name not in _STATEFUL_OPS
    if not is_self_contained or any(x.type.declared_dtype for x in inputs) or not find_spec("openvino"):
        return None
    # Slow to import, and few models need it.
    from stridescope.backends.openvino.runner import compile_network

    fed_inputs = [x for x in inputs if not _is_embedded(x)]
    try:
        compiled = compile_network(*_build_network(op, inputs))
        types = []
        for port in compiled.outputs:
            shape = tuple(size.get_length() if size.is_static else UNKNOWN_DIM for size in port.partial_shape)
            element_type = parse_element_type(port.element_type.get_type_name())
            if element_type.declared_dtype or port.partial_shape.rank.is_dynamic:
                return None
            types.append(validate_tensor_type("result", element_type.with_shape(shape)))
    except (RuntimeError, ModelError):
        return None
    load_weights = cache(lambda: [x.weight and x.weight.load() for x in fed_inputs])

    def compute_results(*arrays: Array) -> list[Array]:
        remaining = iter(arrays)
        feeds = [next(remaining) if weight is None else weight for weight in load_weights()]
        try:
            return list(compiled.create_infer_request().infer(feeds).to_tuple())
        except RuntimeError as error:
            raise InputError(f"OpenVINO failed: {str(error).strip().splitlines()[-1]}") from error

    host_reason, variables = f"OpenVINO computes it, because {reason}.", [x for x in fed_inputs if not x.weight]
    return call_host(emit, op.title, host_reason, compute_results, variables, *types, op_class=DelegatedCall)


IrOp.delegate = delegate_layer  # type: ignore[assignment, method-assign]


def _is_embedded(x: Value) -> bool:
    """OpenVINO's shape inference reads small constants. Larger ones stay on disk until a run."""
    return x.weight is not None and x.type.is_small


def _build_network(op: IrOp, inputs: Sequence[Value]) -> tuple[bytes, bytes]:
    """Return the contents of the .xml and the .bin file."""
    net = Element("net", name="layer", version="11")
    layers, edges, weights = SubElement(net, "layers"), SubElement(net, "edges"), bytearray(8)

    def add_layer(
        type: str, opset: int, data: dict[str, str], sources: Sequence[tuple[str, str]], output_count: int
    ) -> list[tuple[str, str]]:
        layer_id = str(len(layers))
        layer = SubElement(layers, "layer", id=layer_id, name=layer_id, type=type, version=f"opset{opset}")
        SubElement(layer, "data", data)
        input_ports, output_ports = SubElement(layer, "input"), SubElement(layer, "output")
        for index, (source, port) in enumerate(sources):
            SubElement(input_ports, "port", id=str(index))
            edge = {"from-layer": source, "from-port": port, "to-layer": layer_id, "to-port": str(index)}
            SubElement(edges, "edge", edge)
        ports = [str(len(sources) + index) for index in range(output_count)]
        output_ports.extend([Element("port", id=port, precision="UNSPECIFIED") for port in ports])
        return [(layer_id, port) for port in ports]

    sources = []
    for x in inputs:
        shape = ",".join(str(size) if isinstance(size, int) else "?" for size in x.shape)
        data = {"element_type": format_element_type(x.type), "shape": shape}
        if x.weight and _is_embedded(x):
            content = x.weight.load().tobytes()
            data |= {"offset": str(len(weights)), "size": str(len(content))}
            weights += content + bytes(-len(content) % 8)
        sources += add_layer("Const" if "offset" in data else "Parameter", 1, data, (), 1)
    for output in add_layer(op.name, op.opset, op.raw_attributes, sources, len(op.is_output_used)):
        add_layer("Result", 1, {}, [output], 0)
    return tostring(net), bytes(weights)
