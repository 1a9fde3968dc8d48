"""Makes concats in place, by aliasing each input to a window of the concat's buffer."""

from dataclasses import dataclass, replace

from stridescope.ir import dims
from stridescope.ir.decisions import InPlaceVerdict, RuleViolation
from stridescope.ir.dims import Dim
from stridescope.ir.graph import BufferAlias, Graph, Node
from stridescope.ir.layout import Layout
from stridescope.ops.movement import Concat, Crop, Permute, Reshape
from stridescope.passes.base import PassConfig, PassResult
from stridescope.rules.concat_inputs import ConcatInputSite
from stridescope.rules.evaluation import describe_layout, evaluate_rules, find_first_violation
from stridescope.rules.registry import get_rules
from stridescope.rules.sites import RuleContext, RuleSite

_VIEW_RULE_IDS = {Crop: "crop-window", Reshape: "reshape-strides", Permute: "permute-strides"}
_MAX_VIEW_DEPTH = 16
"""The number of consecutive views through which a concat input is traced to its producer."""


def place_concats(graph: Graph, config: PassConfig) -> PassResult:
    """Lets the producers of each concat write directly into its buffer, unless a rule rejects that."""
    context = RuleContext(graph, config, "place-concats")
    concats = graph.find_nodes(Concat)
    # Verdicts and halos propagate from inner concats to outer ones, and addresses from outer to inner.
    for concat in concats:
        site = RuleSite(context, concat)
        verdict, _ = evaluate_rules("concat", site)
        layout = _add_input_halos(site) if verdict.planned != "no" and not site.is_output else concat.layout
        context.updated_nodes[concat.id] = concat.copy_with(
            in_place=replace(verdict, input_conditions=(0,) * len(site.sources)), layout=layout
        )
    for concat in reversed(concats):
        _ConcatAliaser(context, context[concat.id]).alias_inputs()
    decisions = [node.in_place.to_decision(node.id) for node in context.updated_nodes.values() if node.in_place]
    return graph.replace_nodes(context.updated_nodes), decisions


def _add_input_halos(site: RuleSite) -> Layout:
    """Return the concat's layout, with the halos that its inputs need at its boundaries."""
    layout, axis = site.node.assigned_layout, site.op.axis
    for index, source in enumerate(site.sources):
        lower, upper = list(source.assigned_layout.halo_lower), list(source.assigned_layout.halo_upper)
        if index > 0:
            lower[axis] = 0
        if index < len(site.sources) - 1:
            upper[axis] = 0
        if any(lower + upper):
            halo_value = (layout if layout.has_halo else source.assigned_layout).halo_value
            layout = replace(layout, halo_value=halo_value).with_halo(lower, upper)
    return layout


@dataclass(frozen=True)
class _ConcatAliaser:
    context: RuleContext
    concat: Node

    @property
    def verdict(self) -> InPlaceVerdict:
        assert self.concat.in_place is not None
        return self.concat.in_place

    def alias_inputs(self) -> None:
        op, verdict = self.concat.op, self.verdict
        if verdict.planned == "no":
            return
        assert isinstance(op, Concat)
        input_ids = self.concat.operands
        concat_layout = self.concat.assigned_layout
        if verdict.planned == "at-run-time":
            concat_layout = replace(concat_layout, dynamic_padding_axes=concat_layout.dynamic_padding_axes | {op.axis})
        windows = op.compute_input_windows(concat_layout, *(self.context[input_id].type for input_id in input_ids))
        input_violations: list[RuleViolation | None] = []
        while (index := len(input_violations)) < len(input_ids):
            if crop_count := self._alias_split_source(input_ids[index:], windows[index:], op.axis):
                input_violations += [None] * crop_count
            else:
                input_violations.append(self._alias_node(self.context[input_ids[index]], windows[index]))
        input_conditions = tuple(0 if violation else verdict.condition for violation in input_violations)
        checked = verdict.checked_rules + tuple(rule.id for rule in get_rules("part", self.context.config.policy))
        verdict = replace(verdict, input_conditions=input_conditions, checked_rules=checked)
        if violations := tuple(filter(None, input_violations)):
            first = violations[0]
            reason = f"{len(violations)} of its {len(input_ids)} inputs must be copied. {first.reason}"
            verdict = replace(verdict, planned="no", condition=0, violations=verdict.violations + violations)
            verdict = replace(verdict, rule=first.rule, reason=reason, blamed=first.blamed)
        self.context.updated_nodes[self.concat.id] = self.concat.copy_with(in_place=verdict)

    def _find_violation(self, node: Node, window: Layout) -> RuleViolation | None:
        return find_first_violation("part", ConcatInputSite(self.context, node, window, self.concat.id))

    def _alias_node(self, node: Node, window: Layout, depth: int = 0) -> RuleViolation | None:
        """Store `node` at `window`, or return the violation that prevents it.

        If `node` can be a view, its input is aliased instead. Otherwise its kernel writes to `window`.
        """
        if violation := self._find_violation(node, window):
            return violation
        source_layout = self._compute_source_layout(node, window) if depth < _MAX_VIEW_DEPTH else None
        if source_layout and self._alias_node(self.context[node.inputs[0]], source_layout, depth + 1) is None:
            self._make_view(node, window)
        else:
            condition = self.verdict.condition
            layout = window.select_layout(condition, node.assigned_layout)
            self.context.updated_nodes[node.id] = node.copy_with(
                alias=BufferAlias(self.concat.id, condition), layout=layout
            )
        return None

    def _can_be_view(self, node: Node) -> bool:
        return self.context.config.policy == "best" and not node.epilogue and not node.assigned_layout.has_halo

    def _compute_source_layout(self, node: Node, window: Layout) -> Layout | None:
        """Return the layout of the input for which `node` is a view with the layout `window`, if there is one."""
        if isinstance(node.op, Permute) and self._can_be_view(node):
            return window.permute_view(node.op.inverse)
        if isinstance(node.op, Reshape) and self._can_be_view(node):
            inverse_view = window.reshape_view(self.context[node.inputs[0]].type.shape)
            return inverse_view[0] if inverse_view and inverse_view[1] == 1 else None
        return None

    def _alias_split_source(self, input_ids: tuple[str, ...], windows: list[Layout], axis: int) -> int:
        """If the leading inputs are a complete split of one tensor, in order, alias that tensor.

        Returns:
            The number of inputs that are now in place, or 0.
        """
        first = self.context[input_ids[0]]
        if not isinstance(first.op, Crop):
            return 0
        parent = self.context[first.inputs[0]]
        crops: list[Node] = []
        offset: Dim = 0
        for candidate, window in zip(map(self.context.__getitem__, input_ids), windows, strict=True):
            expected_crop = Crop.from_axis(parent.type.shape, axis, offset, candidate.type.shape[axis])
            is_sibling_crop = (
                isinstance(candidate.op, Crop) and candidate.inputs == first.inputs and candidate not in crops
            )
            if (
                not is_sibling_crop
                or _get_crop_region(candidate.op) != _get_crop_region(expected_crop)
                or not self._can_be_view(candidate)
                or self._find_violation(candidate, window)
            ):
                return 0
            crops.append(candidate)
            offset += candidate.type.shape[axis]
            if dims.equal(offset, parent.type.shape[axis]) == 1:
                break
        else:
            return 0
        last_window = windows[len(crops) - 1]
        if self._alias_node(parent, replace(windows[0], shape=parent.type.shape, halo_upper=last_window.halo_upper)):
            return 0
        for crop, window in zip(crops, windows, strict=False):
            self._make_view(crop, window)
        return len(crops)

    def _make_view(self, node: Node, window: Layout) -> None:
        source_id, rule_id = node.inputs[0], _VIEW_RULE_IDS[type(node.op)]
        reason = (
            f"{source_id} is written into {self.concat.id} so that this view of it coincides with its window: "
            f"{describe_layout(window)}."
        )
        checked = (*(rule.id for rule in get_rules("part", "best")), rule_id)
        verdict = InPlaceVerdict("yes", 1, rule_id, reason, (source_id, self.concat.id), checked)
        self.context.updated_nodes[node.id] = node.copy_with(
            alias=BufferAlias(source_id), layout=window, in_place=verdict
        )


def _get_crop_region(op: object) -> object:
    assert isinstance(op, Crop)
    return op.starts, op.sizes, op.steps
