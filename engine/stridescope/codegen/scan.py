"""Kernels that process one axis sequentially."""

from dataclasses import dataclass
from typing import Any, override

from stridescope.codegen.kernel import KernelGenerator
from stridescope.codegen.kernel_spec import KernelSpec
from stridescope.codegen.pointwise import PointwiseKernel
from stridescope.codegen.writer import KernelWriter
from stridescope.ir import dims
from stridescope.ir.formula import Formula
from stridescope.ir.types import TensorType
from stridescope.ops.lines import Recurrent, Scatter
from stridescope.target import Target


def _build_function_context(writer: KernelWriter) -> dict[str, Any]:
    def emit_function(function: str, *operands: str) -> str:
        step = Formula.from_function(function, len(operands), writer.spec.result.dtype).steps[0]
        return f"({step.emit_expression([f'({operand})' for operand in operands], writer.output.get_type())})"

    return {"emit_function": emit_function}


@dataclass(frozen=True)
class ScanKernel(KernelGenerator):
    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return f"One work-item for each line along axis {spec.op.axis}."  # type: ignore[attr-defined]

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        return _build_function_context(writer) | {
            "group_size": min(64, writer.target.group_size) if writer.target.is_gpu else 1
        }


@dataclass(frozen=True)
class ScatterKernel(PointwiseKernel):
    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return "One launch copies the data, and a second applies the updates."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        assert isinstance(writer.op, Scatter)
        # Updates with a reduction may collide, so one work-item applies all those of a line.
        is_sequential = writer.op.function is not None or not writer.target.is_gpu
        return (
            super().build_template_context(writer) | _build_function_context(writer) | {"is_sequential": is_sequential}
        )


def count_recurrent_local_bytes(op: Recurrent, weights: TensorType) -> int:
    """Return the size of the state and the gates' sums, which `recurrent.cl` keeps in local memory on a GPU."""
    hidden_size, gate_size = map(dims.estimate_size, weights.shape)
    state_count = 2 if op.cell == "LSTM" or (op.cell == "GRU" and not op.resets_after) else 1
    return (state_count * hidden_size + gate_size) * (8 if weights.dtype == "f64" else 4)


@dataclass(frozen=True)
class RecurrentKernel(KernelGenerator):
    @staticmethod
    def _compute_group_size(spec: KernelSpec, target: Target) -> int:
        assert isinstance(spec.op, Recurrent)
        weights = spec.inputs[1].type
        if not target.is_gpu or count_recurrent_local_bytes(spec.op, weights) > target.local_bytes:
            return 1
        return min(dims.estimate_size(dims.ceil_divide(weights.shape[1], 32)) * 32, 256, target.group_size)

    @override
    def describe_strategy(self, spec: KernelSpec, target: Target) -> str:
        return f"A work-group of {self._compute_group_size(spec, target)} runs all time steps of each sequence."

    @override
    def build_template_context(self, writer: KernelWriter) -> dict[str, Any]:
        assert isinstance(writer.op, Recurrent)
        parameters = [
            [f"({writer.output.get_type()}){writer.format_number(value)}" for value in values]
            for values in writer.op.activation_parameters or [()] * len(writer.op.activations)
        ]
        thread_count = self._compute_group_size(writer.spec, writer.target)
        return _build_function_context(writer) | {"thread_count": thread_count, "activation_parameters": parameters}
