"""Kernels that compute each output element independently. They share the loop in `pointwise.cl`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.kernel import KernelGenerator, estimate_tile_size, select_lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import VECTOR_TYPES, KernelWriter, is_vectorizable
from stridescope.ir import dims
from stridescope.ir.types import BYTE_DTYPES
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lookup import Gather, GatherRows
from stridescope.ops.movement import Reorder, Reshape
from stridescope.ops.quantized import IntegerAveragePool
from stridescope.ops.windows import Conv, Pad, Pool, Resize
from stridescope.target import Target

ELEMENTS_PER_WORK_ITEM = 4096
"""On a CPU: enough to amortize a work-item's overhead, and few enough to balance the load."""
_GPU_GROUP_SIZE = 128


@dataclass(frozen=True)
class PointwiseKernel(KernelGenerator):
    def select_lanes(self, spec: KernelSpec, target: Target) -> Lanes:
        axis = spec.result.layout.inner_axis
        if axis is not None and spec.result.dtype in BYTE_DTYPES and _can_vectorize_bytes(spec, axis):
            byte_target = target if isinstance(spec.op, Elementwise | IntegerAveragePool) else replace(target, lanes=16)
            return select_lanes(axis, spec.result.layout.shape[axis], byte_target)
        if axis is None or spec.result.dtype not in VECTOR_TYPES or not _can_vectorize(spec, axis):
            return Lanes(1, axis)
        return select_lanes(axis, spec.result.layout.shape[axis], target)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        lanes = self.select_lanes(spec, target)
        return f"Vectors of {lanes.width} along axis {lanes.axis}." if lanes.width > 1 else "One element at a time."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        layout, target = writer.spec.result.layout, writer.target
        lanes = self.select_lanes(writer.spec, target)
        length = 1 if lanes.axis is None else layout.shape[lanes.axis]
        budget = max(ELEMENTS_PER_WORK_ITEM // math.prod(getattr(writer.op, "window", ())), 256) // 16 * 16
        span = 1 if target.is_gpu else budget
        rows = 1 if target.is_gpu else max(budget // max(estimate_tile_size(length), 1), 1)
        return {
            "lanes": lanes,
            "index": [f"i{axis}" if size != 1 else "0" for axis, size in enumerate(layout.shape)],
            "outer": [axis for axis in layout.format.order if axis != lanes.axis and layout.shape[axis] != 1],
            "length": length,
            "span": span,
            "spans": length // lanes.width if target.is_gpu else dims.ceil_divide(length, span),
            "chunk": rows,
            "group_size": min(_GPU_GROUP_SIZE, target.group_size) if target.is_gpu else 1,
        }


def _is_axis_copied_by_gather(spec: KernelSpec, axis: int) -> bool:
    assert isinstance(spec.op, Gather)
    return not spec.op.axis <= axis < spec.op.axis + spec.inputs[1].layout.rank


def _does_reshape_keep_vectors(spec: KernelSpec, axis: int) -> bool:
    """Return whether a vector of any width along `axis` comes from one row of the source."""
    source, result = spec.inputs[0].layout.shape, spec.result.layout.shape
    return axis == len(result) - 1 and bool(source) and source[-1] % 16 == result[-1] % 16 == 0


_VECTORIZATION_CHECKS: dict[type, Callable[[Any, int], bool]] = {
    Elementwise: lambda spec, axis: is_vectorizable(spec.op.formula, *(tensor.dtype for tensor in spec.operands)),
    Reorder: lambda spec, axis: spec.op.shape is None and spec.inputs[0].dtype in VECTOR_TYPES,
    Reshape: _does_reshape_keep_vectors,
    Pool: lambda spec, axis: axis < 2,
    IntegerAveragePool: lambda spec, axis: axis < 2,
    Conv: lambda spec, axis: (
        axis == 1 and spec.op.get_channel_counts(spec.inputs[1].layout.shape) == (spec.result.layout.shape[1], 1, 1)
    ),
    Gather: _is_axis_copied_by_gather,
    GatherRows: _is_axis_copied_by_gather,
    Resize: lambda spec, axis: axis not in spec.op.find_resized_axes(spec.inputs[0].layout.shape),
    Pad: lambda spec, axis: spec.op.lower[axis] == spec.op.upper[axis] == 0,
}


def _can_vectorize(spec: KernelSpec, axis: int) -> bool:
    """Return whether consecutive outputs along `axis` come from consecutive elements of the operands."""
    return type(spec.op) in _VECTORIZATION_CHECKS and _VECTORIZATION_CHECKS[type(spec.op)](spec, axis)


def _can_vectorize_bytes(spec: KernelSpec, axis: int) -> bool:
    if isinstance(spec.op, IntegerAveragePool):
        return axis < 2
    if spec.epilogue:
        return False
    if isinstance(spec.op, Reorder):
        return spec.op.shape is None and spec.inputs[0].dtype == spec.result.dtype
    is_max_pool = isinstance(spec.op, Pool) and spec.op.kind == "max"
    return (is_max_pool or isinstance(spec.op, Elementwise | Gather)) and _can_vectorize(spec, axis)


@dataclass(frozen=True)
class CopyKernel(PointwiseKernel):
    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        is_strided_copy = isinstance(spec.op, Reorder) and spec.op.shape is None
        return None if is_strided_copy else "It requires the source to be a strided view with the output's shape."
