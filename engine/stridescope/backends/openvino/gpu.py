"""What the GPU plugin's runtime graph lacks: the true rank of each tensor, its dynamic sizes, and reasons."""

from stridescope.backends.graph import EngineGraph, EngineNode, EngineTensor
from stridescope.backends.source import SourceModel
from stridescope.document import Size
from stridescope.ir.formats import Format

_SHAPE_PRESERVING_OPS = ("Reorder", "SoftMax", "Activation", "MVN", "rms", "Quantize")
_ONEDNN_KERNEL_PREFIXES = ("jit:", "ocl:")


def complete_gpu_graph(graph: EngineGraph, source: SourceModel) -> None:
    """Take shapes from the source model, and select the policy that models the plugin. `graph` must be mapped."""
    source_shapes = source.infer_shapes()
    tensors: dict[str, EngineTensor] = {}
    is_dynamic = any("?" in (tensor.shape or ()) for node in graph.nodes for tensor in node.outputs)
    for node in graph.nodes:
        for tensor in node.outputs:
            if (shape := source_shapes.get(tensor.source_name or "")) is None:
                _apply_input_shape(node, tensor, tensors)
            elif not _apply_shape(tensor, shape):
                tensor.source_name = None
            tensors[tensor.name] = tensor
    if is_dynamic:
        graph.notices.append("the GPU plugin reports no dynamic sizes, so they are inferred from the source model")
    uses_onednn = any((node.kernel or "").startswith(_ONEDNN_KERNEL_PREFIXES) for node in graph.nodes)
    graph.modeling_policy = "openvino-onednn" if uses_onednn else "openvino"


def _apply_input_shape(node: EngineNode, tensor: EngineTensor, tensors: dict[str, EngineTensor]) -> None:
    if node.op in _SHAPE_PRESERVING_OPS and node.inputs and (shape := tensors[node.inputs[0]].shape) is not None:
        _apply_shape(tensor, shape)


def _apply_shape(tensor: EngineTensor, shape: tuple[Size, ...]) -> bool:
    """Set the shape of `tensor` if it agrees with the plugin's, which has trailing axes of size 1 in a static model."""
    reported_shape, rank = tensor.shape or (), len(shape)
    padded_shape = (*shape, *[1] * (len(reported_shape) - rank))
    if len(reported_shape) < rank or any(a not in ("?", b) for a, b in zip(reported_shape, padded_shape, strict=True)):
        return False
    tensor.shape = shape
    if format := tensor.format:
        if all(axis < rank for axis, _ in format.blocks):
            tensor.format = Format(tuple(axis for axis in format.order if axis < rank), format.blocks, format.letters)
        else:
            tensor.format, tensor.format_name = None, format.name
    return True
