"""Pairs the tensors of two models by structure, and by name where structure is ambiguous or has changed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stridescope.accuracy.tensor_graph import QUANTIZER_KINDS, TensorFamily, TensorGraph, get_kind
from stridescope.errors import InputError
from stridescope.importers.graph_assembly import Port
from stridescope.importers.onnx.ops import OnnxOp
from stridescope.importers.openvino.ops import IrOp
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.symbol_bindings import SymbolBindings

type Frontier = frozenset[TensorFamily]
"""The matched tensors of the reference from which a tensor is computed, without passing another matched tensor."""

_QUANTIZER_AFFIX = re.compile(
    r"^graph_(input|output)_cast_|"
    r"(_quantized(_float)?|_(Dequantize|Quantize)Linear_(Input|Output)(_\d+)?|_quant(_float)?|_Q4|_cast_to_fp16)$"
)
_FOLDED_KINDS = ("BatchNormalization", "Identity", "Dropout")
_CLAMPING_KINDS = ("Relu", "Clip", "Identity", "Dropout")
"""A quantizer's range can replace these."""
_MAX_UNMATCHED_NODE_COUNT = 256
_MAX_SEARCH_DEPTH = 4


@dataclass(frozen=True, eq=False)
class TensorMatch:
    reference: TensorFamily
    candidate: TensorFamily


def match_tensors(reference: TensorGraph, candidate: TensorGraph, sizes: SymbolBindings) -> list[TensorMatch]:
    """Return the pairs in the candidate's execution order, starting with the graph inputs.

    Raises:
        InputError: The models' outputs do not correspond.
    """
    matcher = _TensorMatcher(reference, candidate, sizes)
    matcher.match_interface()
    for node in candidate.graph:
        matcher.match_node(node)
    families = dict.fromkeys((*map(candidate.families.__getitem__, candidate.input_ports.values()),))
    families |= dict.fromkeys(candidate.families.values())
    return [TensorMatch(matcher.partners[family], family) for family in families if family in matcher.partners]


def is_weight_transposed(node: Node) -> bool:
    """Return whether a matrix product stores its second operand with the output channels first."""
    if isinstance(node.op, OnnxOp):
        return bool(node.op.attribute_values.get("transB"))
    return isinstance(node.op, IrOp) and node.op.get_bool("transpose_b")


def _has_bias(node: Node) -> bool:
    return get_kind(node) in ("Conv", "ConvTranspose", "MatMul") and len(node.inputs) > 2


def _find_sole_successor(graph: TensorGraph, family: TensorFamily) -> TensorFamily | None:
    """Return the result of the family's only reader, if that reads no other tensor but constants."""
    reader = family.sole_reader
    return graph.families.get((reader.id, 0)) if reader and len(graph.get_data_inputs(reader)) == 1 else None


def _skip_bias(graph: TensorGraph, family: TensorFamily) -> TensorFamily | None:
    successor = _find_sole_successor(graph, family)
    return successor if successor and get_kind(family.readers[0]) == "Add" else None


class _TensorMatcher:
    def __init__(self, reference: TensorGraph, candidate: TensorGraph, sizes: SymbolBindings) -> None:
        self.reference, self.candidate, self._sizes = reference, candidate, sizes
        self.partners: dict[TensorFamily, TensorFamily] = {}
        """The reference's family for each matched family of the candidate."""
        self._matched: set[TensorFamily] = set()
        self._candidate_frontiers: dict[str, Frontier] = {}
        self._families_by_name = {reference.get_name(port): family for port, family in reference.families.items()}
        self._candidates_by_name = {candidate.get_name(port): family for port, family in candidate.families.items()}
        self._positions = {node_id: index for index, node_id in enumerate(reference.graph.nodes)}
        self._source_nodes = defaultdict[str, list[Node]](list)
        """By kind, the reference's nodes that depend on the shapes of the inputs, but not on their elements."""
        dependent_ids = {node_id for node_id, _ in reference.input_ports.values()}
        for node in reference.graph:
            if any(port[0] in dependent_ids for port in reference.get_data_inputs(node)):
                dependent_ids.add(node.id)
            elif node.id not in reference.constant_ids and node.id not in dependent_ids:
                self._source_nodes[get_kind(node)].append(node)

    def match_interface(self) -> None:
        reference, candidate = self.reference, self.candidate
        for name, port in reference.input_ports.items():
            self._add_match(reference.families[port], candidate.families[candidate.input_ports[name]])
        for name, port in reference.output_ports.items():
            other_port = candidate.output_ports[name]
            types = reference.get_type(port), candidate.get_type(other_port)
            has_equal_shapes = self._has_equal_shapes(port, other_port) or (
                types[0].rank == types[1].rank
                and any(
                    not dims.find_symbols(size) <= self._sizes.values.keys() for type in types for size in type.shape
                )
            )
            if not has_equal_shapes or (types[0].dtype[0] == "f") != (types[1].dtype[0] == "f"):
                raise InputError(f"output {name!r} is {types[0]} in the reference, but {types[1]} in the candidate")
            if port in reference.families and other_port in candidate.families:
                self._add_match(reference.families[port], candidate.families[other_port])

    def match_node(self, node: Node) -> None:
        if node.id in self.candidate.constant_ids:
            return
        frontier: Frontier = frozenset()
        for port in self.candidate.get_data_inputs(node):
            family = self.candidate.families.get(port)
            is_matched = family is not None and family in self.partners
            frontier |= {self.partners[family]} if family and is_matched else self._candidate_frontiers[port[0]]
        self._candidate_frontiers[node.id] = frontier
        for port in ((node.id, index) for index in range(len(node.types))):
            if (family := self.candidate.families.get(port)) and family.root == port and family not in self.partners:
                self._match_family(node, family, frontier)

    def _add_match(self, reference: TensorFamily, candidate: TensorFamily) -> None:
        if reference not in self._matched and candidate not in self.partners:
            self.partners[candidate] = reference
            self._matched.add(reference)

    def _has_equal_shapes(self, reference_port: Port, candidate_port: Port) -> bool:
        shapes = self.reference.get_type(reference_port).shape, self.candidate.get_type(candidate_port).shape
        return self._sizes.evaluate_shape(shapes[0]) == self._sizes.evaluate_shape(shapes[1])

    def _match_family(self, node: Node, family: TensorFamily, frontier: Frontier) -> None:
        named = self._find_by_name(family)
        options = self._find_by_structure(node, family, frontier)
        if named and any(named in self._iterate_chain(option) for option in options):
            self._add_match(self._skip_absent_ops(named, family, _CLAMPING_KINDS), family)
        elif options:
            best = max(options, key=lambda option: self._score_option(node, option)) if options[1:] else options[0]
            self._match_after_bias(node, best, family)
        elif named:
            # Fusion has changed the ops. A generated name may recur by chance, so the tensors must be related.
            named_frontier = self._find_reference_frontier(self.reference.graph[named.root[0]])
            if named_frontier is not None and (named_frontier == frontier or named_frontier & frontier):
                self._add_match(self._skip_absent_ops(named, family, _CLAMPING_KINDS), family)

    def _match_after_bias(self, node: Node, option: TensorFamily, family: TensorFamily) -> None:
        """One model may add the bias in a separate node. The tensors are equal only after that."""
        folded = self._skip_absent_ops(option, family, _FOLDED_KINDS)
        last_nodes = [self.reference.graph[member.root[0]] for member in (option, folded)]
        has_bias = _has_bias(last_nodes[0]) or (folded is not option and get_kind(last_nodes[1]) == _FOLDED_KINDS[0])
        reference: TensorFamily | None = folded
        candidate: TensorFamily | None = family
        if has_bias and not _has_bias(node):
            candidate = _skip_bias(self.candidate, family)
        elif _has_bias(node) and not has_bias:
            reference = _skip_bias(self.reference, folded)
        if reference and candidate:
            self._add_match(self._skip_absent_ops(reference, candidate, _CLAMPING_KINDS), candidate)

    def _skip_absent_ops(
        self, reference: TensorFamily, candidate: TensorFamily, kinds: tuple[str, ...]
    ) -> TensorFamily:
        """Advance past the reference's following ops of these `kinds`, where the candidate has absorbed them."""
        absent_kinds = set(kinds) - set(map(get_kind, candidate.readers))
        if not any(get_kind(node) in QUANTIZER_KINDS for node in candidate.conversions):
            absent_kinds -= {"Relu", "Clip"}
        while (successor := _find_sole_successor(self.reference, reference)) and successor not in self._matched:
            # The candidate may express the op with other ops, and then has its result under the same name.
            namesake = self._candidates_by_name.get(self.reference.get_name(successor.root), candidate)
            if get_kind(reference.readers[0]) not in absent_kinds or namesake in self._iterate_descendants(candidate):
                break
            reference = successor
        return reference

    def _iterate_descendants(self, family: TensorFamily) -> Iterator[TensorFamily]:
        """Yield the results of the candidate's element-wise ops that follow `family` and read nothing else."""
        while (successor := _find_sole_successor(self.candidate, family)) and family.readers[
            0
        ].op.category == "elementwise":
            yield (family := successor)

    def _iterate_chain(self, family: TensorFamily | None) -> Iterator[TensorFamily]:
        """Yield `family`, and the results of the following ops that its producer could absorb."""
        while family:
            yield family
            reader = family.sole_reader
            is_absorbable = reader and (reader.op.category == "elementwise" or get_kind(reader) in _FOLDED_KINDS)
            family = _find_sole_successor(self.reference, family) if is_absorbable else None

    def _find_by_name(self, family: TensorFamily) -> TensorFamily | None:
        names = [self.candidate.get_name(port) for port in reversed(family.members)]
        names += [name for node in family.conversions for name in node.tensor_names]
        for name in (*names, *(_QUANTIZER_AFFIX.sub("", name) for name in names)):
            named = self._families_by_name.get(name)
            if named and named not in self._matched and self._has_equal_shapes(named.root, family.root):
                return named
        return None

    def _find_by_structure(self, node: Node, family: TensorFamily, frontier: Frontier) -> list[TensorFamily]:
        """Return the reference's unmatched tensors that the same kind of op computes from `frontier`."""
        kind, options = get_kind(node), []
        for other in self._iterate_successors(frontier) if frontier else self._source_nodes[kind]:
            option = self.reference.families.get((other.id, family.root[1])) if get_kind(other) == kind else None
            is_available = option and option.root[0] == other.id and option not in self._matched
            if option and is_available and self._has_equal_shapes(option.root, family.root):
                options.append(option)
        nodes = self.reference.graph.nodes
        return [option for option in options if self._find_reference_frontier(nodes[option.root[0]]) == frontier]

    def _iterate_successors(self, frontier: Frontier) -> Iterator[Node]:
        """Yield the readers of the frontier's last tensor, then theirs through ops that the candidate may lack."""
        nodes = max(frontier, key=lambda family: self._positions[family.root[0]]).readers
        for _ in range(_MAX_SEARCH_DEPTH):
            yield from nodes
            ports = [(node.id, index) for node in nodes for index in range(len(node.types))]
            ports = [port for port in ports if self._is_transparent(port)]
            nodes = list({user.id: user for port in ports for user in self.reference.consumers.get(port, ())}.values())

    def _is_transparent(self, port: Port) -> bool:
        family, node = self.reference.families.get(port), self.reference.graph[port[0]]
        if family is None:
            return not self.reference.is_shape(port)
        return family not in self._matched and (node.op.category == "movement" or get_kind(node) in _FOLDED_KINDS)

    def _find_reference_frontier(self, node: Node) -> Frontier | None:
        """Return None if the node is too far from the matched tensors."""
        frontier, visited_ids, pending_nodes = set[TensorFamily](), set[str](), [node]
        while pending_nodes and len(visited_ids) < _MAX_UNMATCHED_NODE_COUNT:
            for port in self.reference.get_data_inputs(pending_nodes.pop()):
                if (family := self.reference.families.get(port)) and family in self._matched:
                    frontier.add(family)
                elif port[0] not in visited_ids:
                    visited_ids.add(port[0])
                    pending_nodes.append(self.reference.graph[port[0]])
        return None if pending_nodes else frozenset(frontier)

    def _score_option(self, node: Node, option: TensorFamily) -> tuple[float, bool, bool]:
        """Tell apart nodes that read the same tensors, such as the projections of an attention layer."""
        other = self.reference.graph[option.root[0]]
        return (
            self._measure_constant_similarity(other, node),
            _QUANTIZER_AFFIX.sub("", node.name) == other.name,
            node.op.format_attributes() == other.op.format_attributes(),
        )

    def _measure_constant_similarity(self, reference_node: Node, candidate_node: Node) -> float:
        """Return the correlation of the nodes' first constants. Unlike a distance, it survives a wrong scale."""
        arrays = []
        for graph, node in ((self.reference, reference_node), (self.candidate, candidate_node)):
            if (port := next(filter(graph.is_constant, node.edges), None)) is None:
                return 0
            array = graph.load_constant(port)
            arrays.append((array.T if is_weight_transposed(node) else array).astype(np.float64).ravel())
        first, second = arrays
        if first.shape != second.shape or np.array_equal(first, second):
            return 2 if first.shape == second.shape else -2
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(first @ second / np.sqrt((first @ first) * (second @ second))))
