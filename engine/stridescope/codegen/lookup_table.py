"""The kernel that evaluates a costly function of one 8-bit tensor, such as a quantized SiLU, by table lookup."""

from dataclasses import dataclass
from typing import Any, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.pointwise import PointwiseKernel
from stridescope.codegen.writer import KernelWriter, is_vectorizable
from stridescope.ir.op import Op
from stridescope.ir.types import BYTE_DTYPES
from stridescope.ops.elementwise import Elementwise
from stridescope.target import Target

_CHEAP_FUNCTIONS = frozenset(("cast", "add", "sub", "mul", "max", "min", "quantize_u8", "quantize_i8"))
"""A few vector instructions for these are faster than a scalar load per element."""
_MIN_ELEMENT_COUNT = 1 << 12
_SHUFFLE_WIDTH = 16
_CHUNK_FACTOR = 8
"""A work-item takes this many times the usual elements, to amortize its table."""


def _find_tensor_operands(spec: KernelSpec) -> list[int]:
    return [index for index, operand in enumerate(spec.operands) if operand.type.element_count != 1]


@dataclass(frozen=True)
class LookupTableKernel(PointwiseKernel):
    @override
    def supports_op(self, op: Op) -> bool:
        return isinstance(op, Elementwise) and op.formula.steps[-1].function.startswith("quantize")

    @override
    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        assert isinstance(spec.op, Elementwise)
        tensors = [spec.operands[index].type for index in _find_tensor_operands(spec)]
        if target.kind != "cpu":
            return "It is for a CPU."
        if len(tensors) != 1 or tensors[0].dtype not in BYTE_DTYPES or tensors[0].shape != spec.result.layout.shape:
            return "It requires one 8-bit operand of the result's shape, and scalars otherwise."
        if spec.epilogue or not is_vectorizable(spec.op.formula, *(operand.dtype for operand in spec.operands)):
            return "It requires a formula that can be computed in vectors."
        is_cheap = all(step.function in _CHEAP_FUNCTIONS for step in spec.op.formula.steps)
        is_small = isinstance(tensors[0].element_count, int) and tensors[0].element_count < _MIN_ELEMENT_COUNT
        return "Computing each element costs less than the table." if is_cheap or is_small else None

    @override
    def select_lanes(self, spec: KernelSpec, target: Target) -> Lanes:
        layout, writer = spec.result.layout, KernelWriter(spec, target)
        lanes = Lanes(_SHUFFLE_WIDTH, layout.inner_axis)
        has_shuffle = target.has_x86_assembly and spec.result.dtype in BYTE_DTYPES
        if has_shuffle and lanes.axis is not None and layout.shape[lanes.axis] % lanes.width == 0:
            levels = writer.operands[_find_tensor_operands(spec)[0]]
            if levels.get_lane_stride(lanes) == writer.output.get_lane_stride(lanes) == 1:
                return lanes
        return Lanes(1, lanes.axis)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        method = "16 at a time with vpshufb" if self.select_lanes(spec, target).width > 1 else "one at a time"
        return f"Each work-item computes the result for all 256 levels, and looks its elements up {method}."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        values = super().build_template_context(writer)
        return values | {
            "chunk": values["chunk"] * _CHUNK_FACTOR,
            "table_lanes": Lanes(writer.target.lanes),
            "level_operand": _find_tensor_operands(writer.spec)[0],
        }
