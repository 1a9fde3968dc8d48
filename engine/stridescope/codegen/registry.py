"""All kernel generators, best first for each op, and the selection among them."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, override

from stridescope.codegen.accessor import Lanes
from stridescope.codegen.contraction import Contraction, emit_window_indices
from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.kernel_spec import KernelInvocation, KernelSpec
from stridescope.codegen.lookup_table import LookupTableKernel
from stridescope.codegen.packed_weights import PackedPointwiseKernel
from stridescope.codegen.pointwise import CopyKernel, PointwiseKernel
from stridescope.codegen.reduction import ReductionKernel
from stridescope.codegen.scan import RecurrentKernel, ScanKernel, ScatterKernel
from stridescope.codegen.tuned import TUNED_KERNELS
from stridescope.codegen.writer import GeneratedKernel, KernelWriter
from stridescope.errors import ModelError
from stridescope.ir.dims import Dim, all_of
from stridescope.ops.base import ShapeValue
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lines import Accumulate, Ranking, Recurrent, Scatter
from stridescope.ops.lookup import Gather, GatherColumns, GatherElements, GatherND, Range
from stridescope.ops.movement import Movement
from stridescope.ops.products import MatMul
from stridescope.ops.quantized import IntegerAveragePool, IntegerConv, IntegerMatMul, PackedGather, PackedMatMul
from stridescope.ops.rows import LogSoftmax, Normalize, Reduce, Softmax
from stridescope.ops.windows import Conv, Pad, Pool, Resize
from stridescope.target import Target


@dataclass(frozen=True)
class NaiveGemm(PointwiseKernel):
    @override
    def select_lanes(self, spec: KernelSpec, target: Target) -> Lanes:
        return Lanes(1, spec.result.layout.inner_axis)

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        return super().build_template_context(writer) | {"gemm": Contraction.from_writer(writer)}


KERNELS: tuple[KernelGenerator, ...] = (
    *TUNED_KERNELS,
    NaiveGemm("conv_naive", "gemm_naive.cl", (Conv,)),
    NaiveGemm("matmul_naive", "gemm_naive.cl", (MatMul,)),
    NaiveGemm("conv_integer_naive", "gemm_naive.cl", (IntegerConv,)),
    NaiveGemm("matmul_integer_naive", "gemm_naive.cl", (IntegerMatMul,)),
    PackedPointwiseKernel("matmul_packed_naive", "gemm_naive.cl", (PackedMatMul,)),
    PackedPointwiseKernel("gather_packed", "packed_gather.cl", (PackedGather,)),
    ReductionKernel("softmax", "softmax.cl", (Softmax,)),
    ReductionKernel("log_softmax", "log_softmax.cl", (LogSoftmax,)),
    ReductionKernel("normalize", "normalize.cl", (Normalize,)),
    ReductionKernel("reduce", "reduce.cl", (Reduce,)),
    LookupTableKernel("elementwise_table", "elementwise_table.cl", (Elementwise,)),
    PointwiseKernel("elementwise", "elementwise.cl", (Elementwise,)),
    PointwiseKernel("pool", "pool.cl", (Pool, IntegerAveragePool)),
    PointwiseKernel("resize", "resize.cl", (Resize,)),
    PointwiseKernel("pad", "pad.cl", (Pad,)),
    PointwiseKernel("gather", "gather.cl", (Gather,)),
    PointwiseKernel("gather_columns", "gather_columns.cl", (GatherColumns,)),
    PointwiseKernel("gather_nd", "gather_nd.cl", (GatherND,)),
    PointwiseKernel("gather_elements", "gather_elements.cl", (GatherElements,)),
    ScatterKernel("scatter", "scatter.cl", (Scatter,)),
    ScanKernel("accumulate", "accumulate.cl", (Accumulate,)),
    ScanKernel("ranking", "ranking.cl", (Ranking,)),
    RecurrentKernel("recurrent", "recurrent.cl", (Recurrent,)),
    PointwiseKernel("range", "range.cl", (Range,)),
    PointwiseKernel("store_sizes", "store_sizes.cl", (ShapeValue,)),
    CopyKernel("copy", "copy.cl", (Movement,)),
    PointwiseKernel("copy_by_index", "copy_by_index.cl", (Movement,)),
)
_KERNELS_BY_NAME = {kernel.name: kernel for kernel in KERNELS}


def get_kernel(name: str) -> KernelGenerator:
    return _KERNELS_BY_NAME[name]


@lru_cache(maxsize=1 << 10)
def select_kernel(spec: KernelSpec, target: Target) -> tuple[KernelGenerator, tuple[tuple[str, str], ...]]:
    """Select the best kernel that supports `spec` on `target`.

    Returns:
        The generator, and the name of each other candidate with the reason that it was skipped.

    Raises:
        ModelError: Every candidate rejects `spec`.
    """
    candidates = [
        (kernel, kernel.get_rejection_reason(spec, target)) for kernel in KERNELS if kernel.supports_op(spec.op)
    ]
    selected = next((kernel for kernel, reason in candidates if reason is None), None)
    if selected is None:
        reasons = " ".join(reason or "" for _, reason in candidates)
        raise ModelError(f"no kernel supports {spec.op.title} on this device. {reasons}")
    others = ((kernel.name, reason or f"{selected.name} is more specialized.") for kernel, reason in candidates)
    return selected, tuple(other for other in others if other[0] != selected.name)


def expand_variants(name: str, invocation: KernelInvocation, target: Target) -> list[KernelInvocation]:
    """Return one invocation per variant of kernel `name`. Whenever `invocation` runs, exactly one of them does."""
    return [
        KernelInvocation(spec, invocation.locations, all_of([invocation.condition, condition]))
        for spec, condition in _list_variants(name, invocation.spec, target)
    ]


@lru_cache(maxsize=1 << 10)
def _list_variants(name: str, spec: KernelSpec, target: Target) -> list[tuple[KernelSpec, Dim]]:
    return _KERNELS_BY_NAME[name].get_variants(spec, target)


@lru_cache(maxsize=1 << 10)
def generate_kernel(name: str, spec: KernelSpec, target: Target) -> GeneratedKernel:
    """Render the source of kernel `name` for `spec` on `target`. Without fp64, f64 is copied as integers."""
    if not target.has_fp64 and isinstance(spec.op, Movement) and spec.result.dtype == "f64":
        *inputs, result = (replace(tensor, dtype="u64") for tensor in spec.tensors)
        spec = replace(spec, inputs=tuple(inputs), result=result)
    kernel, writer = _KERNELS_BY_NAME[name], KernelWriter(spec, target)
    return writer.render_kernel(
        name,
        kernel.template,
        emit_window_indices=partial(emit_window_indices, writer),
        **kernel.build_template_context(writer),
    )
