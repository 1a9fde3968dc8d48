"""The interface through which a template generates one kernel: accessors, sizes, the epilogue and the launch grid."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import jinja2

from stridescope.codegen.accessor import (
    SCALAR,
    STORAGE_TYPES,
    Accessor,
    Index,
    Lanes,
    UnraveledIndex,
    emit_lane_loop,
    get_c_type,
)
from stridescope.codegen.kernel_spec import KernelSpec, TensorSpec
from stridescope.codegen.template_cache import TemplateCache
from stridescope.ir import dims
from stridescope.ir.dims import Dim, Shape
from stridescope.ir.formula import Formula, FormulaStep
from stridescope.ir.layout import find_reshape_groups
from stridescope.ir.types import BYTE_DTYPES, DTYPES
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.products import MatMul
from stridescope.ops.rows import get_identity_element
from stridescope.ops.summation import is_long_dot_product, is_long_sum
from stridescope.ops.windows import COORDINATES, ROUNDINGS, Pool
from stridescope.target import Target

VECTOR_TYPES = ("f32", "f16")
HOPPER_MARKER = "//sm_90a "
"""Precedes each instruction that is valid only after the PTX is retargeted."""
OCCUPANCY_MARKER = "//groups_per_unit "
"""Precedes the number of work-groups per compute unit for which the retargeted kernel limits its registers."""
_INPUT_WAIT = "WAIT_FOR_INPUTS();"
_MIN_RUNTIME_SIZE = 96
_MAX_VECTOR_WIDTH = 16
_SHORT_FUNCTIONS = ("add", "sub", "mul", "relu", "clip")
_MAX_SHORT_EPILOGUE_STEPS = 4


class LocalArray(NamedTuple):
    type: str
    name: str
    length: int

    @property
    def byte_count(self) -> int:
        """Rounded up to 16, so that the next array is aligned."""
        scalar = self.type.rstrip("0123456789")
        dtype = next(dtype for dtype, stored in STORAGE_TYPES.items() if stored == scalar)
        return -(-DTYPES[dtype].itemsize * int(self.type[len(scalar) :] or 1) * self.length // 16) * 16


@dataclass(frozen=True)
class GeneratedKernel:
    """A kernel's source and launch parameters.

    Its arguments are a buffer and an offset per tensor, then `sizes`, then the zero buffer and the fault flag if used.
    """

    name: str
    parameters: tuple[tuple[str, str], ...]
    """The C type and the name of each parameter."""
    arrays: tuple[LocalArray, ...]
    body: str
    sizes: Shape
    sizes_are_long: bool
    group_counts: Shape
    group_size: int
    is_standalone: bool
    """Whether it is never a step of a persistent kernel."""
    zero_padding_size: Dim | None
    """The number of zeros that it reads on each side of its `zeros` pointer."""
    can_fault: bool
    definitions: tuple[str, ...] = ()
    """The functions that `body` calls, each under an include guard, since kernels share them."""

    @property
    def declarations(self) -> str:
        """The parameter list, with each offset on its buffer's line."""
        return re.sub(r"(\*.*,)\n", r"\1 ", ",\n".join(map(" ".join, self.parameters)))

    @property
    def local_bytes(self) -> int:
        return sum(array.byte_count for array in self.arrays)

    @cached_property
    def waits_for_inputs(self) -> bool:
        """Whether a persistent kernel may start it before the steps that it depends on are finished."""
        return _INPUT_WAIT in self.body

    @cached_property
    def source(self) -> str:
        return indent_source(render_template("kernel.cl", code=self))


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("stridescope_kernels", ".")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    environment.bytecode_cache = TemplateCache()
    environment.globals.update(
        Lanes=Lanes, ceil_divide=dims.ceil_divide, product=dims.product,
        minimum=dims.minimum, reshape_groups=find_reshape_groups, zip=zip,
        is_long_sum=is_long_sum, is_long_dot_product=is_long_dot_product,
        COORDINATES=COORDINATES, ROUNDINGS=ROUNDINGS,
        HOPPER_MARKER=HOPPER_MARKER, OCCUPANCY_MARKER=OCCUPANCY_MARKER,
        number_names=lambda prefix, count: [f"{prefix}{number}" for number in range(count)],
    )  # fmt: skip
    environment.filters["select_axes"] = lambda axes, values: [values[axis] for axis in axes]
    return environment


def render_template(template: str, **values: Any) -> str:
    return _create_environment().get_template(template).render(values)


def render_prelude(target: Target) -> str:
    widths = [width for width in (4, 8, 16) if width <= max(target.lanes, 4)]
    source = render_template(
        "prelude.cl",
        widths=widths,
        vector_types=[get_c_type("f32", width) for width in widths],
        is_gpu=target.is_gpu,
        has_tensor_cores=target.has_tensor_cores,
        has_warpgroups=target.has_warpgroups,
    )
    return indent_source(f"{render_template('diagnostics.cl')}\n{source}")


def is_vectorizable(formula: Formula, *dtypes: str) -> bool:
    """Return whether `emit_formula` supports vectors for `formula` on operands of `dtypes`."""

    def get_vector_dtype(step: FormulaStep, args: list[str | None]) -> str | None:
        if step.function == "cast":
            is_supported = step.dtype == "f32" and args[0] in (*BYTE_DTYPES, "i32")
        elif step.dtype == "i32":
            is_supported = step.function == "add" and args == ["i32", "i32"]
        else:
            has_float_operands = all(arg in VECTOR_TYPES for arg in args)
            is_supported = has_float_operands and (step.dtype in VECTOR_TYPES or step.function.startswith("quantize"))
        return step.dtype if is_supported else None

    return formula.fold_steps(dtypes, get_vector_dtype) is not None


class KernelWriter:
    def __init__(self, spec: KernelSpec, target: Target) -> None:
        self.spec, self.op, self.target = spec, spec.op, target
        self.inputs = [self._create_accessor(f"in{index}", tensor) for index, tensor in enumerate(spec.inputs)]
        self.operands = self.inputs[: len(spec.operands)]
        self.output = self._create_accessor("out", spec.result)
        self.result_dtype = self.op.accumulator_dtype or spec.result.dtype
        """The dtype of the op's result, before the epilogue."""
        self._definitions: list[str] = []
        self._arguments: dict[tuple[str, Dim], str] = {}
        """The parameter name of each size argument, by the name that was requested, if any, and its value."""
        self._divisor_names: dict[str, None] = {}
        self._grid: tuple[Shape, int, bool] = ((1,), 1, False)
        self._zero_padding_size: Dim | None = None
        self._can_fault = False
        self._arrays: list[LocalArray] = []
        self._shares_kernels = target.kind == "cpu" and (
            self.op.category == "convolution" or isinstance(self.op, Elementwise | MatMul | Pool)
        )

    def _create_accessor(self, name: str, tensor: TensorSpec) -> Accessor:
        # The strides within a panel of packed weights depend only on the tile.
        min_size = _MIN_RUNTIME_SIZE if tensor.is_constant and tensor.layout.format.blocks else _MAX_VECTOR_WIDTH
        return Accessor(
            name,
            tensor,
            self.format_size,
            lambda axis, stride: self.format_argument(f"{name}_stride{axis}", stride, min_size),
        )

    def render_kernel(self, name: str, template: str, **values: Any) -> GeneratedKernel:
        body = render_template(template, writer=self, op=self.op, out=self.output, **values)
        # A kernel without operands stores its sizes as values, which need 64 bits.
        has_long_sizes = not self.operands
        # Only element-wise ops can overwrite their inputs.
        qualifier = "" if isinstance(self.op, Elementwise) else " restrict"
        parameters, offset_statements = [], []
        for accessor in (*self.inputs, self.output):
            address_space = "global" if accessor is self.output else "global const"
            pointer = f"{address_space} {accessor.storage_type}*{qualifier}"
            parameters += [(pointer, accessor.name), ("const ulong", f"{accessor.name}_offset")]
            offset_statements.append(f"{accessor.name} += {accessor.name}_offset;")
        parameters += [("const long" if has_long_sizes else "const int", text) for text in self._arguments.values()]
        offset_statements += [
            f"const uint2 {divisor}_reciprocal = compute_reciprocal({divisor});" for divisor in self._divisor_names
        ]
        if self._zero_padding_size is not None:
            parameters += [("global const float*", "zeros"), ("const int", "zeros_offset")]
            offset_statements.append("zeros += zeros_offset;")
        if self._can_fault:
            parameters += [("global int*", "fault"), ("const int", "fault_tag")]
        text = tuple(parameters), tuple(self._arrays), "\n".join([*offset_statements, body])
        name = f"{name}_{hashlib.sha256(repr((self._grid[1], text)).encode()).hexdigest()[:10]}"
        return GeneratedKernel(
            name,
            *text,
            tuple(size for _, size in self._arguments),
            has_long_sizes,
            *self._grid,
            self._zero_padding_size,
            self._can_fault,
            tuple(self._definitions),
        )

    def format_size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size) if size >= 0 else f"({size})"
        return self._add_argument("", size)

    def _add_argument(self, name: str, size: Dim) -> str:
        is_name_free = name and name not in self._arguments.values()
        return self._arguments.setdefault((name, size), name if is_name_free else f"size{len(self._arguments)}")

    def format_runtime_size(self, size: Dim, min_size: int = _MIN_RUNTIME_SIZE) -> str:
        """Like `format_argument`, but equal sizes share one unnamed argument."""
        return self.format_argument("", size, min_size)

    def format_argument(self, name: str, size: Dim, min_size: int = 0) -> str:
        """On a CPU, pass `size` as the argument `name`, unless it is static and below `min_size`.

        Nodes that differ only in such sizes share one kernel, which saves compile time.
        """
        if self._shares_kernels and not (isinstance(size, int) and size < min_size):
            return self._add_argument(name, size)
        return self.format_size(size)

    def emit_quotient(self, dividend: str, name: str, divisor: Dim) -> str:
        """Return the non-negative `dividend` over `divisor`, which is passed as by `format_argument`."""
        text = self.format_argument(name, divisor)
        if not self._shares_kernels:
            return f"({dividend} / {text})"
        self._divisor_names[text] = None
        return f"divide_by_reciprocal({dividend}, {text}_reciprocal)"

    def set_grid(self, *group_counts: Dim, group_size: int = 1, is_standalone: bool = False) -> str:
        self._grid = group_counts, group_size, is_standalone
        return ""

    def declare_local(self, type: str, **lengths: int) -> str:
        """Declare arrays of `type` in local memory, with `lengths` by name."""
        self._arrays += [LocalArray(type, name, length) for name, length in lengths.items()]
        return ""

    def add_definitions(self, *definitions: str) -> None:
        self._definitions += definitions

    def request_zeros(self, size: Dim) -> str:
        self._zero_padding_size = size
        return "zeros"

    def emit_fault(self) -> str:
        """Return a statement that reports an out-of-range index to the host."""
        self._can_fault = True
        return "*fault = fault_tag;"

    def format_number(self, value: float, dtype: str = "f32") -> str:
        if dtype[0] != "f":
            return "LONG_MIN" if value == -(2**63) else f"{int(value)}{'UL' if dtype == 'u64' else 'L'}"
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        return f"({float(value)!r}{'f' * (dtype != 'f64')})"

    def format_identity(self, kind: str, dtype: str) -> str:
        return self.format_number(get_identity_element(kind, DTYPES[dtype]), dtype)

    def unravel_index(self, flat: str, shape: Sequence[Dim], name: str = "") -> list[str]:
        """Return the row-major index expressions of position `flat` in `shape`.

        With `name`, the sizes are passed as by `format_argument`, as `name` followed by the axis.
        """
        if flat == "0":
            return ["0"] * len(shape)
        index: list[str] = []
        for axis, size in enumerate(shape):
            inner = dims.product(shape[axis + 1 :])
            if size in (0, 1) or inner == 0:
                index.append("0")
                continue
            digit = UnraveledIndex(self._emit_digit(flat, shape, axis, name))
            digit.flat_index, digit.weight, digit.sibling_count = flat, inner, sum(dim != 1 for dim in shape)
            index.append(digit)
        return index

    def _emit_digit(self, flat: str, shape: Sequence[Dim], axis: int, name: str) -> str:
        inner, is_outermost = dims.product(shape[axis + 1 :]), dims.product(shape[:axis]) == 1
        if not (name and self._shares_kernels):
            quotient = flat if inner == 1 else f"{flat} / {self.format_size(inner)}"
            return f"({quotient})" if is_outermost else f"({quotient} % {self.format_size(shape[axis])})"
        for inner_axis in reversed(range(axis + 1, len(shape))):
            if shape[inner_axis] != 1:
                flat = self.emit_quotient(flat, f"{name}{inner_axis}", shape[inner_axis])
        if is_outermost:
            return f"({flat})"
        argument = f"{name}{axis}", shape[axis]
        return f"({flat} - {self.emit_quotient(flat, *argument)} * {self.format_argument(*argument)})"

    def ravel_index(self, index: Index, shape: Sequence[Dim]) -> str:
        terms = [
            f"{i} * {self.format_size(dims.product(shape[axis + 1 :]))}" for axis, i in enumerate(index) if i != "0"
        ]
        return " + ".join(terms) or "0"

    def emit_formula(self, formula: Formula, operands: Sequence[str], prefix: str, lanes: Lanes) -> tuple[str, str]:
        """Return the statements that evaluate `formula`, and the variable that holds its result."""
        lines: list[str] = []

        def emit_step(step: FormulaStep, args: list[str]) -> str:
            type = get_c_type(step.dtype, lanes.width)
            code = step.emit_expression(args, type)
            if lanes.width > 1 and step.function == "cast":
                code = f"convert_{type}({args[0]})"
            elif lanes.width > 1 and step.dtype == "i32":
                code = f"as_{type}(as_u{type}({args[0]}) + as_u{type}({args[1]}))"
            code = f"round_to_half({code})" if (step.function, step.dtype) == ("cast", "f16") else code
            lines.append(f"const {type} {prefix}{len(lines)} = {code};")
            return f"{prefix}{len(lines) - 1}"

        result = formula.fold_steps(operands, emit_step)
        return "\n".join(lines), result

    def emit_constant_prefetch(self, index: Index) -> str:
        """Return statements that prefetch the biases and scales that the epilogue reads at `index`."""
        extras = (
            accessor.broadcast_to(self.output.shape)
            for accessor in self.inputs[len(self.operands) :]
            if accessor.tensor.is_constant
        )
        return "\n".join(f"PREFETCH({extra.name} + ({extra.emit_address(index)}));" for extra in extras)

    @property
    def has_short_epilogue(self) -> bool:
        """Whether the epilogue is a few vector instructions, so that unrolling it adds little compile time."""
        epilogue = self.spec.epilogue
        return epilogue is None or (
            len(epilogue.steps) <= _MAX_SHORT_EPILOGUE_STEPS
            and all(step.function in _SHORT_FUNCTIONS for step in epilogue.steps)
            and all(tensor.dtype in VECTOR_TYPES for tensor in self.spec.tensors)
        )

    def emit_input_wait(self) -> str:
        """Return the statements before which the kernel may read only constants, and after which it may store."""
        pointers = (accessor.name for accessor in self.inputs if not accessor.tensor.is_constant)
        return "\n".join([_INPUT_WAIT, *(f"ORDER_LOADS({pointer});" for pointer in pointers)])

    def _needs_lane_loop(self, lanes: Lanes) -> bool:
        epilogue, extras = self.spec.epilogue, self.inputs[len(self.operands) :]
        dtypes = (extra.tensor.dtype for extra in extras)
        return epilogue is not None and lanes.width > 1 and not is_vectorizable(epilogue, self.result_dtype, *dtypes)

    def emit_epilogue_reads(self, index: Index, lanes: Lanes, suffix: str) -> str:
        """Return statements that read the epilogue's operands at `index`, for the `emit_store` with this `suffix`."""
        extras = () if self._needs_lane_loop(lanes) else self.inputs[len(self.operands) :]
        return "\n".join(
            extra.broadcast_to(self.output.shape).emit_read(f"extra{position}{suffix}", index, lanes)
            for position, extra in enumerate(extras)
        )

    def emit_store(self, value: str, index: Index, lanes: Lanes = SCALAR, suffix: str = "") -> str:
        """Return statements that apply the epilogue to `value`, and store the result at `index`.

        With `suffix`, they use the operands that `emit_epilogue_reads` has read.
        """
        if (epilogue := self.spec.epilogue) is None:
            return self.output.emit_write(value, index, lanes)
        if self._needs_lane_loop(lanes):
            return emit_lane_loop(value, index, lanes, self.emit_store, get_c_type(self.result_dtype))
        names = [f"extra{position}{suffix}" for position in range(epilogue.arity - 1)]
        steps, result = self.emit_formula(epilogue, ["op_result", *names], "fused", lanes)
        lines = [
            f"const {get_c_type(self.result_dtype, lanes.width)} op_result = {value};",
            "" if suffix else self.emit_epilogue_reads(index, lanes, ""),
            steps,
            self.output.emit_write(result, index, lanes),
        ]
        return "\n".join(filter(None, lines))


def indent_source(source: str) -> str:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        depth -= line[0] in "})"
        lines.append(line if line[0] == "#" else "    " * depth + line)
        depth += line[-1] in "{("
    return "\n".join(lines) + "\n"
