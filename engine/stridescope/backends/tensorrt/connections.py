"""The edges between TensorRT's layers, which follow tensor names. Several layers may write one name."""

import math
from collections import defaultdict
from collections.abc import Sequence

from stridescope.backends.graph import EngineNode, EngineTensor
from stridescope.backends.tensorrt.files import Layer, Tensor
from stridescope.backends.tensorrt.tensors import decode_tensor


class GraphConnector:
    """Builds a graph in which each write has its own tensor, from layers that are added in execution order."""

    def __init__(self, io_tensors: Sequence[Tensor]) -> None:
        self.nodes: list[EngineNode] = []
        self.has_partial_writes = False
        """Whether some layer reads a tensor of which several layers wrote parts."""
        self._io_tensors = {tensor.name: tensor for tensor in io_tensors}
        self._writes: defaultdict[str, list[EngineTensor]] = defaultdict(list)
        self._producers: dict[str, EngineNode] = {}
        self._read_names: set[str] = set()
        for tensor in io_tensors:
            if tensor.io_mode.lower() == "input":
                self._add_source(tensor, is_input=True)

    def add_layer(self, layer: Layer, node: EngineNode) -> None:
        node.inputs = [name for tensor in (*layer.inputs, *layer.constants) for name in self._read_tensor(tensor)]
        for role, weights in (("weights", layer.weights), ("bias", layer.bias)):
            if weights and weights.count:
                # The file has only their number, so they are one flat array.
                self._add_source(Tensor(f"{role} of {layer.name}", [weights.count], weights.type), is_input=False)
                node.inputs.append(self.nodes[-1].outputs[0].name)
        if node.kind == "reorder" and not node.origin and node.inputs:
            node.origin = list(self._producers[node.inputs[0]].origin)
        self._add_node(node, layer.outputs)

    def add_outputs(self) -> None:
        """Without a list of the engine's inputs and outputs, each tensor that no layer reads is an output."""
        unread = [Tensor(name) for name, writes in self._writes.items() if writes[-1].name not in self._read_names]
        for tensor in self._io_tensors.values() or unread:
            writes = self._writes[tensor.name]
            if tensor.io_mode.lower() == "output" or (writes and self._producers[writes[-1].name].kind != "input"):
                inputs = self._read_tensor(tensor) if writes else []
                self.nodes.append(EngineNode(tensor.name, "Output", "output", inputs, origin=[tensor.name]))

    def _add_node(self, node: EngineNode, outputs: Sequence[Tensor]) -> None:
        for tensor in outputs:
            name, writes = tensor.name, self._writes[tensor.name]
            while name in self._producers:
                name = f"{name} (write {len(writes) + 1})"
            writes.append(decode_tensor(tensor, name))
            node.outputs.append(writes[-1])
            self._producers[name] = node
        self.nodes.append(node)

    def _add_source(self, tensor: Tensor, is_input: bool) -> None:
        node = EngineNode(tensor.name, "Input", "input", origin=[tensor.name])
        self._add_node(node if is_input else EngineNode(tensor.name, "Constant", "constant"), [tensor])

    def _read_tensor(self, tensor: Tensor) -> list[str]:
        """Return the names of the writes that a read of `tensor` depends on."""
        writes = self._writes[tensor.name]
        if not writes:
            is_input = tensor.name in self._io_tensors if self._io_tensors else not tensor.name.startswith("__my")
            self._add_source(tensor, is_input)
        read = decode_tensor(tensor, tensor.name)
        if self._producers[writes[0].name].kind == "input" and writes[0].format is None and read.format:
            # "I/O Tensors" has no format, and no size of a dynamic axis.
            writes[0].shape, writes[0].format = read.shape, read.format
        # A concatenation that TensorRT eliminated is a tensor whose parts are written by the inputs' producers.
        parts, missing_count = list[EngineTensor](), _count_elements(read)
        for write in reversed(writes):
            if parts and missing_count <= 0 and write.name in self._read_names:
                break
            parts.append(write)
            missing_count -= _count_elements(write)
        if len(parts) > 1:
            self.has_partial_writes = True
            for part in parts:
                part.is_dense = False
        self._read_names.update(part.name for part in parts)
        return [part.name for part in reversed(parts)]


def _count_elements(tensor: EngineTensor) -> int:
    """A dynamic size counts as 1, since it is the same in each part of a concatenation along another axis."""
    return 0 if tensor.shape is None else math.prod(size for size in tensor.shape if isinstance(size, int))
