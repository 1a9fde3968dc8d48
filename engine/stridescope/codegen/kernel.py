"""The interface of a kernel generator, and helpers that generators share."""

from dataclasses import dataclass
from typing import Any

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.writer import VECTOR_TYPES, KernelWriter
from stridescope.ir.dims import Dim
from stridescope.ir.formats import Format
from stridescope.ir.op import Op
from stridescope.ops.products import IndexedMatMul, NormalizedMatMul
from stridescope.target import Target

_DEFAULT_DYNAMIC_SIZE = 128


@dataclass(frozen=True)
class KernelGenerator:
    name: str
    template: str
    ops: tuple[type[Op], ...]

    def supports_op(self, op: Op) -> bool:
        needs_own_kernel = op.is_quantized or isinstance(op, NormalizedMatMul)
        return type(op) in self.ops if needs_own_kernel else isinstance(op, self.ops)

    def get_rejection_reason(self, spec: KernelSpec, target: Target) -> str | None:
        """Return the requirement that `spec` or `target` does not meet, or None."""
        return None

    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        """Return a sentence on its tiling for `spec`, to show to the user."""
        raise NotImplementedError

    def get_variants(self, spec: KernelSpec, target: Target) -> list[tuple[KernelSpec, Dim]]:
        """Return the variants to build, each with the condition under which it is the one to run."""
        return [(spec, 1)]

    def get_weight_format(self, spec: KernelSpec, target: Target) -> Format | None:
        """Return the format that it prefers for its second operand, if that is constant."""
        return None

    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        """Return the variables of its template."""
        raise NotImplementedError


def find_target_mismatch(spec: KernelSpec, target: Target, kind: str, uses_tensor_cores: bool = False) -> str | None:
    """Return the common requirement of the tuned kernels that `spec` or `target` does not meet, or None."""
    if target.kind != kind:
        return f"It is for a {kind.upper()}."
    if uses_tensor_cores and not target.has_tensor_cores:
        return "It requires NVIDIA tensor cores of compute capability 8.0 or later."
    if uses_tensor_cores and target.group_size < 256:
        return f"It requires work-groups of 256, and the device allows {target.group_size}."
    if spec.op.is_quantized:
        return None
    operands = spec.operands[:2] if isinstance(spec.op, IndexedMatMul) else spec.operands
    unsupported_dtypes = [tensor.dtype for tensor in (*operands, spec.result) if tensor.dtype not in VECTOR_TYPES]
    return f"It supports f32 and f16, not {unsupported_dtypes[0]}." if unsupported_dtypes else None


def estimate_tile_size(size: Dim) -> int:
    """Return a concrete size to select tiles by. It affects only speed."""
    return size if isinstance(size, int) else int(min(_DEFAULT_DYNAMIC_SIZE, size.bounds[1]))


def select_lanes(axis: int | None, size: Dim, target: Target) -> Lanes:
    """Return the widest vector that leaves few lanes inactive on an axis of `size`.

    If some can be inactive, the template must declare the variable `count`.
    """
    if target.is_gpu:
        return Lanes(4 if axis is not None and size % 4 == 0 else 1, axis)
    widths = [width for width in (16, 8, 4) if width <= min(target.lanes, estimate_tile_size(size))]
    if axis is None or not widths:
        return Lanes(1, axis)
    divisor_widths = [
        width
        for width in widths
        if size % width == 0 and (width == widths[0] or estimate_tile_size(size) < 8 * widths[0])
    ]
    return Lanes(divisor_widths[0], axis) if divisor_widths else Lanes(widths[0], axis, "count")
