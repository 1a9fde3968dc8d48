"""Matches layers that exporters decompose into small ops, and fuses each into one node."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stridescope.ir import dims
from stridescope.ir.decisions import Decision
from stridescope.ir.formula import Formula, FormulaStep
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.op import Op
from stridescope.ir.types import is_float
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Reshape
from stridescope.ops.products import Attention, MatMul
from stridescope.ops.rows import LogSoftmax, Normalize, Reduce, Softmax
from stridescope.passes.base import PassConfig, PassResult

MAX_HEAD_SIZE = 256
_MAX_ABSORBED_SCALE = 256


@dataclass(frozen=True)
class PatternMatch:
    rule_id: str
    op: Op
    inputs: tuple[Node, ...]
    rejection_reason: str | None = None
    epilogue: Formula | None = None


class PatternMatcher:
    def __init__(self, rewriter: GraphRewriter, absorbs_scales: bool = False) -> None:
        """With `absorbs_scales`, attention includes the constant factors of its queries and keys."""
        self.rewriter, self.absorbs_scales = rewriter, absorbs_scales

    def get_inputs(self, node: Node) -> list[Node]:
        return [self.rewriter[source] for source in node.inputs]

    def match_call(self, node: Node, function: str) -> list[Node]:
        """Return the operands of `node` if it applies `function`, else an empty list."""
        is_match = isinstance(node.op, Elementwise) and node.op.function == function and not node.epilogue
        return self.get_inputs(node) if is_match else []

    def match_commutative(self, node: Node, function: str) -> Iterator[tuple[Node, Node]]:
        """Yield both orders of the two operands, if `node` applies `function`."""
        if operands := self.match_call(node, function):
            yield operands[0], operands[1]
            yield operands[1], operands[0]

    def get_scalar(self, node: Node) -> float | None:
        return node.op.weight.scalar if isinstance(node.op, Constant) else None

    def split_factors(self, node: Node, stop: Node | None = None, depth: int = 4) -> tuple[float, list[Node]]:
        """Return `node` as a coefficient and the other factors of a product, without expanding `stop`."""
        if (coefficient := self.get_scalar(node)) is not None:
            return coefficient, []
        if node is not stop and depth:
            if operands := self.match_call(node, "mul"):
                (left_coefficient, left), (right_coefficient, right) = (
                    self.split_factors(operand, stop, depth - 1) for operand in operands
                )
                return left_coefficient * right_coefficient, left + right
            if (operands := self.match_call(node, "div")) and (divisor := self.get_scalar(operands[1])):
                coefficient, factors = self.split_factors(operands[0], stop, depth - 1)
                return coefficient / divisor, factors
            for function, exponent in (("square", 2), ("cube", 3)):
                if operands := self.match_call(node, function):
                    coefficient, factors = self.split_factors(operands[0], stop, depth - 1)
                    return coefficient**exponent, factors * exponent
        return 1.0, [node]

    def is_multiple(self, node: Node, expected_coefficient: float, *expected_factors: Node) -> bool:
        coefficient, factors = self.split_factors(node, stop=expected_factors[0])
        if not math.isclose(coefficient, expected_coefficient, rel_tol=1e-6):
            return False
        return sorted(factor.id for factor in factors) == sorted(factor.id for factor in expected_factors)

    def match_mean(self, node: Node) -> tuple[Node, tuple[int, ...]] | None:
        """Return the input and the axes of `node`, if it is a mean."""
        if isinstance(node.op, Reduce) and node.op.kind == "mean":
            return self.get_inputs(node)[0], node.op.axes
        return None


def _make_activation_match(function: str, rule_id: str, x: Node) -> PatternMatch:
    return PatternMatch(rule_id, Elementwise(Formula.from_function(function, 1, x.type.dtype)), (x,))


def _match_silu(matcher: PatternMatcher, node: Node) -> PatternMatch | None:
    for x, gate in matcher.match_commutative(node, "mul"):
        if matcher.match_call(gate, "sigmoid") == [x]:
            return _make_activation_match("silu", "silu", x)
    return None


def _match_gelu(matcher: PatternMatcher, node: Node) -> PatternMatch | None:
    """Match x/2 * (1 + erf(x / sqrt 2)), or its tanh approximation, with the factors in any order."""
    if not matcher.match_call(node, "mul"):
        return None
    candidates = matcher.get_inputs(node) + [
        inner
        for outer in matcher.get_inputs(node)
        for inner in matcher.match_call(outer, "mul") + matcher.match_call(outer, "div")
    ]
    for gate in candidates:
        for one, curve in matcher.match_commutative(gate, "add"):
            for x in candidates if matcher.get_scalar(one) == 1 else ():
                if not matcher.is_multiple(node, 0.5, x, gate):
                    continue
                if any(matcher.is_multiple(inner, math.sqrt(0.5), x) for inner in matcher.match_call(curve, "erf")):
                    return _make_activation_match("gelu", "gelu", x)
                if any(_is_tanh_argument(matcher, inner, x) for inner in matcher.match_call(curve, "tanh")):
                    return _make_activation_match("gelu_tanh", "gelu", x)
    return None


def _is_tanh_argument(matcher: PatternMatcher, node: Node, x: Node) -> bool:
    coefficient, factors = matcher.split_factors(node, stop=x)
    if len(factors) != 1 or not math.isclose(coefficient, math.sqrt(2 / math.pi), rel_tol=1e-6):
        return False
    return any(
        first is x and matcher.is_multiple(other, 0.044715, x, x, x)
        for first, other in matcher.match_commutative(factors[0], "add")
    )


def _match_normalization(matcher: PatternMatcher, node: Node) -> PatternMatch | None:
    """Match y / sqrt(mean(y * y) + epsilon), where y is x, or x - mean(x)."""
    quotients = [(operands[0], operands[1])] if (operands := matcher.match_call(node, "div")) else []
    for y, inverse in matcher.match_commutative(node, "mul"):
        quotients += [(y, root) for root in matcher.match_call(inverse, "reciprocal")]
        if (operands := matcher.match_call(inverse, "div")) and matcher.get_scalar(operands[0]) == 1:
            quotients.append((y, operands[1]))
    for y, root in quotients:
        for variance, addend in (
            pair for total in matcher.match_call(root, "sqrt") for pair in matcher.match_commutative(total, "add")
        ):
            mean, epsilon = matcher.match_mean(variance), matcher.get_scalar(addend)
            if mean is None or epsilon is None or not matcher.is_multiple(mean[0], 1, y, y):
                continue
            if (operands := matcher.match_call(y, "sub")) and matcher.match_mean(operands[1]) == (operands[0], mean[1]):
                return PatternMatch("layer-norm", Normalize(mean[1], epsilon), (operands[0],))
            return PatternMatch("rms-norm", Normalize(mean[1], epsilon, centres=False), (y,))
    return None


def _match_log_softmax(matcher: PatternMatcher, node: Node) -> PatternMatch | None:
    """Match y - log(sum(exp(y))), where y is x - max(x)."""
    if not (outer := matcher.match_call(node, "sub")) or not (inner := matcher.match_call(outer[0], "sub")):
        return None
    (x, maximum), sums = inner, matcher.match_call(outer[1], "log")
    if not (
        sums and isinstance(maximum.op, Reduce) and maximum.op.kind == "max" and matcher.get_inputs(maximum) == [x]
    ):
        return None
    if sums[0].op != Reduce(maximum.op.axes, "sum"):
        return None
    is_match = matcher.match_call(matcher.get_inputs(sums[0])[0], "exp") == [outer[0]]
    return PatternMatch("log-softmax", LogSoftmax(maximum.op.axes), (x,)) if is_match else None


def _strip_softmax_guard(matcher: PatternMatcher, weights: Node) -> tuple[Node, bool, list[Node]]:
    """Match `where(condition, 0, softmax)`. PyTorch's condition tests for NaN, and ONNX's tests each row's mask.

    Returns:
        The softmax (or `weights` if there is no guard), whether its NaNs are zeroed, and for a row mask the nodes of
        the condition and the zero.
    """
    if (
        (operands := matcher.match_call(weights, "where"))
        and matcher.get_scalar(operands[1]) == 0
        and operands[2].type.shape == weights.type.shape
    ):
        condition, zero, softmax = operands
        if any(
            matcher.match_call(comparison, "equal") == [softmax, softmax]
            for comparison in matcher.match_call(condition, "not")
        ):
            return softmax, True, []
        if condition.type.shape[-1:] in ((), (1,)):
            return softmax, False, [condition, zero]
    return weights, False, []


def _skip_inverse_reshapes(matcher: PatternMatcher, node: Node) -> Node:
    """Return the input of a chain of reshapes that restores its shape, as in exports of Whisper and BART."""
    source = node
    while isinstance(source.op, Reshape):
        source = matcher.get_inputs(source)[0]
    return source if source.type.shape == node.type.shape else node


def _strip_scale(matcher: PatternMatcher, node: Node) -> tuple[float, Node]:
    """Return `node` as a constant factor and a tensor, if nothing else needs the product."""
    scale, factors = matcher.split_factors(node, depth=1)
    is_private = len(matcher.rewriter.source.consumers[node.id]) == 1 and not node.layout_constraint
    is_scaled = len(factors) == 1 and factors[0].type.shape == node.type.shape
    # With a factor far from 1, the unscaled scores could overflow or underflow.
    is_moderate = 1 / _MAX_ABSORBED_SCALE <= abs(scale) <= _MAX_ABSORBED_SCALE
    return (scale, factors[0]) if matcher.absorbs_scales and is_private and is_scaled and is_moderate else (1.0, node)


def _match_attention(matcher: PatternMatcher, node: Node) -> PatternMatch | None:
    if not isinstance(node.op, MatMul):
        return None
    weights, values = matcher.get_inputs(node)[:2]
    weights, zeroes_nan, guard_inputs = _strip_softmax_guard(matcher, _skip_inverse_reshapes(matcher, weights))
    epilogue = Formula(3, (FormulaStep("where", (~1, ~2, ~0), node.type.dtype),)) if guard_inputs else None
    if weights.op != Softmax((weights.type.rank - 1,)):
        return None
    scores = matcher.get_inputs(weights)[0]
    for scaled, mask in [
        (scores, []),
        *((first, [second]) for first, second in matcher.match_commutative(scores, "add")),
    ]:
        scale, factors = matcher.split_factors(scaled)
        if len(factors) != 1 or not isinstance(factors[0].op, MatMul) or factors[0].type.shape != scores.type.shape:
            continue
        (query_scale, queries), (key_scale, keys) = (
            _strip_scale(matcher, operand) for operand in matcher.get_inputs(factors[0])[:2]
        )
        head_sizes = (queries.type.shape[-1], values.type.shape[-1])
        is_supported = dims.is_static(head_sizes) and all(
            0 < dims.estimate_size(size) <= MAX_HEAD_SIZE for size in head_sizes
        )
        rejection_reason = None
        if node.type.dtype == "f64":
            rejection_reason = "The fused kernel supports f32 and f16, not f64."
        elif not is_supported:
            rejection_reason = (
                f"The fused kernel needs static head sizes up to {MAX_HEAD_SIZE}, not {list(head_sizes)}."
            )
        return PatternMatch(
            "attention",
            Attention(scale * query_scale * key_scale, zeroes_nan),
            (queries, keys, values, *mask, *guard_inputs),
            rejection_reason,
            epilogue,
        )
    return None


_PATTERNS: tuple[Callable[[PatternMatcher, Node], PatternMatch | None], ...] = (
    _match_silu,
    _match_gelu,
    _match_normalization,
    _match_log_softmax,
    _match_attention,
)


def fuse_patterns(graph: Graph, config: PassConfig) -> PassResult:
    """Replaces decomposed LayerNorm, RMSNorm, GELU, SiLU, LogSoftmax and attention with one node each."""
    rewriter, decisions = GraphRewriter(graph), []
    matcher = PatternMatcher(rewriter, absorbs_scales=config.policy == "best")
    for node in rewriter:
        if not isinstance(node.op, Elementwise | MatMul) or not is_float(node.type.dtype):
            continue
        match = next(filter(None, (pattern(matcher, node) for pattern in _PATTERNS)), None)
        if match is None or match.op.infer_type(*(source.type for source in match.inputs)).shape != node.type.shape:
            continue
        interior = _find_interior_nodes(rewriter, node, match.inputs)
        if any(member.epilogue or member.layout_constraint != node.layout_constraint for member in (node, *interior)):
            continue
        member_ids = {node.id, *(member.id for member in interior)}
        external_consumer_ids = [
            consumer for member in interior for consumer in graph.consumers[member.id] if consumer not in member_ids
        ]
        if match.rejection_reason or external_consumer_ids:
            reason = match.rejection_reason or f"{external_consumer_ids[0]} consumes a value from inside the pattern."
            decisions.append(Decision.create_rejected(node.id, match.rule_id, reason, *external_consumer_ids))
            continue
        if rejection := config.check_overrides("recognise", node.id, member_ids):
            decisions.append(rejection)
            continue
        inputs = tuple(source.id for source in match.inputs)
        rewriter.add_nodes(node.merge_origins(*interior).copy_with(op=match.op, inputs=inputs, epilogue=match.epilogue))
        reason = f"These {len(interior) + 1} nodes compute {match.op.title}."
        decisions.append(Decision.create_accepted(node.id, match.rule_id, reason, *(member.id for member in interior)))
    return rewriter.build_graph(), decisions


def _find_interior_nodes(rewriter: GraphRewriter, root: Node, pattern_inputs: tuple[Node, ...]) -> list[Node]:
    interior: dict[str, Node] = {}
    pending = list(root.inputs)
    while pending:
        node = rewriter[pending.pop()]
        if node not in pattern_inputs and node.id not in interior and not isinstance(node.op, Constant):
            interior[node.id] = node
            pending += node.inputs
    return list(interior.values())
