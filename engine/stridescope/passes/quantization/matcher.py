"""Matches the primitives that quantizing and dequantizing ops lower to, before or after constants are folded."""

from dataclasses import dataclass
from typing import NamedTuple

from stridescope.document import QuantizationRecord
from stridescope.ir import dims
from stridescope.ir.graph import GraphRewriter, Node
from stridescope.ir.types import BYTE_DTYPES, Array
from stridescope.ir.weights import Weight
from stridescope.lowering.emit import fold_constant
from stridescope.ops.base import Constant
from stridescope.ops.movement import Broadcast, Crop, Movement, Reshape
from stridescope.passes.pattern_fusion import PatternMatcher
from stridescope.passes.quantization.parameters import BlockedParameter, load_weight

_MAX_CONSTANT_DEPTH = 32
_MAX_LOADED_ELEMENTS = 1 << 18
"""Parameters per channel are read while compiling. Larger constants stay on disk."""


@dataclass(frozen=True)
class QuantizedForm:
    """A tensor that equals `(levels - zero_point) * scale`. An absent parameter is 0 or 1."""

    levels: Node
    """An 8-bit tensor of the same shape."""
    bit_count: int = 8
    zero_point: BlockedParameter | None = None
    scale: BlockedParameter | None = None
    dtype: str = "f32"
    """The narrowest type that the product is rounded to."""

    @property
    def parameters(self) -> list[BlockedParameter]:
        return [parameter for parameter in (self.zero_point, self.scale) if parameter]

    def build_record(self) -> QuantizationRecord:
        return QuantizationRecord(
            bit_count=self.bit_count,
            scale=self.scale.format_values() if self.scale else "1",
            zero_point=self.zero_point.format_values() if self.zero_point else "0",
        )

    @property
    def tensor_parameters(self) -> tuple[str, float, float] | None:
        """The dtype of the levels, the zero point and the scale, if the whole tensor shares them."""
        zero_point, scale = self.zero_point.scalar if self.zero_point else 0, self.scale.scalar if self.scale else 1
        return None if zero_point is None or scale is None else (self.levels.type.dtype, zero_point, scale)


class Quantizer(NamedTuple):
    """`clip(round(scaled) + zero_point, low, high)`, cast to 8 bits."""

    scaled: Node
    zero_point: Node | None
    low: float
    high: float
    members: tuple[Node, ...]
    """The nodes between `scaled` and the cast."""


class FakeQuantizer(NamedTuple):
    """`clip(round(scaled), 0, step_count) / step_count * (high - low) + low`."""

    scaled: Node
    step_count: int
    low: Array
    high: Array
    members: tuple[Node, ...]


class QuantizationMatcher(PatternMatcher):
    def __init__(self, rewriter: GraphRewriter) -> None:
        super().__init__(rewriter)
        self._weights: dict[str, Weight | None] = {}

    def get_weight(self, node: Node, depth: int = _MAX_CONSTANT_DEPTH) -> Weight | None:
        """Return the lazy value of `node` if it depends only on constants."""
        if node.id not in self._weights:
            sources: list[Weight | None] = []
            for source in self.get_inputs(node):
                sources.append(self.get_weight(source, depth - 1) if depth else None)
                if sources[-1] is None:
                    break
            is_foldable = node.types and not node.epilogue and None not in sources
            self._weights[node.id] = fold_constant(node.op, node.type, sources) if is_foldable else None
        return self._weights[node.id]

    def load_values(self, node: Node) -> Array | None:
        """Return the elements of `node` if it is a constant of moderate size."""
        is_small = node.type.is_static and dims.estimate_size(node.type.element_count) <= _MAX_LOADED_ELEMENTS
        return load_weight(weight) if is_small and (weight := self.get_weight(node)) else None

    def load_scalar(self, node: Node) -> float | None:
        values = self.load_values(node) if node.type.element_count == 1 else None
        return None if values is None else values.item()

    def format_operand(self, node: Node) -> str:
        """Return the value of the scale or zero point `node`, to show to the user."""
        parameter = self.match_parameter(node)
        return parameter.format_values() if parameter else "computed in each run"

    def match_parameter(self, node: Node) -> BlockedParameter | None:
        """Return the constant `node` without the broadcasts and the widening casts that produce it."""
        if (weight := self.get_weight(node)) is None or node.type.element_count == 0:
            return None
        if not isinstance(node.op, Constant) and len(node.inputs) == 1:
            [source] = self.get_inputs(node)
            is_widening = self.match_call(node, "cast") and source.type.dtype in (*BYTE_DTYPES, "f16")
            if (
                is_widening
                and node.type.dtype in ("f16", "f32", "i32")
                and source.type.dtype[0] + node.type.dtype[0] != "fi"
            ):
                return self.match_parameter(source)
            if isinstance(node.op, Broadcast | Crop | Reshape) and (parameter := self.match_parameter(source)):
                if isinstance(node.op, Broadcast) and not node.op.tiles:
                    return parameter.expand_rank(node.type.rank)
                if moved := parameter.apply_movement(node.op, source.type.shape, node.type.shape):
                    return moved
        return BlockedParameter.from_weight(weight)

    def get_bit_count(self, levels: Node) -> int:
        """Return the bits per element of the 8-bit tensor `levels`, which may have been unpacked from fewer."""
        while isinstance(levels.op, Movement) and len(levels.inputs) == 1 and not levels.epilogue:
            [levels] = self.get_inputs(levels)
        if isinstance(levels.op, Constant) and (declared_dtype := levels.op.weight.type.declared_dtype):
            return int(declared_dtype[-1])
        operands = self.match_call(levels, "bit_and") if levels.type.dtype == "u8" else []
        return {3: 2, 15: 4}.get(int(self.load_scalar(operands[1]) or 0), 8) if operands else 8

    def match_quantizer(self, node: Node) -> Quantizer | None:
        if not (node.types and node.type.dtype in BYTE_DTYPES and (operands := self.match_call(node, "cast"))):
            return None
        [clip] = operands
        if clip.type.dtype != "f32" or not (operands := self.match_call(clip, "clip")):
            return None
        total, low, high = operands[0], self.load_scalar(operands[1]), self.load_scalar(operands[2])
        rounded, zero_point = self.match_call(total, "add") or (total, None)
        if low is None or high is None or not (operands := self.match_call(rounded, "round")):
            return None
        members = tuple({member.id: member for member in (rounded, total, clip)}.values())
        return Quantizer(operands[0], zero_point, low, high, members)

    def match_fake_quantizer(self, node: Node) -> FakeQuantizer | None:
        """Match the lowering of OpenVINO's FakeQuantize in f32, with constant limits and an increasing input range."""
        members, operands = [node], dict[str, list[Node]]()
        for role, function, index in (
            ("below", "where", 2), ("above", "where", 2), ("shift", "add", 0), ("stretch", "mul", 0),
            ("normalize", "div", 0), ("round", "round", 0), ("scaled", "mul", 0), ("fraction", "div", 0),
            ("offset", "sub", 0),
        ):  # fmt: skip
            if not (arguments := self.match_call(members[-1], function)) or node.type.dtype != "f32":
                return None
            operands[role] = arguments
            members.append(arguments[index])
        x, input_low = operands["offset"]
        output_low, output_high = operands["below"][1], operands["above"][1]
        limits = self.match_call(operands["fraction"][1], "sub")
        for role, comparison, extremum in (("below", "less_equal", "min"), ("above", "greater", "max")):
            compared = self.match_call(operands[role][0], comparison)
            if compared[:1] != [x] or self.match_call(compared[1], extremum) != limits[::-1]:
                return None
        step_count = self.load_scalar(operands["scaled"][1])
        input_range, low, high = map(self.load_values, (operands["fraction"][1], output_low, output_high))
        if (
            limits[1:] != [input_low]
            or operands["shift"][1] is not output_low
            or self.match_call(operands["stretch"][1], "sub") != [output_high, output_low]
            or step_count is None
            or step_count != self.load_scalar(operands["normalize"][1])
            or input_range is None
            or not (input_range > 0).all()
            or low is None
            or high is None
        ):
            return None
        return FakeQuantizer(operands["round"][0], int(step_count), low, high, tuple(members[1:6]))
