"""The overview fits small viewports at a readable scale, and groups follow their nodes through the passes."""

import pytest

from reports import block_graphs as graphs
from stridescope.document import make_single_stage
from stridescope_inspector.graph_layout import folding
from stridescope_inspector.graph_layout.coordinates import EdgeSegment, Vertex, find_main_path
from stridescope_inspector.graph_layout.group_tree import GroupTree
from stridescope_inspector.graph_layout.records import READABLE_SCALE, compute_fit_scale
from stridescope_inspector.graph_layout.service import compute_layout
from stridescope_inspector.models.appearance import SceneAppearance
from stridescope_inspector.models.scene import Scene
from stridescope_inspector.models.snapshot import Snapshot
from stridescope_inspector.models.topology import StageGraphs

SMALL_VIEWPORT, LARGE_VIEWPORT = (808, 456), (1360, 768)
GRAPHS = {
    "encoder": graphs.build_transformer(12),
    "decoder with a cache": graphs.build_transformer(30, has_cache=True),
    "encoder-decoder": graphs.build_encoder_decoder(6, 6),
    "CNN": graphs.build_resnet([3, 4, 6, 3]),
    "detector": graphs.build_detector(5),
    "no repetition": graphs.build_irregular_graph(600, None),
    "random": graphs.build_irregular_graph(300, 4),
    "no edges": {key: node | {"inputs": []} for key, node in graphs.build_irregular_graph(80, 2).items()},
}


def build_scene(outline, folds=None, viewport=None):
    return Scene(compute_layout(outline, folds, viewport), outline.groups)


def build_appearance(nodes, viewport=LARGE_VIEWPORT, run_record=None):
    for node in nodes.values():
        for tensor in node["outputs"]:
            tensor.update(bytes=100, format=None, pad_lower=None, pad_upper=None, strides=None)
    snapshot = Snapshot(None, nodes, run_record)
    return SceneAppearance(build_scene(snapshot.outline, viewport=viewport), snapshot, "Op category", None)


def list_block_cards(appearance):
    return [card for box in appearance.scene.groups if (card := appearance.get_card(box)).cell_colors]


@pytest.mark.parametrize("viewport", [SMALL_VIEWPORT, LARGE_VIEWPORT])
@pytest.mark.parametrize("nodes", GRAPHS.values(), ids=GRAPHS.keys())
def test_overview_shows_every_node_at_a_readable_scale(nodes, viewport):
    outline = GroupTree(nodes).build_outline(nodes)
    scene = build_scene(outline, viewport=viewport)
    assert compute_fit_scale(scene.layout["size"], viewport) >= READABLE_SCALE
    assert set(scene.box_by_node) == set(outline.ids)
    assert scene.is_card.sum() >= 4


@pytest.mark.parametrize(
    ("name", "expected_titles"),
    [
        ("decoder with a cache", ["decoder layer ×30"]),
        ("encoder-decoder", ["transformer layer ×6", "decoder layer ×6"]),
        ("CNN", [f"residual block {letter} ×{count}" for letter, count in zip("ABCD", (3, 4, 6, 3), strict=True)]),
    ],
)
def test_each_block_is_one_card(name, expected_titles):
    assert [card.title for card in list_block_cards(build_appearance(GRAPHS[name], SMALL_VIEWPORT))] == expected_titles


def test_main_block_stays_visible_above_a_tall_dock():
    appearance = build_appearance(GRAPHS["decoder with a cache"], (808, 320))
    assert [card.title for card in list_block_cards(appearance)] == ["decoder layer ×30"]


def test_block_card_has_totals_and_marks_differing_instances():
    nodes = graphs.build_transformer(6, mlp_options={1: {"activation": "Relu"}})
    costs = {key: {"copies": False, "flops": 1000, "bytes_moved": 0, "time_us": 1.0} for key in nodes}
    costs[[key for key, node in nodes.items() if node["op"] == "Transpose"][4]]["copies"] = True
    [card] = list_block_cards(build_appearance(nodes, run_record={"nodes": costs}))
    assert (card.layout, card.time, card.tag, card.badge) == (
        "96 nodes · ⟨3.60 kB⟩ · 96.0 kFLOP",
        "96.0 µs",
        "f32",
        "1 copy",
    )
    assert (card.difference, [index for index, color in enumerate(card.cell_colors) if color]) == ("≠ 2", [1, 4])


def test_tooltips_explain_how_an_instance_differs():
    appearance = build_appearance(graphs.build_transformer(4, mlp_options={2: {"activation": "Relu"}}))
    [box] = (box for box in appearance.scene.groups if appearance.get_card(box).cell_colors)
    instances = [None, *appearance.scene.groups[box].indices]
    has_difference = ["#3 has Relu; lacks Gelu" in appearance.format_tooltip(box, index) for index in instances]
    assert has_difference == [True, False, False, True, False]


def test_open_instance_splits_its_block_and_replaces_the_previous_one():
    outline = GroupTree(GRAPHS["encoder"]).build_outline(GRAPHS["encoder"])
    [block] = (group for group in outline.groups if group.kind == "block")
    folds = compute_layout(outline, viewport=LARGE_VIEWPORT)["folding"]
    for number in (2, 8):
        folds = folding.expand_group(outline.groups, folds, block.children[number])
        scene = build_scene(outline, folds)
        boxes = [box for box in scene.groups if scene.get_group(box).kind == "instance"]
        parts = [(scene.kinds[box], len(scene.groups[box].indices)) for box in boxes]
        assert parts == [("collapsed", number), ("frame", 1), ("collapsed", 11 - number)]


def test_fit_wraps_a_tall_graph_into_columns():
    outline = GroupTree(GRAPHS["encoder"]).build_outline(GRAPHS["encoder"])
    single_scale, wrapped_scale = (
        compute_fit_scale(compute_layout(outline, folding.expand_all(outline.groups), viewport)["size"], LARGE_VIEWPORT)
        for viewport in (None, LARGE_VIEWPORT)
    )
    assert wrapped_scale > 3 * single_scale


def test_crops_of_a_split_are_ordered_left_to_right():
    builder = graphs.RecordBuilder()
    split = builder.nodes[builder.add_node("Split", x := builder.add_node("Input"))]
    split["outputs"] = [{"name": f"part{port}"} for port in range(3)]
    tree = GroupTree(builder.nodes)
    del builder.nodes[split["id"]]
    for port in (1, 2, 0):
        crop = {"id": f"crop{port}", "category": "movement", "origin": [split["id"]], "inputs": [x]}
        builder.nodes[crop["id"]] = split | crop | {"outputs": split["outputs"][port : port + 1]}
    scene = build_scene(tree.build_outline(builder.nodes))
    xs = [scene.get_center(scene.box_by_node[f"crop{port}"])[0] for port in range(3)]
    assert xs == sorted(xs)


def test_stages_share_groups_and_unchanged_topologies():
    nodes = list(GRAPHS["encoder"].values())
    source = next(node for node in nodes[len(nodes) // 2 :] if node["op"] == "Softmax")
    empty_stage = make_single_stage("pass", "", [])
    stages = [
        make_single_stage("import", "", nodes),
        empty_stage | {"changed": [source | {"kernel": "softmax"}]},
        empty_stage | {"added": [source | {"id": "reorder", "inputs": [source["id"]]}]},
    ]
    first, second, third = map(StageGraphs(stages).get_topology, range(3))
    assert first is second is not third
    assert first.outline.groups is third.outline.groups
    scene = build_scene(third.outline, folding.expand_all(third.outline.groups))
    assert len({scene.find_enclosing_frame(scene.box_by_node[key]) for key in (source["id"], "reorder")}) == 1


def test_a_recompiled_model_reuses_groups_only_if_its_nodes_are_equal():
    def get_groups(nodes, previous=None):
        graphs = StageGraphs([make_single_stage("import", "", nodes)], previous)
        return graphs, graphs.get_topology(0).outline.groups

    nodes = list(GRAPHS["encoder"].values())
    previous, groups = get_groups(nodes)
    assert get_groups([node.copy() for node in nodes], previous)[1] is groups
    assert get_groups(nodes[:-1], previous)[1] is not groups


def test_main_path_starts_at_the_middle_of_equal_inputs():
    consumer, inputs = Vertex(100, 40, rank=1), [Vertex(100, 20, x=x) for x in (2, 0, 1)]
    [segment] = find_main_path([EdgeSegment(vertex, consumer, 0, 0, 0) for vertex in inputs])
    assert segment.upper.x == 1


def test_no_frame_repeats_the_title_of_its_instance():
    nodes = dict(GRAPHS["encoder"])
    instances = [group for group in GroupTree(nodes).groups if group.kind == "instance"]
    outline = GroupTree(nodes).build_outline(nodes)
    positions = dict(zip(outline.ids, outline.positions, strict=True))
    # Quantizers give some nodes the scope of another layer.
    for index, instance in enumerate(instances):
        for node_id, position in positions.items():
            if instance.start <= position < instance.stop:
                number = index + (nodes[node_id]["op"] == "Softmax")
                nodes[node_id] = nodes[node_id] | {"scope": ["model", f"layers.{number}"]}
    groups = GroupTree(nodes).groups
    instances = [group for group in groups if group.kind == "instance"]
    assert [group.label for group in instances] == [f"layers.{index}" for index in range(12)]
    assert all(groups[child].label != group.label for group in instances for child in group.children)
