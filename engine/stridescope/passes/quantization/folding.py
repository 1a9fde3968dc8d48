"""Follows each dequantized tensor to its consumers, and lets them read the quantized levels instead."""

from dataclasses import replace

import numpy as np

from stridescope.document import QuantizationRecord
from stridescope.ir.decisions import Decision
from stridescope.ir.formula import Formula
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.types import BYTE_DTYPES, DTYPES
from stridescope.ir.weights import Weight
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.lookup import Gather
from stridescope.ops.movement import Broadcast, Concat, Crop, Permute, Reshape
from stridescope.ops.products import MatMul
from stridescope.ops.quantized import IntegerConv, IntegerMatMul
from stridescope.ops.rows import Reduce
from stridescope.ops.windows import Conv, Pool, Resize
from stridescope.passes.base import PassConfig, PassResult
from stridescope.passes.node_factory import NodeFactory
from stridescope.passes.quantization.integer_products import (
    find_integer_violation,
    match_average_pool,
    rewrite_as_integer_pool,
    rewrite_as_integer_product,
)
from stridescope.passes.quantization.matcher import FakeQuantizer, QuantizationMatcher, QuantizedForm, Quantizer
from stridescope.passes.quantization.packed_weights import WeightPacker
from stridescope.passes.quantization.parameters import BlockedParameter

PASS_NAME = "fold-quantization"
_MAX_ZERO_POINT_ERROR = 1e-4
"""In quantization steps: what rounding the limits of a FakeQuantize to f32 can cause."""
_SAFE_SCALES = {"f32": (1e-30, 1e30), "f16": (2.0**-14, 2.0**7)}
"""By the dtype of the product, the scales with which quantizing a dequantized level returns that level."""


def fold_quantization(graph: Graph, config: PassConfig) -> PassResult:
    """Turns convolutions and matmuls of dequantized tensors into integer ones, keeps tensors in 8 bits through pools,
    concats and views, and keeps compressed weights packed."""
    if not any(map(may_be_quantized, graph)):
        return graph, []
    folder = _QuantizationFolder(graph, config)
    for node in folder.rewriter:
        if node.types and not node.epilogue:
            folder.fold_node(node)
    return folder.build_graph(), folder.decisions


def may_be_quantized(node: Node) -> bool:
    is_rounding = isinstance(node.op, Elementwise) and node.op.formula.steps[0].function == "round"
    return is_rounding or (bool(node.types) and node.type.dtype in BYTE_DTYPES)


def _only_selects_elements(node: Node) -> bool:
    match node.op:
        case Pool():
            return node.op.kind == "max"
        case Resize():
            return node.op.mode == "nearest"
    return isinstance(node.op, Broadcast | Concat | Crop | Permute | Reshape)


class _QuantizationFolder:
    """Gives each movement of a dequantized tensor an 8-bit counterpart. Pruning removes whichever has no consumer."""

    def __init__(self, graph: Graph, config: PassConfig) -> None:
        self.rewriter, self.config = GraphRewriter(graph), config
        self.decisions: list[Decision] = []
        self._records: dict[str, QuantizationRecord] = {}
        """By the id of each quantized tensor."""
        self._matcher = QuantizationMatcher(self.rewriter)
        self._packer = WeightPacker(self._matcher, config.target)
        self._forms: dict[str, QuantizedForm] = {}
        self._counterpart_ids: set[str] = set()
        self._bypassed_ids: dict[str, str] = {}

    def build_graph(self) -> Graph:
        """Each quantized tensor gets its record, and the origins of the nodes that were removed in its favor."""
        result, source_nodes = self.rewriter.build_graph(), self.rewriter.source.nodes
        nodes = {key: result[key].copy_with(quantization=x) for key, x in self._records.items() if key in result.nodes}
        removed: dict[str, list[Node]] = {}
        for node_id, levels_id in (
            *((key, form.levels.id) for key, form in self._forms.items()),
            *self._bypassed_ids.items(),
        ):
            if node_id not in result.nodes and levels_id in result.nodes:
                removed.setdefault(levels_id, []).append(source_nodes[node_id])
        nodes |= {key: nodes.get(key, result[key]).merge_origins(*others) for key, others in removed.items()}
        return result.replace_nodes(nodes)

    def fold_node(self, node: Node) -> None:
        form = None
        if isinstance(node.op, IntegerConv | IntegerMatMul):
            for levels_id, zero_point in zip(
                node.inputs[:2], [*self._matcher.get_inputs(node)[2:], None], strict=False
            ):
                self._describe_levels(levels_id, None, zero_point)
        elif isinstance(node.op, Conv | MatMul | Gather):
            self._fold_consumer(node)
        elif node.layout_constraint:
            return
        elif quantizer := self._matcher.match_quantizer(node):
            divisors = self._matcher.match_call(quantizer.scaled, "div")[1:]
            self._describe_levels(node.id, next(iter(divisors), None), quantizer.zero_point)
            self._fold_quantizer(node, quantizer)
        elif fake_quantizer := self._matcher.match_fake_quantizer(node):
            form = self._split_fake_quantizer(node, fake_quantizer)
        elif isinstance(node.op, Elementwise):
            form = self._match_dequantizing_step(node)
        elif _only_selects_elements(node) and self._forms.keys() >= set(node.inputs):
            form = self._add_counterpart(node)
        elif isinstance(node.op, Pool | Reduce) and node.inputs[0] in self._forms:
            self._fold_average(node, self._forms[node.inputs[0]])
        if form:
            self._forms[node.id] = form
            if form.scale:
                self._records[form.levels.id] = form.build_record()

    def _describe_levels(self, levels_id: str, scale: Node | None, zero_point: Node | None) -> None:
        if levels_id not in self._records:
            format_operand = self._matcher.format_operand
            self._records[levels_id] = QuantizationRecord(
                bit_count=8,
                scale=scale and format_operand(scale),
                zero_point=format_operand(zero_point) if zero_point else "0",
            )

    def _is_overridden(self, node: Node, *members: Node) -> bool:
        """An override may name the primitive, or the op of the file that it came from."""
        for node_id in (node.id, *node.origin):
            if rejection := self.config.check_overrides(PASS_NAME, node_id, (node_id, *(x.id for x in members))):
                self.decisions.append(replace(rejection, node=node.id))
                return True
        return False

    def _match_dequantizing_step(self, node: Node) -> QuantizedForm | None:
        matcher, dtype = self._matcher, node.type.dtype
        if dtype not in ("f32", "f16", "i32"):
            return None
        for source in matcher.match_call(node, "cast"):
            if source.type.dtype in BYTE_DTYPES:
                return QuantizedForm(source, matcher.get_bit_count(source))
            if (form := self._forms.get(source.id)) and dtype != "i32":
                return replace(form, dtype="f16") if dtype == "f16" else form
        differences = [tuple(operands)] if (operands := matcher.match_call(node, "sub")) else []
        for source, constant in (*differences, *matcher.match_commutative(node, "mul")):
            form = self._forms.get(source.id)
            if not form or form.scale or source.type.shape != node.type.shape:
                continue
            if parameter := matcher.match_parameter(constant):
                parameter = parameter.expand_rank(node.type.rank)
                if differences and not form.zero_point:
                    return replace(form, zero_point=parameter)
                if not differences and dtype != "i32":
                    return replace(form, scale=parameter, dtype=dtype)
        return None

    def _add_counterpart(self, node: Node) -> QuantizedForm | None:
        form, *others = forms = [self._forms[source] for source in node.inputs]
        parameters = form.tensor_parameters if others or isinstance(node.op, Pool) else None
        if others and (
            not parameters or any((x.tensor_parameters, x.dtype) != (parameters, form.dtype) for x in others)
        ):
            return None
        if isinstance(node.op, Pool) and not (parameters and parameters[2] > 0):
            return None
        zero_point, scale = (
            parameter and parameter.apply_movement(node.op, form.levels.type.shape, node.type.shape)
            for parameter in (form.zero_point, form.scale)
        )
        if bool(zero_point) != bool(form.zero_point) or bool(scale) != bool(form.scale) or self._is_overridden(node):
            return None
        levels = node.copy_with(
            id=self.rewriter.generate_id(f"{node.id}.{form.levels.type.dtype}"),
            inputs=tuple(part.levels.id for part in forms),
            types=(form.levels.type.with_shape(node.type.shape),),
            tensor_names=(),
        )
        self.rewriter.add_nodes(levels)
        self._counterpart_ids.add(levels.id)
        return QuantizedForm(levels, max(part.bit_count for part in forms), zero_point, scale, form.dtype)

    def _fold_consumer(self, node: Node) -> None:
        if isinstance(node.op, Gather):
            lhs, rhs = None, self._forms.get(node.inputs[0])
        else:
            lhs, rhs = map(self._forms.get, node.inputs)
        if not (lhs or rhs) or node.type.dtype not in ("f32", "f16") or self._matcher.get_weight(node):
            return
        if self._is_overridden(node):
            return
        violation = None if isinstance(node.op, Gather) else find_integer_violation(self._matcher, node, lhs, rhs)
        if lhs and rhs and not violation:
            self.decisions.append(rewrite_as_integer_product(self.rewriter, node, lhs, rhs))
            return
        if violation and (lhs or isinstance(node.op, Conv)):
            self.decisions.append(
                Decision.create_rejected(node.id, violation.rule, violation.reason, *violation.blamed)
            )
        if rhs and not isinstance(node.op, Conv) and self._matcher.get_weight(rhs.levels):
            self.decisions.append(self._packer.rewrite_consumer(node, rhs))

    def _fold_average(self, node: Node, form: QuantizedForm) -> None:
        op = match_average_pool(node, form.levels.type.shape)
        if op and form.tensor_parameters and node.type.dtype == form.dtype == "f32" and not self._is_overridden(node):
            self.decisions.append(rewrite_as_integer_pool(self.rewriter, node, op, form))

    def _fold_quantizer(self, node: Node, quantizer: Quantizer) -> None:
        """Remove a quantizer that only undoes a dequantization, or move it before a concat."""
        matcher = self._matcher
        if not (operands := matcher.match_call(quantizer.scaled, "div")) or matcher.get_weight(node):
            return
        x, scale = operands[0], matcher.load_scalar(operands[1])
        zero_point = matcher.load_scalar(quantizer.zero_point) if quantizer.zero_point else 0
        if casts := matcher.match_call(x, "cast"):
            x = casts[0] if casts[0].type.dtype == "f16" else x
        if scale is None or zero_point is None or x.type.shape != node.type.shape:
            return
        limits = np.iinfo(DTYPES[node.type.dtype])
        parameters = node.type.dtype, zero_point, scale

        def get_equal_levels(source: Node) -> Node | None:
            form = self._forms.get(source.id)
            if not form or form.tensor_parameters != parameters or quantizer[2:4] != (limits.min, limits.max):
                return None
            return form.levels if _SAFE_SCALES[form.dtype][0] <= scale <= _SAFE_SCALES[form.dtype][1] else None

        description = f"scale {scale:.6g} and zero point {zero_point:g}"
        if levels := get_equal_levels(x):
            if not self._is_overridden(node):
                self._replace_with_levels(node, levels)
                reason = f"It undoes a dequantization with the same {description}, so the tensor stays {parameters[0]}."
                self.decisions.append(Decision.create_accepted(node.id, "keep-8-bit", reason, x.id))
        elif isinstance(x.op, Concat) and x.type.dtype == "f32" and len(self.rewriter.source.consumers[x.id]) == 1:
            if not self._is_overridden(node, x):
                factory = NodeFactory(self.rewriter, node)
                parts = [
                    get_equal_levels(part) or self._copy_quantizer(factory, quantizer, part)
                    for part in matcher.get_inputs(x)
                ]
                NodeFactory(self.rewriter, node.merge_origins(x).copy_with(name=x.name)).replace_root(x.op, *parts)
                reason = f"Each input of the concat is quantized with its {description}, so the concat is 8-bit."
                self.decisions.append(Decision.create_accepted(node.id, "keep-8-bit", reason, x.id))
        elif (form := self._forms.get(x.id)) and (source_parameters := form.tensor_parameters):
            reason = "It requantizes from {} with zero point {:g} and scale {:.6g}".format(*source_parameters)
            reason += f" to {node.type.dtype} with {description}."
            self.decisions.append(Decision.create_rejected(node.id, "keep-8-bit", reason, x.id))

    def _replace_with_levels(self, node: Node, levels: Node) -> None:
        if levels.id in self._counterpart_ids:
            # The quantizer's id keeps its value, which the debugger can then find.
            root = node.merge_origins(levels).copy_with(name=levels.name, scope=levels.scope)
            NodeFactory(self.rewriter, root).replace_root(levels.op, *self._matcher.get_inputs(levels))
        else:
            self.rewriter.bypass_node(node, levels.id)
            self._bypassed_ids[node.id] = levels.id

    def _copy_quantizer(self, factory: NodeFactory, quantizer: Quantizer, x: Node) -> Node:
        previous_id = quantizer.scaled.inputs[0]
        for member in (quantizer.scaled, *quantizer.members, factory.root):
            inputs = (x if source.id == previous_id else source for source in self._matcher.get_inputs(member))
            x, previous_id = factory.add_node(member.op, *inputs), member.id
        return x

    def _split_fake_quantizer(self, node: Node, fake: FakeQuantizer) -> QuantizedForm | None:
        """Rewrite a FakeQuantize as a quantization to 8 bits and a dequantization."""
        with np.errstate(all="ignore"):
            scale = (fake.high.astype(np.float64) - fake.low) / fake.step_count
            exact_zero_point = -fake.low / scale
        zero_point, reason = np.rint(exact_zero_point), None
        if not 0 < fake.step_count < 256:
            reason = f"Its {fake.step_count + 1} levels do not fit in 8 bits."
        elif not (np.abs(zero_point - exact_zero_point) <= _MAX_ZERO_POINT_ERROR).all():
            reason = "Zero is not one of its output levels, so it has no integer zero point."
        elif fake.scaled.type.shape != node.type.shape:
            reason = "Its output limits broadcast its input to a larger shape."
        if reason:
            self.decisions.append(Decision.create_rejected(node.id, "fake-quantize", reason))
        if reason or self._is_overridden(node, *fake.members):
            return None
        if (zero_point == zero_point.flat[0]).all():
            zero_point = np.asarray(zero_point.flat[0])
        factory = NodeFactory(self.rewriter, node)
        low, high, zero_point_node, scale_node = (
            factory.add_constant(np.asarray(values, np.float32)) for values in (0, fake.step_count, zero_point, scale)
        )
        clipped = factory.add_call("clip", factory.add_call("round", fake.scaled), low, high)
        levels = factory.add_cast(clipped, "u8")
        centered = factory.add_cast(levels, "f32")
        centered = factory.add_call("sub", centered, zero_point_node) if zero_point.any() else centered
        factory.replace_root(Elementwise(Formula.from_function("mul", 2, "f32")), centered, scale_node)
        reason = f"It becomes a quantization to {fake.step_count + 1} levels in u8, and a dequantization."
        self.decisions.append(Decision.create_accepted(node.id, "fake-quantize", reason))
        zero_point_parameter, scale_parameter = (
            BlockedParameter.from_weight(Weight.from_array(np.asarray(values, np.float32))).expand_rank(node.type.rank)
            for values in (zero_point, scale)
        )
        bit_count = next(bits for bits in (2, 4, 8) if fake.step_count < 2**bits)
        return QuantizedForm(levels, bit_count, zero_point_parameter, scale_parameter)
