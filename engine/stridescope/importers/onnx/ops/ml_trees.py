"""The tree ensembles of `ai.onnx.ml`, in numpy. All samples descend all trees together, one level at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.host_calls import emit_host_call
from stridescope.importers.onnx.ops.ml_scores import (
    ML_PREFIX,
    convert_to_rows,
    get_array,
    get_binary_transform,
    get_class_labels,
    get_row_count,
    get_score_transform,
    make_classifier_types,
    register_host_converter,
    require_length,
)
from stridescope.importers.onnx.ops.registry import OnnxOp
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.types import Array, TensorType, require
from stridescope.lowering.emit import Emitter, Value

# Both in the order of TreeEnsemble's enumerations.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_MEMBER, _LEAF = _MODES.index("BRANCH_MEMBER"), _MODES.index("LEAF")
_CONDITIONS = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
"""For each mode, whether the condition holds for a feature below, at and above the threshold."""
_MAX_PATH_COUNT = 1 << 18
"""Samples times trees in one batch, which bounds the memory."""


@dataclass(frozen=True)
class _Forest:
    """Arrays indexed by node, except for `roots` and the last three, which are indexed by weight."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    is_true_if_missing: Array
    children: Array
    """[false or true, node]"""
    members: Array
    """The sets of the BRANCH_MEMBER nodes, as the complex numbers `node + value * 1j`."""
    weight_nodes: Array
    """In ascending order."""
    weight_targets: Array
    weights: Array

    def validate(self, x: Value, target_count: int) -> Dim:
        """Check the indices and the structure, and return the number of samples in `x`."""
        row_count, is_branch = get_row_count(x), self.modes != _LEAF
        _require_indices("target index", self.weight_targets, target_count)
        _require_indices("feature index", self.features[is_branch], 2**31)
        last_feature = int(self.features[is_branch].max(initial=-1))
        require(dims.less(last_feature, x.shape[-1]), "input shape {} has no feature {}", x.shape, last_feature)
        # Topological sort: a node joins the frontier when its last parent leaves it.
        parent_counts = np.bincount(self.children[:, is_branch].ravel(), minlength=len(self.modes))
        frontier = np.flatnonzero(parent_counts == 0)
        while len(frontier):
            children, counts = np.unique(self.children[:, frontier[is_branch[frontier]]], return_counts=True)
            parent_counts[children] -= counts
            frontier = children[parent_counts[children] == 0]
        if parent_counts.any():
            raise ModelError("its trees contain a cycle")
        return row_count

    def _find_leaves(self, rows: Array) -> Array:
        """[sample * tree]"""
        nodes = np.tile(self.roots, len(rows))
        paths = np.arange(len(nodes))
        while len(paths := paths[self.modes[nodes[paths]] != _LEAF]):
            current = nodes[paths]
            values, thresholds = rows[paths // len(self.roots), self.features[current]], self.thresholds[current]
            modes = self.modes[current]
            is_true = _CONDITIONS[modes, (values >= thresholds).astype(np.int8) + (values > thresholds)]
            if len(self.members):
                is_true |= (modes == _MEMBER) & np.isin(_pair_members(current, values), self.members)
            is_true = np.where(np.isnan(values), self.is_true_if_missing[current], is_true)
            nodes[paths] = self.children[is_true.astype(np.int8), current]
        return nodes

    def _iterate_weights(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """The indices of the weights that the samples reach, each with the index of its sample, in batches."""
        batch_size = max(_MAX_PATH_COUNT // max(len(self.roots), 1), 1)
        for start in range(0, len(rows), batch_size):
            leaves = self._find_leaves(rows[start : start + batch_size])
            indices, ends = (np.searchsorted(self.weight_nodes, leaves, side) for side in ("left", "right"))
            paths = np.arange(len(leaves))
            while len(paths := paths[indices[paths] < ends[paths]]):
                yield indices[paths], start + paths // len(self.roots)
                indices[paths] += 1

    def compute_scores(self, x: Array, target_count: int, aggregate: str = "SUM") -> tuple[Array, Array]:
        """The scores, [samples, targets], and whether any leaf contributed to each. The others are 0."""
        rows = convert_to_rows(x)
        combine, initial = {"MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}.get(aggregate, (np.add, 0.0))
        scores, has_score = np.full(len(rows) * target_count, initial), np.zeros(len(rows) * target_count, bool)
        for weight_indices, row_indices in self._iterate_weights(rows):
            indices = row_indices * target_count + self.weight_targets[weight_indices]
            combine.at(scores, indices, self.weights[weight_indices])
            has_score[indices] = True
        scores = np.where(has_score, scores, 0) / (len(self.roots) if aggregate == "AVERAGE" else 1)
        return scores.reshape(-1, target_count), has_score.reshape(-1, target_count)


def _pair_members(nodes: Array, values: Array) -> Array:
    return np.stack([nodes, values], 1).view(np.complex128).ravel()


def _require_indices(role: str, indices: Array, count: int) -> Array:
    if len(invalid := indices[(indices < 0) | (indices >= count)]):
        raise ModelError(f"its {role} {invalid[0]} is out of the range [0, {count})")
    return indices


def _get_indices(op: OnnxOp, name: str, length: int) -> Array:
    return require_length(name, get_array(op, name, np.int64), length)


def _get_missing_branches(op: OnnxOp, node_count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return np.resize(require_length(name, get_array(op, name, bool), node_count, 0), node_count)


def _read_id_forest(op: OnnxOp, prefix: str) -> _Forest:
    """The encoding of the classifier and the regressor, where a tree id and a node id identify a node."""
    op.ignore_attributes("nodes_hitrates", "nodes_hitrates_as_tensor", reason="they are performance hints")
    mode_indices = {name: index for index, name in enumerate(_MODES) if index != _MEMBER}
    if unknown := set(op["nodes_modes"]).difference(mode_indices):
        raise ModelError(f"its attribute 'nodes_modes' has the unsupported value {min(unknown)!r}")
    modes = np.array([mode_indices[name] for name in op["nodes_modes"]], np.int64)
    tree_ids, node_ids, features, false_ids, true_ids = (
        _get_indices(op, f"nodes_{name}ids", len(modes))
        for name in ("tree", "node", "feature", "falsenode", "truenode")
    )
    node_indices = {key: index for index, key in enumerate(zip(tree_ids.tolist(), node_ids.tolist(), strict=True))}

    def find_nodes(trees: Array, nodes: Array) -> Array:
        try:
            return np.array([node_indices[key] for key in zip(trees.tolist(), nodes.tolist(), strict=True)], np.int64)
        except KeyError as error:
            raise ModelError("its tree {} has no node {}".format(*error.args[0])) from error

    children = [find_nodes(tree_ids, np.where(modes == _LEAF, node_ids, ids)) for ids in (false_ids, true_ids)]
    weights = get_array(op, f"{prefix}_weights")
    weight_trees, weight_ids, targets = (
        _get_indices(op, f"{prefix}_{name}", len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    weight_nodes = find_nodes(weight_trees, weight_ids)
    order = np.argsort(weight_nodes, kind="stable")
    return _Forest(
        roots=np.unique(tree_ids, return_index=True)[1],
        modes=modes,
        features=features,
        thresholds=require_length("nodes_values", get_array(op, "nodes_values"), len(modes)),
        is_true_if_missing=_get_missing_branches(op, len(modes)),
        children=np.array(children),
        members=np.zeros(0, np.complex128),
        weight_nodes=weight_nodes[order],
        weight_targets=targets[order],
        weights=weights[order],
    )


def _read_indexed_forest(op: OnnxOp) -> _Forest:
    """The encoding of TreeEnsemble, which indexes branches and leaves separately. The leaves are appended."""
    op.ignore_attributes("nodes_hitrates", reason="they are performance hints")
    modes, weights = (
        _require_indices("mode", get_array(op, "nodes_modes", np.int64), _LEAF),
        get_array(op, "leaf_weights"),
    )
    branch_count, leaf_count, children = len(modes), len(weights), []
    for side in ("false", "true"):
        indices, is_leaf = (_get_indices(op, f"nodes_{side}{name}", branch_count) for name in ("nodeids", "leafs"))
        _require_indices("leaf index", indices[is_leaf != 0], leaf_count)
        _require_indices("node index", indices[is_leaf == 0], branch_count)
        children.append(indices + branch_count * (is_leaf != 0))
    # NaN ends each set.
    values, member_nodes = get_array(op, "membership_values"), np.flatnonzero(modes == _MEMBER)
    is_value = ~np.isnan(values)
    set_indices = _require_indices("membership set", np.cumsum(~is_value)[is_value], len(member_nodes))
    padding = (0, leaf_count)
    return _Forest(
        roots=_require_indices("root index", get_array(op, "tree_roots", np.int64), branch_count),
        modes=np.pad(modes, padding, constant_values=_LEAF),
        features=np.pad(_get_indices(op, "nodes_featureids", branch_count), padding),
        thresholds=np.pad(require_length("nodes_splits", get_array(op, "nodes_splits"), branch_count), padding),
        is_true_if_missing=np.pad(_get_missing_branches(op, branch_count), padding),
        children=np.pad(children, ((0, 0), padding)),
        members=_pair_members(member_nodes[set_indices], values[is_value]),
        weight_nodes=branch_count + np.arange(leaf_count),
        weight_targets=_get_indices(op, "leaf_targetids", leaf_count),
        weights=weights,
    )


def _get_base_values(op: OnnxOp, *lengths: int) -> Array:
    """Padded with zeros to `lengths[0]`."""
    values = require_length("base_values", get_array(op, "base_values"), *lengths, 0)
    return np.pad(values, (0, lengths[0] - len(values)))


@register_host_converter(f"{ML_PREFIX}TreeEnsemble", f"{ML_PREFIX}TreeEnsembleRegressor")
def _convert_tree_regressor(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    if op.name == "TreeEnsemble":
        forest, dtype = _read_indexed_forest(op), x.dtype
        aggregate = _AGGREGATES[op.get_choice("aggregate_function", range(len(_AGGREGATES)))]
    else:
        forest, dtype = _read_id_forest(op, "target"), "f32"
        aggregate = op.get_choice("aggregate_function", _AGGREGATES)
    target_count = op["n_targets"]
    if not 0 < target_count < 2**24:
        raise ModelError(f"its attribute 'n_targets' = {target_count} is out of the range [1, {2**24})")
    type = TensorType(dtype, (forest.validate(x, target_count), target_count))
    base_values, transform = _get_base_values(op, target_count), get_score_transform(op, target_count)

    def predict_rows(x: Array) -> list[Array]:
        return [transform(forest.compute_scores(x, target_count, aggregate)[0] + base_values)]

    return emit_host_call(emit, op, predict_rows, [x], type)


@register_host_converter(f"{ML_PREFIX}TreeEnsembleClassifier")
def _convert_tree_classifier(emit: Emitter, op: OnnxOp, x: Value) -> list[Value]:
    forest, labels = _read_id_forest(op, "class"), get_class_labels(op, "classlabels_int64s")
    class_count, scored_classes = len(labels), np.unique(forest.weight_targets)
    types = make_classifier_types(op, forest.validate(x, class_count), class_count)
    base_count = len(get_array(op, "base_values"))
    base_values = _get_base_values(op, class_count, 1 if class_count == 2 else 0)
    # Exporters give a binary classifier one score: a probability if no weight is negative, else a margin.
    has_one_score = class_count == 2 and len(scored_classes) == 1
    is_probability = bool((forest.weights >= 0).all())
    is_expanded = has_one_score and scored_classes[0] == 0 and base_count < 2
    transform = get_binary_transform(op, is_probability) if is_expanded else get_score_transform(op, class_count)

    def classify_rows(x: Array) -> list[Array]:
        scores, has_score = forest.compute_scores(x, class_count)
        # A tie in f32, which the scores are returned in, goes to the first class.
        scores = (scores + base_values).astype(np.float32).astype(np.float64)
        if has_one_score:
            indices = (scores[:, scored_classes[0]] > (0.5 if is_probability else 0)).astype(np.int64)
        else:
            indices = np.where(has_score | bool(base_count), scores, -np.inf).argmax(1)
        return [labels[indices], transform(scores[:, :1] if is_expanded else scores)]

    return emit_host_call(emit, op, classify_rows, [x], *types)
