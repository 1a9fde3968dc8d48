"""Builds a graph of primitives in Python, with explicit formats and padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from stridescope.errors import ModelError, ShapeError
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formats import Format
from stridescope.ir.formula import FUNCTIONS, Formula
from stridescope.ir.graph import Graph, LayoutConstraint, Node
from stridescope.ir.op import Op
from stridescope.ir.types import DTYPES, TensorType
from stridescope.ir.weights import Weight
from stridescope.lowering.composite import (
    BroadcastTo,
    Composite,
    ReshapeTo,
    ShapeOf,
    Split,
    VariadicSplit,
    squeeze_axes,
    unsqueeze_axes,
)
from stridescope.lowering.emit import Emitter, Value
from stridescope.ops.base import Constant, Input, Output
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Broadcast, Concat, Crop, Permute, Reorder
from stridescope.ops.products import Attention, MatMul
from stridescope.ops.rows import Normalize, Reduce, Softmax
from stridescope.ops.windows import Conv, Pad, Pool, Resize
from stridescope.passes.shapes import infer_node, with_value_symbols

_FORMAT_INHERITING_OPS = (Crop, Split, VariadicSplit, Concat, Elementwise, Broadcast, Conv, Pool, Resize, Pad)
_TILE_FORMATS = ("bfyx", "yxfb", "byxf")
type Size = Dim | str | tuple[int, int | None] | None


class Placement(TypedDict, total=False):
    """The keyword arguments that every op method of `Builder` accepts.

    Attributes:
        name: The node's id. By default the op's title and a number.
        format: The result's format, such as "byxf". Crops, splits, concats, broadcasts, convolutions, pools, resizes,
            pads and element-wise ops inherit that of their first input.
        lower: The halo below each axis.
        upper: The halo above each axis.
        dynamic_padding: The axes that the OpenVINO policies treat as dynamically padded.
        activation: A unary element-wise function to fuse into the node.
        onednn: Whether the `openvino-onednn` policy treats the node as a oneDNN kernel.
    """

    name: str
    format: str
    lower: Sequence[int]
    upper: Sequence[int]
    dynamic_padding: Sequence[int]
    activation: str
    onednn: bool


@dataclass(frozen=True, eq=False)
class Tensor:
    """One output of a node in a `Builder`."""

    node: str
    port: int
    value: Value

    @property
    def id(self) -> str:
        """The id of the node that produces this tensor in a report."""
        return self.value.id

    @property
    def type(self) -> TensorType:
        return self.value.type

    @property
    def shape(self) -> Shape:
        return self.type.shape


type Operand = Tensor | np.ndarray | Sequence[int] | float


class Builder:
    """Builds a graph for `stridescope.compile`, one node per call.

    Each op method returns the node's result, and accepts the keywords of `Placement`. An `Operand` that is an array, a
    list or a number becomes a constant. Shapes are inferred immediately, so each op method raises the errors of `add`.
    """

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self._nodes: dict[str, Node] = {}

    def graph(self, **outputs: Tensor) -> Graph:
        """Return the graph built so far, with `outputs` as its outputs, by name."""
        output_nodes = {
            f"output:{name}": Node(
                f"output:{name}", Output(name), (x.node,), name=name, ports=(x.port,), origin=(f"output:{name}",)
            )
            for name, x in outputs.items()
        }
        return Graph(self._nodes | output_nodes, self.name)

    def input(self, name: str, shape: Sequence[Size] | None, dtype: str = "f32", **placement: Any) -> Tensor:
        """Add a graph input.

        Args:
            name: The input's name, which is also its node id.
            shape: Per axis an integer, a symbol name, None for any size, or bounds `(low, high)` with an optional
                `high`. A `shape` of None means an unknown rank.
            dtype: A dtype name, such as "f32" or "i64".

        Raises:
            ModelError: `dtype` is unknown.
        """
        if dtype not in DTYPES:
            raise ModelError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
        sizes = tuple(_parse_size(size, f"{name}:{axis}") for axis, size in enumerate(shape or ()))
        return self.add(Input(name, TensorType(dtype, sizes, is_ranked=shape is not None)), name=name, **placement)

    def constant(self, array: Any, **placement: Unpack[Placement]) -> Tensor:
        """Add a constant with a copy of `array`, in the dtype that numpy gives it."""
        return self.add(Constant(Weight.from_array(np.array(array))), **placement)

    def crop(
        self,
        x: Tensor,
        starts: Sequence[Dim],
        sizes: Sequence[Dim],
        steps: Sequence[int] = (),
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Add a strided slice.

        Args:
            starts: The index of the first element, per axis.
            sizes: The result's shape.
            steps: The step per axis, which may be negative. By default 1.
        """
        cropped_axes = [
            axis for axis, (size, input_size) in enumerate(zip(sizes, x.shape, strict=False)) if size != input_size
        ]
        crop = Crop(
            tuple(starts),
            tuple(sizes),
            tuple(steps) or (1,) * len(sizes),
            cropped_axes[0] if len(cropped_axes) == 1 else None,
        )
        return self.add(crop, x, **placement)

    def split(self, x: Tensor, axis: Operand, parts: int | Operand, **placement: Unpack[Placement]) -> list[Tensor]:
        """Split `x` along `axis`.

        Args:
            axis: An integer, or an integer tensor.
            parts: The number of equal parts, or their lengths, of which one may be -1 for the remainder.

        Returns:
            One tensor per part. Those of a split named `s` have the ids `s.0`, `s.1`, ...
        """
        if isinstance(parts, int):
            return self._add_node(Split(parts), [x, axis], placement)
        return self._add_node(VariadicSplit(), [x, axis, parts], placement)

    def concat(self, parts: Sequence[Tensor], axis: int, **placement: Unpack[Placement]) -> Tensor:
        """Concatenate `parts` along `axis`."""
        if not parts:
            raise ShapeError("parts is empty; a concat needs at least one tensor")
        return self.add(Concat(parts[0].type.normalize_axis(axis)), *parts, **placement)

    def reshape(self, x: Tensor, pattern: Operand, **placement: Unpack[Placement]) -> Tensor:
        """Reshape `x` to `pattern`, in which 0 copies the input's size on that axis and one -1 is inferred."""
        return self.add(ReshapeTo(), x, pattern, **placement)

    def squeeze(self, x: Tensor, axes: Sequence[int] | None = None, **placement: Unpack[Placement]) -> Tensor:
        """Remove `axes`, which must have size 1. By default remove every axis of size 1."""
        emit = Emitter("")
        squeeze_axes(emit, x.value, axes)
        return self.add(emit.nodes[0].op, x, **placement)

    def unsqueeze(self, x: Tensor, axes: Sequence[int], **placement: Unpack[Placement]) -> Tensor:
        """Insert axes of size 1 at the output positions `axes`. With no axes, return `x`."""
        emit = Emitter("")
        unsqueeze_axes(emit, x.value, axes)
        return self.add(emit.nodes[0].op, x, **placement) if axes else x

    def permute(self, x: Tensor, axes: Sequence[int], **placement: Unpack[Placement]) -> Tensor:
        """Permute `x` so that output axis `i` is input axis `axes[i]`."""
        return self.add(Permute(tuple(axes)), x, **placement)

    def broadcast(
        self,
        x: Tensor,
        target: Operand,
        mode: Literal["numpy", "bidirectional", "explicit"] = "numpy",
        axes: Sequence[int] | None = None,
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Broadcast `x` to a shape.

        Args:
            target: The target shape, as a list or an integer tensor.
            mode: "numpy" aligns the last axes, "bidirectional" also expands the sizes of 1 in `target`, and "explicit"
                uses `axes`.
            axes: In explicit mode, the output axis of each input axis, in increasing order.
        """
        mapping = [] if axes is None else [axes]
        return self.add(BroadcastTo(mode), x, target, *mapping, **placement)

    def tile_to(self, x: Tensor, sizes: Sequence[int], **placement: Unpack[Placement]) -> Tensor:
        """Repeat a 4-D tensor, as clDNN's broadcast of 2018 does.

        Args:
            sizes: The minimum output size per axis. An axis that is already larger keeps its size.

        Raises:
            ShapeError: `x` or `sizes` is not 4-D, the format of `x` is not bfyx, yxfb or byxf, a size is below 1, or an
                output size is not a multiple of the input's.
        """
        if x.type.rank != 4 or len(sizes) != 4:
            raise ShapeError(f"x and sizes must both be 4-D, but x has rank {x.type.rank} and sizes={list(sizes)}")
        if (format := self._get_format(x) or Format.create_planar(4)).name not in _TILE_FORMATS:
            raise ShapeError(f"the format must be one of {', '.join(_TILE_FORMATS)}, not {format}")
        if min(sizes) < 1:
            raise ShapeError(f"each requested size must be at least 1, not {list(sizes)}")
        return self.add(Broadcast(tuple(map(dims.maximum, x.shape, sizes)), tiles=True), x, **placement)

    def reorder(
        self, x: Tensor, dtype: str | None = None, shape: Sequence[Dim] | None = None, **placement: Unpack[Placement]
    ) -> Tensor:
        """Copy `x` to the `format` and halo in `placement`. The default format is planar.

        Args:
            dtype: The dtype to convert to. By default that of `x`.
            shape: A shape with the same element count. By default that of `x`.
        """
        planar = Format.create_planar(len(x.shape if shape is None else shape)).name
        placement.setdefault("format", planar)
        return self.add(Reorder(dtype, None if shape is None else tuple(shape)), x, **placement)

    def elementwise(self, function: str, *operands: Operand, **placement: Unpack[Placement]) -> Tensor:
        """Apply an element-wise function, with numpy broadcasting.

        Args:
            function: A function name, such as "add", "relu" or "where".
            operands: At least one `Tensor`. Python numbers take the dtype of the last one.

        Raises:
            ModelError: `function` is unknown or has another arity, no operand is a `Tensor`, or the dtypes differ.
        """
        tensor_dtypes = [x.type.dtype for x in operands if isinstance(x, Tensor)]
        if not tensor_dtypes:
            raise ModelError(f"operands must include a Tensor, to determine the dtype of {function!r}")
        emit, dtype = Emitter(""), tensor_dtypes[-1]
        tensors = [self._to_tensor(np.asarray(x, DTYPES[dtype]) if isinstance(x, int | float) else x) for x in operands]
        emit.apply(_validate_function(function, len(operands)), *(x.value for x in tensors))
        return self.add(emit.nodes[0].op, *tensors, **placement)

    def conv(
        self,
        x: Tensor,
        weights: Operand,
        stride: int = 1,
        pad: int = 0,
        dilation: int = 1,
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Add a convolution. `stride`, `pad` and `dilation` apply to every spatial axis.

        Args:
            x: Of shape [batch, channels, *spatial sizes].
            weights: Of shape [out, in, *kernel_shape] or, with groups, [group, out, in, *kernel_shape].
            pad: The number of zeros on each side.
        """
        spatial_rank, filters = x.type.rank - 2, self._to_tensor(weights)
        kernel_shape: Any = filters.shape[-spatial_rank:]
        strides, dilations, pads = ((value,) * spatial_rank for value in (stride, dilation, pad))
        return self.add(Conv(kernel_shape, strides, dilations, pads, pads), x, filters, **placement)

    def pool(
        self,
        x: Tensor,
        kind: Literal["max", "average"],
        size: int,
        stride: int = 1,
        pad: int = 0,
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Add a pooling op. `size`, `stride` and `pad` apply to every spatial axis. Padding is not averaged."""
        kernel_shape, strides, dilations, pads = ((value,) * (x.type.rank - 2) for value in (size, stride, 1, pad))
        return self.add(Pool(kernel_shape, strides, dilations, pads, pads, kind), x, **placement)

    def resize(
        self,
        x: Tensor,
        shape: Sequence[Dim],
        mode: Literal["nearest", "linear"] = "nearest",
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Resize `x` to the full output `shape`, with asymmetric coordinates. "nearest" rounds down."""
        return self.add(Resize(tuple(shape), mode=mode), x, **placement)

    def matmul(self, a: Operand, b: Operand, **placement: Unpack[Placement]) -> Tensor:
        """Add the batched matrix multiplication `a @ b`."""
        return self.add(MatMul(), a, b, **placement)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *mask: Operand,
        scale: float = 1,
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Add `softmax(queries @ keys * scale + mask) @ values`.

        Args:
            keys: Already transposed, of shape [..., head size, key count].
            mask: An optional additive mask.
        """
        return self.add(Attention(scale), queries, keys, values, *mask, **placement)

    def softmax(self, x: Tensor, axes: Sequence[int], **placement: Unpack[Placement]) -> Tensor:
        """Add a softmax over all of `axes` together."""
        return self.add(Softmax(x.type.normalize_axes(axes)), x, **placement)

    def normalize(
        self, x: Tensor, axes: Sequence[int], epsilon: float = 1e-5, scales: bool = True, **placement: Unpack[Placement]
    ) -> Tensor:
        """Subtract the mean over `axes` and, if `scales`, divide by `sqrt(variance + epsilon)`."""
        return self.add(Normalize(x.type.normalize_axes(axes), epsilon, scales=scales), x, **placement)

    def reduce(
        self,
        x: Tensor,
        kind: Literal["sum", "mean", "prod", "max", "min"],
        axes: Sequence[int],
        **placement: Unpack[Placement],
    ) -> Tensor:
        """Reduce `axes`, which remain in the result with size 1."""
        return self.add(Reduce(x.type.normalize_axes(axes), kind), x, **placement)

    def gather(self, x: Tensor, indices: Operand, axis: int = 0, **placement: Unpack[Placement]) -> Tensor:
        """Select `indices` along `axis`, as `numpy.take` does."""
        return self.add(Gather(x.type.normalize_axis(axis)), x, indices, **placement)

    def shape_of(self, x: Tensor, **placement: Unpack[Placement]) -> Tensor:
        """Add the shape of `x`, as a 1-D i64 tensor."""
        return self.add(ShapeOf(), x, **placement)

    def add(self, op: Op, *operands: Operand, **placement: Unpack[Placement]) -> Tensor:
        """Add a node with any op from `stridescope.ops`.

        Returns:
            The node's first output.

        Raises:
            ShapeError: The operands or the padding are invalid for the op.
            ModelError: The name is already used, or the format or the activation is unknown.
            TypeError: A keyword is not one of `Placement`.
        """
        return self._add_node(op, operands, placement)[0]

    def _to_tensor(self, operand: Operand) -> Tensor:
        return operand if isinstance(operand, Tensor) else self.constant(operand)

    def _get_format(self, x: Tensor) -> Format | None:
        constraint = self._nodes[x.node].layout_constraint
        return constraint and constraint.format

    def _add_node(self, op: Op, operands: Sequence[Operand], placement: Placement) -> list[Tensor]:
        if unknown := placement.keys() - Placement.__annotations__.keys():
            raise TypeError(f"unexpected argument {unknown.pop()!r}")
        inputs = list(map(self._to_tensor, operands))
        name = placement.get("name") or f"{op.title.lower()}_{len(self._nodes)}"
        if name in self._nodes:
            raise ModelError(f"there is already a node named {name!r}")
        values = [x.value for x in inputs]
        for index in op.get_shape_operands() if isinstance(op, Composite) else ():
            if index < len(inputs) and isinstance(source := self._nodes[inputs[index].node].op, Input):
                values[index] = Value(values[index].id, with_value_symbols(source).type)
        ports = tuple(x.port for x in inputs)
        node = Node(
            name, op, tuple(x.node for x in inputs), name=name, ports=ports if any(ports) else (), origin=(name,)
        )
        node, results = infer_node(node, values)
        inherited_format = (
            self._get_format(inputs[0])
            if isinstance(op, _FORMAT_INHERITING_OPS) and inputs[0].type.rank == node.type.rank
            else None
        )
        constraint = _build_constraint(node.type.rank, placement, inherited_format)
        activation = placement.get("activation")
        epilogue = Formula.from_function(_validate_function(activation, 1), 1, node.type.dtype) if activation else None
        self._nodes[name] = node.copy_with(
            layout_constraint=None if constraint == LayoutConstraint() else constraint,
            epilogue=epilogue,
            expansion=None,
        )
        return [Tensor(name, port, result) for port, result in enumerate(results)]


def _parse_size(size: Size, label: str) -> Dim:
    if isinstance(size, tuple):
        return dims.create_symbol(label, size[0], float("inf") if size[1] is None else size[1])
    return dims.create_symbol(size or label) if size is None or isinstance(size, str) else size


def _validate_function(function: str, arity: int) -> str:
    if function not in FUNCTIONS:
        raise ModelError(f"unknown function {function!r}; choose from {', '.join(FUNCTIONS)}")
    if FUNCTIONS[function].arity != arity:
        raise ModelError(f"{function} takes {FUNCTIONS[function].arity} operand(s), not {arity}")
    return function


def _build_constraint(rank: int, placement: Placement, inherited_format: Format | None) -> LayoutConstraint:
    lower, upper = tuple(placement.get("lower", ())), tuple(placement.get("upper", ()))
    dynamic_axes = frozenset(placement.get("dynamic_padding", ()))
    for parameter, pads in (("lower", lower), ("upper", upper)):
        if len(pads) not in (0, rank) or min(pads, default=0) < 0:
            raise ShapeError(f"{parameter}={list(pads)} needs an amount of at least 0 for each of the {rank} axes")
    if not dynamic_axes.issubset(range(rank)):
        raise ShapeError(f"dynamic_padding={sorted(dynamic_axes)} has an axis that is out of range for rank {rank}")
    format = Format.parse(placement["format"], rank) if "format" in placement else inherited_format
    return LayoutConstraint(format, lower, upper, dynamic_axes, placement.get("onednn", False))
