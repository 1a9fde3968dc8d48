"""The op of a TFLite operator, and the table of converters.

`TfliteOp.expand` handles what all operators share: the axis order, quantization and the fused activation. A converter
therefore computes on real values, without an activation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, override

from stridescope.errors import ModelError
from stridescope.importers.converter import Converter, ConverterTable, ConvertFunction, ConvertibleOp, format_value
from stridescope.importers.onnx.ops.quantized import dequantize_values, round_and_saturate
from stridescope.importers.tflite.schema import decode_custom_options, format_float, format_option
from stridescope.importers.tflite.tensors import Quantization, TensorDeclaration
from stridescope.ir.graph import Graph
from stridescope.ir.types import is_float, normalize_axis
from stridescope.lowering.channels_last import (
    ChannelsLastValue,
    convert_to_channels_first,
    convert_to_channels_last,
    get_channels_first_order,
)
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import align_to_axis

CUSTOM_PREFIX = "custom."
CLIP_RANGES = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUNDANT_OPTIONS = frozenset({
    # The tensors' types and shapes determine these.
    "depth_multiplier", "idx_out_type", "in_data_type", "num", "out_data_type", "out_type", "output_type",
    "values_count",
    # These select among LiteRT's integer approximations of the same function.
    "asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type",
})  # fmt: skip


@dataclass(frozen=True)
class OperandTraits:
    """How `TfliteOp.expand` prepares a converter's inputs and finishes its results."""

    axis_order: Literal["file", "channels-first", "any"] = "file"
    """With "any", the data inputs are channels-first if one of them already is, and the converter maps its axes.

    A result of the data inputs' rank has their axis order. Any other must have the file's.
    """
    data_indices: tuple[int, ...] | None = (0,)
    """The inputs that `axis_order` applies to, or None for all."""
    file_order_options: tuple[str, ...] = ()
    """If one of these options is set, "any" means the file's order."""
    copies_levels: bool = False
    """Whether quantized tensors are passed as they are stored, because the op does no arithmetic."""


FILE_ORDER = OperandTraits()
SPATIAL = OperandTraits("channels-first")
ANY_ORDER = OperandTraits("any")
ELEMENTWISE = OperandTraits("any", None)
COPY = OperandTraits(copies_levels=True)
ANY_ORDER_COPY = OperandTraits("any", copies_levels=True)

CONVERTERS = ConverterTable()
_TRAITS: dict[str, OperandTraits] = {}


def register_converter(
    *titles: str, traits: OperandTraits, **fields: Any
) -> Callable[[ConvertFunction], ConvertFunction]:
    """`fields` are the arguments of `ConverterTable.register`."""
    _TRAITS.update(dict.fromkeys(titles, traits))
    return CONVERTERS.register(*titles, **fields)


def emit_activation(emit: Emitter, name: str, x: Value) -> Value:
    if name in CLIP_RANGES:
        return emit.apply("clip", x, *CLIP_RANGES[name])
    if name not in ("NONE", "RELU"):
        # LiteRT's kernels skip TANH and SIGN_BIT, and its delegates reject them.
        raise ModelError(f"its fused activation {name} is not supported")
    return x if name == "NONE" else emit.apply("relu", x)


def _emit_parameters(emit: Emitter, quantization: Quantization) -> tuple[Value, Value | None]:
    """Return the scale and the zero point in f32, each a scalar or a vector."""
    scale, zero_point = (
        values[0] if len(set(values)) == 1 else values for values in (quantization.scales, quantization.zero_points)
    )
    return emit.constant(scale, "f32"), None if zero_point == 0 else emit.constant(zero_point, "f32")


def _dequantize_input(emit: Emitter, x: Value, quantization: Quantization) -> Value:
    # A bias is cast first, since `dequantize_values` subtracts the zero point of an i32 tensor in i32.
    levels = emit.cast(x, "f32") if x.dtype == "i32" else x
    return dequantize_values(emit, levels, *_emit_parameters(emit, quantization), quantization.axis)


@dataclass(frozen=True, eq=False)
class TfliteOp(ConvertibleOp):
    """An operator. It is rejected if its converter leaves an input unread, or an option that is not 0."""

    name: str
    options: dict[str, Any]
    custom_options: bytes | None
    """None for a builtin op."""
    input_tensors: tuple[TensorDeclaration | None, ...]
    """With None for an omitted input."""
    output_tensors: tuple[TensorDeclaration, ...]
    bodies: dict[str, Graph]
    channels_first_rank: int = 0
    """During an expansion with channels-first data inputs, their rank."""

    @property
    @override
    def title(self) -> str:
        return self.name

    @property
    @override
    def subgraphs(self) -> Mapping[str, Graph]:
        return self.bodies

    @property
    def _converter_key(self) -> str:
        return self.name if self.custom_options is None else CUSTOM_PREFIX + self.name

    @property
    @override
    def converter(self) -> Converter | None:
        return CONVERTERS.get(self._converter_key)

    @property
    @override
    def reads_only_shape(self) -> bool:
        return self.category == "shape"

    def get_option(self, name: str, default: Any = 0) -> Any:
        """Return an option's value, or its name for an enum. `default` applies if the operator has no options."""
        self.read_attributes.add(name)
        return format_option(name, self.options.get(name, default))

    def get_body(self, name: str) -> Graph:
        self.read_attributes.add(f"{name}_subgraph_index")
        return self.bodies[name]

    def get_output_dtype(self, port: int = 0) -> str:
        return self.output_tensors[port].parse_element_type().dtype

    def map_axis(self, x: Value, axis: int) -> int:
        """Return the axis of the data input `x` that the file calls `axis`."""
        return self.permute_by_axis(range(x.rank)).index(normalize_axis(axis, x.rank))

    def permute_by_axis[T](self, values: Sequence[T]) -> tuple[T, ...]:
        """Return `values`, which has one item per axis in the file's order, in the order of the data inputs."""
        if not self.channels_first_rank:
            return tuple(values)
        if len(values) != self.channels_first_rank:
            raise ModelError(f"it has parameters for {len(values)} axes, but its input has {self.channels_first_rank}")
        return tuple(values[axis] for axis in get_channels_first_order(len(values)))

    @override
    def expand(self, emit: Emitter, *inputs: Value) -> Sequence[Value]:
        if self.converter is None:
            raise ModelError(f"this {'op' if self.custom_options is None else 'custom op'} is not supported")
        traits, remaining_inputs = _TRAITS[self._converter_key], iter(inputs)
        operands = [next(remaining_inputs) if tensor else None for tensor in self.input_tensors]
        with self.translate_errors(operands):
            rank = self._choose_channels_first_rank(traits, operands)
            op = replace(self, read_attributes=set(), channels_first_rank=rank)
            tracked = [
                x and op._prepare_input(emit, traits, index, x).track_reads() for index, x in enumerate(operands)
            ]
            results = self.converter.emit_results(emit, op, tracked)
            if len(results) != len(self.output_tensors):
                raise ModelError(f"it has {len(self.output_tensors)} outputs, but computes {len(results)}")
            results = [op._finish_result(emit, traits, *pair) for pair in zip(results, op.output_tensors, strict=True)]
        for name, value in self.options.items():
            if value and name not in op.read_attributes and name not in _REDUNDANT_OPTIONS:
                raise ModelError(f"its option {name} = {format_value(format_option(name, value))} is not supported")
        self.require_inputs_read(tracked)
        return results

    def _choose_channels_first_rank(self, traits: OperandTraits, operands: Sequence[Value | None]) -> int:
        data = [x for index, x in enumerate(operands) if x and index in (traits.data_indices or (index,))]
        rank = max((x.rank for x in data), default=0)
        if traits.axis_order == "channels-first":
            if rank < 4:
                raise ModelError(f"its input has rank {rank}, but needs a batch, spatial axes and channels")
            return rank
        is_flexible = traits.axis_order == "any" and not any(map(self.options.get, traits.file_order_options))
        return rank if is_flexible and any(isinstance(x, ChannelsLastValue) and x.rank == rank for x in data) else 0

    def _prepare_input(self, emit: Emitter, traits: OperandTraits, index: int, x: Value) -> Value:
        tensor = self.input_tensors[index]
        quantization = tensor.quantization if tensor and not traits.copies_levels else None
        # A wide integer is quantized only as a bias. Elsewhere LiteRT ignores its parameters.
        if x.dtype in ("i32", "i64") and self.category not in ("convolution", "matrix"):
            quantization = None
        if quantization and len(quantization.scales) > 1:
            x, quantization = _dequantize_input(emit, x, quantization), None
        if self.channels_first_rank and index in (traits.data_indices or (index,)):
            x = convert_to_channels_first(emit, x, self.channels_first_rank)
        return _dequantize_input(emit, x, quantization) if quantization else x

    def _finish_result(self, emit: Emitter, traits: OperandTraits, x: Value, tensor: TensorDeclaration) -> Value:
        # A recurrent op reads the option itself, and applies it inside its cell.
        if "fused_activation_function" in self.options and self.category != "control":
            x = emit_activation(emit, self.get_option("fused_activation_function"), x)
        type = tensor.parse_element_type()
        if (quantization := tensor.quantization) and is_float(x.dtype) and not traits.copies_levels:
            scale, zero_point = (
                align_to_axis(emit, value, self.map_axis(x, quantization.axis), x.rank)
                if value and value.rank
                else value
                for value in _emit_parameters(emit, quantization)
            )
            x = round_and_saturate(emit, emit.apply("div", emit.cast(x, "f32"), scale or 1), zero_point, type)
        if x.dtype != type.dtype:
            raise ModelError(f"its output {tensor.name!r} is declared as {type.dtype}, but its inputs give {x.dtype}")
        return convert_to_channels_last(emit, x) if 0 < self.channels_first_rank == x.rank else x

    @override
    def format_attributes(self) -> dict[str, str]:
        options = {name: format_option(name, value) for name, value in self.options.items()}
        options |= decode_custom_options(self.custom_options or b"")
        for role, tensors in (("input", self.input_tensors), ("output", self.output_tensors)):
            for index, tensor in enumerate(tensors):
                if tensor and tensor.quantization:
                    options[f"{role} {index} quantization"] = str(tensor.quantization)
        return {
            name: format_float(value) if isinstance(value, float) else format_value(value)
            for name, value in options.items()
        }
