"""Divides both models at their matched tensors into regions, and groups the regions that differ into layers."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stridescope.accuracy.matching import TensorMatch, is_weight_transposed
from stridescope.accuracy.quantizers import Quantizer, find_activation_quantizer
from stridescope.accuracy.tensor_graph import (
    QUANTIZER_KINDS,
    VALUE_PRESERVING_KINDS,
    TensorFamily,
    TensorGraph,
    collect_nodes,
    get_kind,
)
from stridescope.importers.graph_assembly import Port
from stridescope.ir import dims
from stridescope.ir.graph import Node
from stridescope.ir.types import Array, TensorType, is_float
from stridescope.ops.base import Input

_WEIGHTED_CATEGORIES = ("convolution", "matrix", "lookup")
_NARROW_DTYPES = ("f16", "i8", "u8", "i16", "u16")


def is_narrow(type: TensorType) -> bool:
    return type.dtype in _NARROW_DTYPES or type.declared_dtype is not None


def has_body(node: Node) -> bool:
    return get_kind(node) in ("If", "Loop", "Scan", "TensorIterator")


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes of one model that compute a matched tensor from earlier ones, without those that compute shapes."""

    graph: TensorGraph
    family: TensorFamily
    nodes: list[Node]
    inputs: list[Port]

    @cached_property
    def operators(self) -> list[Node]:
        """The nodes that compute on activations, other than quantizers and casts between floats."""
        return [
            node
            for node in self.nodes
            if node.id not in self.graph.constant_ids
            and get_kind(node) not in QUANTIZER_KINDS
            and node not in self.family.conversions
        ]

    @cached_property
    def main_node(self) -> Node:
        """The node after which the region is named."""
        weighted_nodes = [node for node in self.operators if node.op.category in _WEIGHTED_CATEGORIES]
        float_nodes = [node for node in weighted_nodes + self.operators if is_float(node.type.dtype)]
        return float_nodes[0] if float_nodes else self.graph.graph[self.family.root[0]]

    @property
    def source_ids(self) -> list[str]:
        """The ids in the import stage, starting with that of the tensor's producer."""
        nodes = [self.graph.graph[self.family.root[0]], *self.nodes]
        return list(
            dict.fromkeys(key for node in nodes if node.id not in self.graph.constant_ids for key in node.origin)
        )

    def is_scaling(self, node: Node) -> bool:
        """Return whether `node` applies a factor. OpenVINO's converter adds a factor of 1 for Gemm's alpha."""
        if get_kind(node) not in ("Mul", "Div"):
            return get_kind(node) == "BatchNormalization"
        return not any(
            (self.graph.load_constant(port) == 1).all() for port in filter(self.graph.is_constant, node.edges)
        )

    def list_weights(self) -> list[tuple[Node, Port]]:
        """Return each float constant that an operator reads, with that operator."""
        return [
            (node, port)
            for node in self.operators
            for port in node.edges
            if self.graph.is_constant(port) and is_float(self.graph.get_type(port).dtype)
        ]


@dataclass(frozen=True)
class WeightMatch:
    reference: Port
    candidate: Port
    is_transposed: bool
    channel_axis: int
    """In the candidate."""
    smoothing_factor: Port | None = None
    """The factor for each input channel that SmoothQuant has moved from the weight to the candidate's input."""

    def load_values(self, reference: TensorGraph, candidate: TensorGraph) -> tuple[Array, Array]:
        """Return both weights in the candidate's shape and scaling."""
        expected, actual = reference.load_constant(self.reference), candidate.load_constant(self.candidate)
        expected = (expected.swapaxes(-1, -2) if self.is_transposed else expected).reshape(actual.shape)
        if self.smoothing_factor:
            factor = candidate.load_constant(self.smoothing_factor).reshape(-1)
            expected = expected / (factor[:, None] if self.channel_axis else factor)
        return expected, actual


@dataclass(eq=False)
class RegionPair:
    reference: Region
    candidate: Region
    layer: "Layer | None" = None
    """None if both regions compute the same."""

    @cached_property
    def quantizer(self) -> Quantizer | None:
        return find_activation_quantizer(self.candidate.graph, self.candidate.family)

    @cached_property
    def weights(self) -> list[WeightMatch]:
        """Empty if one model has folded a factor into its weights, such as a batch norm's, that cannot be undone."""
        smoothing_node = self._find_smoothing_node()
        scaling_kinds = [
            sorted(
                get_kind(node) for node in region.operators if node is not smoothing_node and region.is_scaling(node)
            )
            for region in (self.reference, self.candidate)
        ]
        unmatched = self.reference.list_weights() if scaling_kinds[0] == scaling_kinds[1] else []
        matches = []
        for node, port in self.candidate.list_weights():
            type = self.candidate.graph.get_type(port)
            factor = (
                smoothing_node.edges[1] if smoothing_node and get_kind(node) == "MatMul" and type.rank == 2 else None
            )
            for other_node, other_port in unmatched if node is not smoothing_node else ():
                other_type = self.reference.graph.get_type(other_port)
                if other_type.element_count == type.element_count != 0:
                    is_transposed = is_weight_transposed(node) != is_weight_transposed(other_node)
                    has_channels_first = node.op.category == "convolution" or is_weight_transposed(node)
                    is_transposed &= min(type.rank, other_type.rank) > 1
                    matches.append(
                        WeightMatch(other_port, port, is_transposed, 0 if has_channels_first else -1, factor)
                    )
                    unmatched.remove((other_node, other_port))
                    break
        return matches

    def _find_smoothing_node(self) -> Node | None:
        """Return the multiplication by a constant vector that only the candidate has before a MatMul."""
        graph, operators = self.candidate.graph, self.candidate.operators
        if list(map(get_kind, operators[:2])) != ["Mul", "MatMul"] or get_kind(self.reference.main_node) != "MatMul":
            return None
        factor, is_in_reference = operators[0].edges[1], any(map(self.reference.is_scaling, self.reference.operators))
        is_vector = graph.get_type(factor).element_count == operators[0].type.shape[-1]
        return operators[0] if graph.is_constant(factor) and is_vector and not is_in_reference else None

    @property
    def has_matrix_weights(self) -> bool:
        return any(node.op.category in _WEIGHTED_CATEGORIES for node, _ in self.candidate.list_weights())

    def is_lossy(self) -> bool:
        """Return whether the candidate's region uses a narrow type, or other weights than the reference's."""
        nodes = self.candidate.nodes
        nodes = [
            *nodes,
            *(primitive for node in filter(has_body, nodes) if node.expansion for primitive in node.expansion.nodes),
        ]
        if any(get_kind(node) in QUANTIZER_KINDS or any(map(is_narrow, node.types)) for node in nodes):
            return True
        graphs = self.reference.graph, self.candidate.graph
        return not all(np.array_equal(*weight.load_values(*graphs), equal_nan=True) for weight in self.weights)


@dataclass(eq=False)
class Layer:
    """The unit that can be kept in float: an op with its weights and the quantizers of its output."""

    name: str
    node: Node
    """The reference's node."""
    pairs: list[RegionPair] = field(default_factory=list)


class ModelPartition:
    """Both models' regions, in the candidate's execution order.

    Args:
        reference: The float model.
        candidate: The model under test.
        matches: The result of `match_tensors`.
        all_regions_differ: Whether the models run on different engines or devices.
    """

    def __init__(
        self, reference: TensorGraph, candidate: TensorGraph, matches: list[TensorMatch], all_regions_differ: bool
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.pairs_by_reference_port: dict[Port, RegionPair] = {}
        self.pairs_by_candidate_port: dict[Port, RegionPair] = {}
        self.pairs: list[RegionPair] = []
        layers_by_node_id: dict[str, Layer] = {}
        for match in matches:
            pair = RegionPair(
                _collect_region(reference, match.reference, self.pairs_by_reference_port),
                _collect_region(candidate, match.candidate, self.pairs_by_candidate_port),
            )
            self.pairs.append(pair)
            self.pairs_by_reference_port |= dict.fromkeys(match.reference.members, pair)
            self.pairs_by_candidate_port |= dict.fromkeys(match.candidate.members, pair)
            if pair.candidate.nodes and (all_regions_differ or pair.is_lossy()):
                node = pair.reference.main_node
                # A graph input is not a layer, so its quantizer's name stands for it.
                name = pair.candidate.nodes[-1].name if isinstance(node.op, Input) else node.name
                pair.layer = self._find_owner(pair) or layers_by_node_id.setdefault(node.id, Layer(name, node))
                pair.layer.pairs.append(pair)
        self.layers = list(layers_by_node_id.values())

    def find_candidate_port(self, reader: RegionPair, reference_port: Port) -> Port:
        """Return the candidate's tensor that the reference's nodes of `reader` read, when they run in its place."""
        source = self.pairs_by_reference_port[reference_port]
        if source is reader:
            return source.candidate.family.root
        ports = (port for port in reader.candidate.inputs if self.pairs_by_candidate_port[port] is source)
        return next(ports, source.candidate.family.final)

    def _get_sole_source(self, pair: RegionPair) -> RegionPair | None:
        sources = set(map(self.pairs_by_candidate_port.__getitem__, pair.candidate.inputs))
        return sources.pop() if len(sources) == 1 else None

    def _find_owner(self, pair: RegionPair) -> Layer | None:
        """Return the earlier layer whose output `pair` quantizes, if it has no quantization of its own."""
        source = self._get_sole_source(pair)
        if source is None or pair.has_matrix_weights:
            return None
        if source.layer and all(get_kind(node) in VALUE_PRESERVING_KINDS for node in pair.candidate.operators):
            # Rounding values to the same levels again is harmless, until the earlier layer is in float.
            quantizers = [
                other.quantizer for other in (pair, source) if other.quantizer and not other.quantizer.is_dynamic
            ]
            if not quantizers or (len(quantizers) == 2 and quantizers[0].has_equal_parameters(quantizers[1])):
                return source.layer
        # A layer's output may be quantized only after its bias and its activation function.
        current = pair
        while pair.candidate.family.conversions and source and _is_epilogue(current, source):
            if source.layer:
                return source.layer if source.has_matrix_weights else None
            current, source = source, self._get_sole_source(source)
        return None

    def is_channels_first(self, pair: RegionPair) -> bool:
        """Return whether the tensor's channels are on axis 1, as in a convolutional network, and not on the last."""
        return pair.reference.family.root[0] in self._channels_first_ids

    @cached_property
    def _channels_first_ids(self) -> set[str]:
        graph, node_ids = self.reference.graph, set()
        for node in graph:
            if node.op.category == "convolution":
                node_ids |= {node.id, node.inputs[0]}
            elif node.types and get_kind(node) != "Transpose":
                sources = (graph[key] for key in node.inputs if key in node_ids)
                if any(source.type.rank == node.type.rank for source in sources):
                    node_ids.add(node.id)
        return node_ids


def _is_epilogue(pair: RegionPair, source: RegionPair) -> bool:
    family = source.candidate.family
    return (
        family.sole_reader is not None
        and not family.conversions
        and dims.estimate_size(source.candidate.graph.get_type(family.root).element_count) > 1
        and all(
            node.op.category == "elementwise"
            for node in pair.candidate.operators
            if pair.candidate.graph.get_data_inputs(node)
        )
    )


def _collect_region(graph: TensorGraph, family: TensorFamily, earlier_pairs: dict[Port, RegionPair]) -> Region:
    def is_boundary(port: Port) -> bool:
        if graph.is_constant(port):
            return False
        return port in earlier_pairs or graph.is_shape(port) or isinstance(graph.graph[port[0]].op, Input)

    nodes, boundary_ports = collect_nodes(family.members, graph.graph.__getitem__, is_boundary)
    return Region(graph, family, list(nodes.values()), [port for port in boundary_ports if port in earlier_pairs])
