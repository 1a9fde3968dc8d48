"""What a kernel computes, without node ids or buffer offsets, so that nodes with equal specs share one kernel."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from stridescope.ir.dims import Dim, all_of, less
from stridescope.ir.formula import Formula
from stridescope.ir.graph import Graph, Node
from stridescope.ir.hashing import cache_hash
from stridescope.ir.layout import Layout
from stridescope.ir.op import Op
from stridescope.ir.types import TensorType
from stridescope.ops.base import Constant
from stridescope.ops.host import HostOp
from stridescope.ops.lines import Scatter
from stridescope.ops.movement import Broadcast, Concat, Movement, Reorder


@cache_hash
@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    layout: Layout
    is_constant: bool = False
    alignment: int = 1
    """A power of two, up to 8, that divides the offset in every run."""

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.layout.shape)


@cache_hash
@dataclass(frozen=True)
class KernelSpec:
    op: Op
    inputs: tuple[TensorSpec, ...]
    """The op's operands, then the epilogue's."""
    result: TensorSpec
    epilogue: Formula | None = None
    variant_row_counts: tuple[int, ...] = ()
    """The row counts that this variant is tuned for, if the kernel has variants by row count."""

    @cached_property
    def nonempty_conditions(self) -> frozenset[Dim]:
        return frozenset(less(0, size) for size in self.result.layout.shape)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (*self.inputs, self.result)

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        return self.inputs[: len(self.inputs) - self.epilogue.arity + 1] if self.epilogue else self.inputs


@dataclass(frozen=True)
class KernelInvocation:
    """A spec applied to the buffers of particular nodes."""

    spec: KernelSpec
    locations: tuple[tuple[str, Dim], ...]
    """For each input and then the result: the id of the node that holds it, and its offset."""
    condition: Dim = 1

    @property
    def launch_condition(self) -> Dim:
        """The condition under which it runs and its result is not empty."""
        return all_of([self.condition, *self.spec.nonempty_conditions])


@lru_cache(maxsize=1 << 12)
def _create_tensor_spec(dtype: str, layout: Layout, is_constant: bool) -> TensorSpec:
    alignment = next(n for n in (8, 4, 2, 1) if layout.offset % n == 0)
    layout = replace(layout, offset=0, buffer_size=0, unused_lanes=(0,) * layout.rank, dynamic_padding_axes=frozenset())
    return TensorSpec(dtype, layout, is_constant, alignment)


@lru_cache(maxsize=1 << 12)
def _intern_spec(op: Op, epilogue: Formula | None, *tensors: TensorSpec) -> KernelSpec:
    """Equal specs are one object, so a cache that has them as keys compares no fields."""
    return KernelSpec(op, tensors[:-1], tensors[-1], epilogue)


def _create_invocation(op: Op, node: Node, operands: list[tuple[Node, Layout]], condition: Dim) -> KernelInvocation:
    tensors = [
        _create_tensor_spec(operand.type.dtype, layout, isinstance(operand.op, Constant))
        for operand, layout in operands
    ]
    locations = tuple((operand.id, layout.offset) for operand, layout in operands)
    return KernelInvocation(_intern_spec(op, node.epilogue, *tensors), locations, condition)


def build_invocations(graph: Graph, node: Node) -> list[KernelInvocation]:
    """Return the kernel invocations that `node` may need.

    Args:
        graph: A graph whose layouts are assigned.
        node: A node of `graph`.

    Returns:
        The invocations in order, each with its run-time condition. Views and host nodes have none.
    """
    if node.is_free or isinstance(node.op, HostOp):
        return []
    op = node.op
    operands = [(source, source.assigned_layout) for source in (*map(graph.__getitem__, node.inputs), node)]
    if isinstance(op, Concat):
        windows = op.compute_input_windows(node.assigned_layout, *(part.type for part, _ in operands[:-1]))
        in_place_conditions = node.in_place.input_conditions if node.in_place else (0,) * len(windows)
        parts = zip(operands, windows, in_place_conditions, strict=False)
        return [
            _create_invocation(Reorder(), node, [part, (node, window)], 1 - is_in_place)
            for part, window, is_in_place in parts
            if is_in_place != 1
        ]
    if isinstance(op, Scatter):
        return [
            _create_invocation(replace(op, copying=True), node, operands, 1),
            _create_invocation(op, node, operands, less(0, operands[2][0].type.element_count)),
        ]
    if not isinstance(op, Movement):
        return [_create_invocation(op, node, operands, 1)]
    condition = 1 - node.in_place.condition if node.in_place else 1
    source, layout = operands[0]
    if (view := op.compute_view(layout)) and view[1] == 1:
        op, operands[0] = Reorder(), (source, view[0])
    elif isinstance(op, Broadcast) and not op.has_repeated_axis(layout.shape):
        op = Reorder()
    return [_create_invocation(op, node, operands, condition)]
