"""Graph layout: nothing overlaps, every value reaches its consumers, and the main path is straight."""

from itertools import pairwise, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reports.block_graphs import RecordBuilder
from stridescope_inspector.graph_layout.folding import expand_all
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.graph_layout.records import Folding
from stridescope_inspector.graph_layout.service import compute_layout
from stridescope_inspector.models.labels import EdgeLabelLayout
from stridescope_inspector.models.scene import Scene

SCOPES = [(), ("a",), ("a", "x"), ("a", "y"), ("b",), ("b", "x", "deep")]


def make_outline(inputs, scopes=None, terminals=(), ops=None):
    """An input is a node index, or a pair of that and a port. By default all ops differ, so there are no blocks."""
    builder = RecordBuilder()
    for index, sources in enumerate(inputs):
        pairs = [source if isinstance(source, tuple) else (source, 0) for source in sources]
        op = ("Output" if sources else "Input") if index in terminals else ops[index] if ops else f"Op{index}"
        node = builder.nodes[builder.add_node(op, *(f"n{producer}" for producer, _ in pairs))]
        node.update(scope=list(scopes[index]) if scopes else [], ports=[port for _, port in pairs])
    return GroupTree(builder.nodes).build_outline(builder.nodes)


def build_scene(outline, folding=None, viewport=None):
    return Scene(compute_layout(outline, folding, viewport), outline.groups)


def make_residual_blocks(block_count, scoped=False):
    """Node 0 is the data and node 1 a mask that every block reads."""
    inputs, scopes, x = [[], []], [(), ()], 0
    for block in range(block_count):
        index = len(inputs)
        inputs += [[x], [index], [index], [index + 1, index + 2, 1], [index + 3], [x, index + 4]]
        scopes += [(f"block{block}",) if scoped else ()] * 6
        x = index + 5
    return make_outline(inputs, scopes, terminals=[0, 1])


@st.composite
def generate_outlines(draw):
    random = draw(st.randoms(use_true_random=True))
    inputs, scopes, scope = [], [], ()
    for index in range(draw(st.sampled_from([1, 2, 5, 20, 60, 260]))):
        earlier = range(0 if random.random() < 0.1 else max(index - 5, 0), index)
        inputs.append(random.choices(earlier, k=random.choice([0, 1, 1, 1, 2, 2, 3])) if index else [])
        scope = random.choice(SCOPES) if random.random() < 0.15 else scope
        scopes.append(scope)
    unconsumed = set(range(len(inputs))) - {source for sources in inputs for source in sources}
    terminals = [
        index for index, sources in enumerate(inputs) if not sources or (index in unconsumed and len(sources) == 1)
    ]
    ops = random.choices(["Conv", "Add"], k=len(inputs)) if random.random() < 0.5 else None
    return make_outline(inputs, scopes if random.random() < 0.7 else None, terminals, ops)


def shrink_rect(rect):
    return rect[0] + 1, rect[1] + 1, rect[2] - 1, rect[3] - 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(generate_outlines(), st.frozensets(st.integers(1, 12), max_size=3), st.sampled_from([None, (800, 450)]))
def test_layout_contains_every_node_without_overlap(graph, collapsed, viewport):
    expanded, framed = expand_all(graph.groups)
    scene = build_scene(graph, Folding(expanded - collapsed, framed), viewport)
    assert set(scene.box_by_node) == set(graph.ids)
    for box in np.flatnonzero(scene.is_card):
        overlapping = scene.find_boxes_in(shrink_rect(scene.get_rect(box)))
        assert overlapping[~scene.is_frame[overlapping]].tolist() == [box]
        member = scene.get_members(box)[0]
        frames = {group for i, group in scene.groups.items() if scene.is_frame[i] and member in scene.get_members(i)}
        assert {scene.groups[index] for index in overlapping[scene.is_frame[overlapping]]} == frames

    connections = {
        (scene.box_by_node[scene.layout["order"][producer]], head) for _, head, producer, _ in scene.edges.tolist()
    }
    for consumer, inputs in zip(graph.ids, graph.inputs, strict=True):
        for source in (graph.ids[source] for source, _ in inputs):
            assert (
                scene.box_by_node[source] == scene.box_by_node[consumer]
                or (scene.box_by_node[source], scene.box_by_node[consumer]) in connections
            )
    for edge, (tail, head, _, _) in enumerate(scene.edges.tolist()):
        points = scene.get_edge_points(edge)
        assert (points[0][1], points[-1][1]) == pytest.approx((scene.get_rect(tail)[3], scene.get_rect(head)[1]))
        for (x0, y0), (x1, y1) in pairwise(points):
            assert y0 <= y1 or viewport
            assert scene.is_frame[
                scene.find_boxes_in((min(x0, x1), min(y0, y1) + 1, max(x0, x1), max(y0, y1) - 1))
            ].all()
    assert (scene.edge_bounds >= -0.01).all()
    assert (np.vstack([scene.boxes, scene.edge_bounds])[:, 2:] <= (scene.width + 0.01, scene.height + 0.01)).all()


@pytest.mark.parametrize("scoped", [False, True])
def test_main_path_is_straight_in_long_model(scoped):
    scene = build_scene(make_residual_blocks(200, scoped))
    add_node_xs = [scene.get_center(scene.box_by_node[f"n{index}"])[0] for index in range(7, 1202, 6)]
    assert max(add_node_xs) - min(add_node_xs) < 1
    assert scene.width < 1400


def test_collapsed_blocks_are_aligned_despite_stubs():
    outline = make_residual_blocks(200, scoped=True)
    sections = frozenset(index for index, group in enumerate(outline.groups) if group.kind in ("section", "terminals"))
    scene = build_scene(outline, Folding(sections))
    assert len(scene.groups) == 200
    assert len({round(scene.get_center(box)[0]) for box in scene.groups}) == 1


def test_value_with_many_distant_consumers_uses_stubs():
    scene = build_scene(make_residual_blocks(50))
    stubs = [scene.nodes[box] for box, kind in enumerate(scene.kinds) if kind == "stub-in"]
    assert set(stubs) == {"n1"}
    assert list(scene.layout["consumer_counts"].values()) == [len(stubs)]
    assert (scene.edge_bounds[:, 3] - scene.edge_bounds[:, 1]).max() < scene.height / 5


def test_unscoped_node_joins_group_of_its_neighbors():
    scopes = [("a",), ("a",), (), ("a",), (), ("b",), ("b",), ("b",)]
    scene = build_scene(make_outline([[], *([index] for index in range(7))], scopes))
    members = {scene.get_group(box).label: scene.get_members(box) for box in scene.groups}
    assert members == {"a": ("n0", "n1", "n2", "n3"), "b": ("n5", "n6", "n7")}


def test_nodes_around_branch_are_outside_its_frame():
    scopes = [(), (), *[("if_2 then",)] * 3, (), ()]
    scene = build_scene(make_outline([[], *([index] for index in range(6))], scopes))
    assert [scene.get_members(box) for box in scene.groups] == [("n2", "n3", "n4")]


def test_labels_overlap_no_card_or_label():
    scene = build_scene(make_residual_blocks(3))
    labels = EdgeLabelLayout(scene)
    rects = [rect for edge in range(len(scene.edges)) if (rect := labels.find_rect(edge, 80))]
    assert len(rects) > len(scene.edges) / 2
    assert not any(len(scene.find_boxes_in(rect)) for rect in rects)
    for index, (left, top, right, bottom) in enumerate(rects):
        assert all(
            right < other[0] or other[2] < left or bottom < other[1] or other[3] < top for other in rects[:index]
        )


def test_empty_graph_has_empty_layout():
    assert compute_layout(make_outline([]))["kinds"] == ()


@pytest.mark.parametrize("is_framed", [False, True])
@pytest.mark.parametrize("ports", list(permutations(range(4)))[::3])
def test_split_outputs_are_ordered_left_to_right(ports, is_framed):
    # Later joins pair the branches in file order, which pulls them out of port order.
    inputs = [[], [0], *([(1, port)] for port in ports), [2, 3], [4, 5], [6, 7], [8]]
    scopes = [(), (), *[("a",) if is_framed else ()] * 7, ()]
    scene = build_scene(make_outline(inputs, scopes, terminals=[0, 9]))
    xs = {port: scene.get_center(scene.box_by_node[f"n{index}"])[0] for index, port in enumerate(ports, 2)}
    start_xs = {
        port: scene.get_edge_points(edge)[0][0]
        for edge, (tail, _, _, port) in enumerate(scene.edges.tolist())
        if tail == scene.box_by_node["n1"]
    }
    assert sorted(xs, key=xs.get) == sorted(start_xs, key=start_xs.get) == [0, 1, 2, 3]
