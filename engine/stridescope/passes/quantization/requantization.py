"""Simplifies the arithmetic around integer products, once their scales and zero points are constants."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from stridescope.ir.decisions import Decision
from stridescope.ir.formula import Formula
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import BYTE_DTYPES, DTYPES, Array, TensorType, is_integer
from stridescope.ir.weights import Weight
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.quantized import IntegerConv, IntegerMatMul
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory
from stridescope.passes.quantization.folding import may_be_quantized
from stridescope.passes.quantization.matcher import QuantizationMatcher, Quantizer
from stridescope.passes.quantization.parameters import convert_zero_points, format_parameter

PASS_NAME = "fuse-requantization"
_AFFINE_FUNCTIONS = ("add", "sub", "mul", "div", "relu", "clip", "max", "min")
_MAX_CHAIN_LENGTH = 12
_MAX_FLOAT_BIAS = 1024
"""In quantization steps. Above it, scaling a float before its offset is removed would lose accuracy."""
_MAX_MOVED_FRACTION = 1e-3
"""Of the input levels. Unrelated scales move about 1e-5 of them, and scales in a simple ratio up to 0.1."""


@dataclass
class _ClampedAffine:
    """`clip(sum(tensor * multiplier for each term) + bias, low, high)`, with constants in f64."""

    terms: list[tuple[Node, Array]]
    members: list[Node]
    """The nodes that compute it."""
    bias: Array
    low: Array = field(default_factory=lambda: np.array(-np.inf))
    high: Array = field(default_factory=lambda: np.array(np.inf))

    @staticmethod
    def from_tensor(tensor: Node) -> "_ClampedAffine":
        return _ClampedAffine([(tensor, np.ones(()))], [], np.zeros(()))

    @staticmethod
    def from_sum(node: Node, addends: list["_ClampedAffine"]) -> "_ClampedAffine":
        first, second = addends
        return _ClampedAffine(
            first.terms + second.terms, [*first.members, *second.members, node], first.bias + second.bias
        )

    @property
    def is_clamped(self) -> bool:
        return bool((self.low != -np.inf).any() or (self.high != np.inf).any())

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(x.astype(np.float32)).all() for x in (self.bias, *(x for _, x in self.terms)))

    def append_step(self, node: Node, function: str, constants: list[Array]) -> bool:
        """Apply `function` to the result. Return False if the outcome has no such form."""
        self.members.append(node)
        if function in ("add", "sub"):
            addend = constants[0] if function == "add" else -constants[0]
            self.bias, self.low, self.high = self.bias + addend, self.low + addend, self.high + addend
            return True
        if function in ("mul", "div"):
            apply, was_clamped = np.multiply if function == "mul" else np.divide, self.is_clamped
            self.terms = [(tensor, apply(multiplier, constants[0])) for tensor, multiplier in self.terms]
            self.bias = apply(self.bias, constants[0])
            if was_clamped:
                self.low, self.high = apply(self.low, constants[0]), apply(self.high, constants[0])
            return not was_clamped or bool((constants[0] > 0).all())
        if function != "min":
            low = constants[0] if constants else 0
            self.low, self.high = np.maximum(self.low, low), np.maximum(self.high, low)
        if function in ("min", "clip"):
            self.low, self.high = np.minimum(self.low, constants[-1]), np.minimum(self.high, constants[-1])
        return True


def fuse_requantization(graph: Graph, config: PassConfig) -> PassResult:
    """Makes each quantization one saturating conversion, and folds the scales, zero points, bias and
    activation before it into one multiplication and one addition."""
    if not any(map(may_be_quantized, graph)):
        return graph, []
    rewriter, decisions = GraphRewriter(graph), []
    matcher = QuantizationMatcher(rewriter)
    signed_weights: dict[str, Node] = {}
    for node in rewriter:
        if isinstance(node.op, IntegerConv | IntegerMatMul):
            decision = _simplify_weights(matcher, node, signed_weights, config)
        elif (quantizer := matcher.match_quantizer(node)) and not node.layout_constraint:
            decision = _fuse_quantizer(matcher, node, quantizer, config)
        else:
            continue
        decisions += [decision] if decision else []
    return rewriter.build_graph(), decisions


def _simplify_weights(
    matcher: QuantizationMatcher, node: Node, signed_weights: dict[str, Node], config: PassConfig
) -> Decision | None:
    """Make constant weights signed, as dot product instructions require, and drop their zero point if it is 0."""
    x, weights, x_zero, *rest = matcher.get_inputs(node)
    zero_point = matcher.load_values(rest[0]) if rest else np.zeros((), DTYPES[weights.type.dtype])
    if node.epilogue or zero_point is None:
        return None
    is_shifted = weights.type.dtype == "u8" and isinstance(weights.op, Constant)
    if not is_shifted and (not rest or zero_point.any()):
        return None
    if rejection := config.check_overrides(PASS_NAME, node.id):
        return rejection
    factory = NodeFactory(matcher.rewriter, node)
    if is_shifted:
        assert isinstance(weights.op, Constant)
        if weights.id not in signed_weights:
            signed = Weight.from_sources(TensorType("i8", weights.type.shape), _subtract_128, weights.op.weight)
            record = weights.quantization and weights.quantization.copy()
            if record:
                record["zero_point"] = format_parameter(_subtract_128(zero_point))
            signed_id = matcher.rewriter.generate_id(f"{weights.id}.signed")
            signed_weights[weights.id] = weights.copy_with(
                id=signed_id, op=Constant(signed), types=(signed.type,), tensor_names=(), quantization=record
            )
            matcher.rewriter.add_nodes(signed_weights[weights.id])
        weights, zero_point = signed_weights[weights.id], _subtract_128(zero_point)
    factory.replace_root(node.op, x, weights, x_zero, *([factory.add_constant(zero_point)] if zero_point.any() else []))
    if not is_shifted:
        return None
    reason = "Its u8 weights and their zero point are stored as i8, less 128, which leaves their differences unchanged."
    return Decision.create_accepted(node.id, "signed-weights", reason, weights.id)


def _subtract_128(values: Array) -> Array:
    return np.asarray(values ^ np.uint8(128)).view(np.int8)


def _fuse_quantizer(
    matcher: QuantizationMatcher, node: Node, quantizer: Quantizer, config: PassConfig
) -> Decision | None:
    dtype, consumers = DTYPES[node.type.dtype], matcher.rewriter.source.consumers
    zero_point = matcher.load_values(quantizer.zero_point) if quantizer.zero_point else np.zeros((), np.float32)
    limits = np.iinfo(dtype)
    is_full_range = (quantizer.low, quantizer.high) == (limits.min, limits.max)
    if zero_point is None:
        assert quantizer.zero_point is not None
        sources = matcher.match_call(quantizer.zero_point, "cast")
        is_supported = is_full_range and any(source.type.dtype in BYTE_DTYPES for source in sources)
    else:
        integers = convert_zero_points(np.append(zero_point, [quantizer.low, quantizer.high]), dtype)
        is_supported = integers is not None and quantizer.low <= quantizer.high
    if not is_supported or any(len(consumers.get(member.id, ())) != 1 for member in quantizer.members):
        return None
    affine = _match_affine(matcher, quantizer.scaled)
    is_folded = zero_point is not None and _is_worth_folding(matcher, affine)
    moved_fraction = 0.0
    if is_folded and zero_point is not None:
        moved_fraction = _measure_moved_fraction(matcher, affine, quantizer, zero_point)
        is_folded = moved_fraction <= _MAX_MOVED_FRACTION
    members = [*(affine.members if is_folded else ()), *quantizer.members]
    if rejection := config.check_overrides(PASS_NAME, node.id, (member.id for member in (node, *members))):
        return rejection
    factory, scaled = NodeFactory(matcher.rewriter, node.merge_origins(*members)), quantizer.scaled

    def add_call(function: str, x: Node, values: Array) -> Node:
        return factory.add_call(function, x, factory.add_constant(np.asarray(values, np.float32)))

    def copy_cast(x: Node) -> Node:
        """The cast of a shared dequantization would be stored, whereas a copy is fused into its one consumer."""
        return factory.add_node(x.op, *matcher.get_inputs(x)) if _is_dequantization(matcher, x) else x

    reason = f"It rounds to {node.type.dtype} with one saturating conversion."
    if moved_fraction > _MAX_MOVED_FRACTION:
        reason += f" Its scales are not folded, because {moved_fraction:.1%} of the levels are ties that would move."
    if is_folded and zero_point is not None:
        products = (add_call("mul", copy_cast(tensor), multiplier) for tensor, multiplier in affine.terms)
        scaled = reduce(partial(factory.add_call, "add"), products)
        scaled = add_call("add", scaled, affine.bias) if affine.bias.any() else scaled
        if (np.rint(affine.low) + zero_point > quantizer.low).any():
            scaled = add_call("max", scaled, affine.low)
        if (np.rint(affine.high) + zero_point < quantizer.high).any():
            scaled = add_call("min", scaled, affine.high)
        titles = ", ".join(member.op.title for member in affine.members)
        reason = f"{titles} become one multiplication per input and one bias. {reason}"
    if not is_full_range and zero_point is not None:
        scaled = add_call("min", add_call("max", scaled, quantizer.low - zero_point), quantizer.high - zero_point)
    quantize = Elementwise(Formula.from_function(f"quantize_{node.type.dtype}", 2, node.type.dtype))
    factory.replace_root(quantize, scaled, quantizer.zero_point or factory.add_constant(np.zeros((), np.float32)))
    return Decision.create_accepted(
        node.id, "requantize" if is_folded else "quantize", reason, *(x.id for x in members)
    )


def _match_affine(matcher: QuantizationMatcher, last: Node, can_split: bool = True) -> _ClampedAffine:
    """Return `last` as a function of the furthest tensors from which only constants and one sum lead to it."""
    steps: list[tuple[Node, str, list[Array]]] = []
    node, consumers, affine = last, matcher.rewriter.source.consumers, None
    while isinstance(node.op, Elementwise) and node.op.function in _AFFINE_FUNCTIONS and len(steps) < _MAX_CHAIN_LENGTH:
        function, operands = node.op.function, matcher.get_inputs(node)
        is_shared = len(consumers.get(node.id, ())) != 1 and not _is_dequantization(matcher, node)
        if is_shared or node.epilogue or node.layout_constraint:
            break
        if function in ("add", "mul", "max", "min") and isinstance(operands[0].op, Constant):
            operands.reverse()
        constants = [values.astype(np.float64) for x in operands[1:] if (values := matcher.load_values(x)) is not None]
        if function == "add" and not constants and can_split and operands[0] is not operands[1]:
            affine = _ClampedAffine.from_sum(node, [_match_affine(matcher, x, can_split=False) for x in operands])
        if len(constants) < len(operands) - 1 or operands[0].type != node.type:
            break
        steps.append((node, function, constants))
        node = operands[0]
    affine = affine or _ClampedAffine.from_tensor(node)
    with np.errstate(all="ignore"):
        is_valid = all(affine.append_step(*step) for step in reversed(steps)) and affine.is_finite
    return affine if is_valid and (can_split or not affine.is_clamped) else _ClampedAffine.from_tensor(last)


def _is_dequantization(matcher: QuantizationMatcher, node: Node) -> bool:
    """Computing such a value again for each consumer costs less than storing it in f32."""
    for function in ("mul", "sub"):
        if (operands := matcher.match_call(node, function)) and isinstance(operands[1].op, Constant):
            node = operands[0]
    return any(source.type.dtype in BYTE_DTYPES for source in matcher.match_call(node, "cast"))


def _measure_moved_fraction(
    matcher: QuantizationMatcher, affine: _ClampedAffine, quantizer: Quantizer, zero_point: Array
) -> float:
    """Return the fraction of all 8-bit input levels at which `affine` rounds differently from the file's formula.

    It is 0 for other inputs, such as the sums of a convolution, whose rounding in f32 the file does not define.
    """
    sources = {tensor.id: matcher.match_call(tensor, "cast") for tensor, _ in affine.terms}
    constants = (zero_point, affine.bias, affine.low, affine.high, *(multiplier for _, multiplier in affine.terms))
    if any(x.size != 1 for x in constants) or not all(x and x[0].type.dtype in BYTE_DTYPES for x in sources.values()):
        return 0
    levels = (np.arange(256, dtype=np.float32) + np.iinfo(DTYPES[x[0].type.dtype]).min for x in sources.values())
    values: dict[str, Any] = dict(zip(sources, np.ix_(*levels), strict=True))
    for member in affine.members:
        values |= {x.id: matcher.load_values(x) for x in matcher.get_inputs(member) if x.id not in values}
        values[member.id] = member.op.evaluate([values[source] for source in member.inputs])
    products = (values[tensor.id] * multiplier.astype(np.float32) for tensor, multiplier in affine.terms)
    folded = np.clip(sum(products) + affine.bias.astype(np.float32), affine.low, affine.high)
    expected, actual = (
        np.clip(np.rint(x) + zero_point, quantizer.low, quantizer.high) for x in (values[quantizer.scaled.id], folded)
    )
    return float(np.mean(expected != actual))


def _is_worth_folding(matcher: QuantizationMatcher, affine: _ClampedAffine) -> bool:
    """A lone division stays, as does the arithmetic of an integer op, which has none: both round as the file says."""
    if len(affine.members) < 2 or not any(matcher.match_call(member, "div") for member in affine.members):
        return False
    sources = [matcher.match_call(tensor, "cast") for tensor, _ in affine.terms]
    has_only_integers = all(source and is_integer(source[0].type.dtype) for source in sources)
    return has_only_integers or bool((np.abs(affine.bias) <= _MAX_FLOAT_BIAS).all())
