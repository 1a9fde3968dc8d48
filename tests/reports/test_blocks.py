import onnx
import pytest

from reports import block_graphs as graphs
from stridescope.compiler import Compiler
from stridescope.options import Options
from stridescope.reports.blocks.detection import detect_blocks
from stridescope.reports.layout import is_constant, replay_stages
from stridescope.session.stage_records import StageRecorder
from support import get_data_directory

BLOCK_CASES = {
    "two layers": (graphs.build_transformer(2), [("transformer layer", 2)]),
    "encoder": (graphs.build_transformer(7), [("transformer layer", 7)]),
    "decoder with a cache": (graphs.build_transformer(5, has_cache=True), [("decoder layer", 5)]),
    "encoder-decoder": (graphs.build_encoder_decoder(6, 4), [("transformer layer", 6), ("decoder layer", 4)]),
    "CNN stages": (
        graphs.build_resnet([3, 4, 6]),
        [("residual block A", 3), ("residual block B", 4), ("residual block C", 6)],
    ),
    "parallel heads": (graphs.build_detector(3), [("concat block", 3)]),
    "one layer": (graphs.build_transformer(1), []),
    "no repetition": (graphs.build_irregular_graph(60, None), []),
    "empty": ({}, []),
}


def list_blocks(nodes):
    return [(block.name, block.repeat_count) for block in detect_blocks(nodes).blocks]


@pytest.mark.parametrize(("nodes", "expected_blocks"), BLOCK_CASES.values(), ids=BLOCK_CASES.keys())
def test_blocks_are_detected_in_any_execution_order(nodes, expected_blocks):
    assert list_blocks(nodes) == expected_blocks
    assert list_blocks(graphs.shuffle_execution_order(nodes)) == expected_blocks


@pytest.mark.parametrize("index", [0, 3, 5])
@pytest.mark.parametrize(
    ("options", "expected_difference"),
    [({"activation": "Relu"}, "has Relu; lacks Gelu"), ({"width": 64}, "has weight 8×64 f32; lacks weight 8×32 f32")],
)
def test_differing_instance_is_marked(index, options, expected_difference):
    [block] = detect_blocks(graphs.build_transformer(6, mlp_options={index: options})).blocks
    differences = {instance.label: instance.difference for instance in block.instances if instance.difference}
    assert (block.repeat_count, differences) == (6, {f"#{index + 1}": expected_difference})


def test_instances_own_their_weights_and_cache_but_not_the_mask():
    nodes = graphs.build_transformer(4, has_cache=True)
    [block] = detect_blocks(nodes).blocks
    for instance in block.instances:
        ops = [nodes[node_id]["op"] for node_id in instance.node_ids]
        assert [ops.count(op) for op in ("Constant", "Input", "Output", "Cast", "Mul")] == [6, 2, 2, 0, 0]


def test_later_stage_is_located_by_origin_or_consumer():
    nodes = graphs.build_transformer(3)
    structure = detect_blocks(nodes)
    source = nodes[structure.blocks[0].instances[1].node_ids[2]]
    later_nodes = {
        "weight": source | {"id": "weight", "category": "constant", "inputs": []},
        "reorder": source | {"id": "reorder", "inputs": []},
        "fused": source | {"id": "fused", "origin": [source["id"]], "inputs": ["reorder", "weight"]},
        "unrelated": source | {"id": "unrelated", "inputs": ["fused"]},
    }
    assert structure.locate_nodes(later_nodes) == dict.fromkeys(["weight", "reorder", "fused"], (0, 1))


@pytest.mark.parametrize("seed", range(20))
def test_order_is_topological_and_instances_are_contiguous(seed):
    nodes = graphs.build_irregular_graph(300, 2 + seed % 3, seed)
    structure = detect_blocks(nodes)
    positions = structure.positions
    assert positions.keys() == {node_id for node_id, node in nodes.items() if not is_constant(node)}
    assert all(
        positions[source] < positions[node_id]
        for node_id in positions
        for source in nodes[node_id]["inputs"]
        if source in positions
    )
    stop = 0
    for block in structure.blocks:
        members = [positions[node_id] for instance in block.instances for node_id in instance.node_ids]
        assert members == list(range(max(stop, members[0]), members[-1] + 1))
        stop = members[-1] + 1


def remove_names(model):
    graph, new_names = model.graph, {"": ""}
    for node in graph.node:
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        for names in (node.input, node.output):
            names[:] = [new_names.setdefault(name, f"t{len(new_names)}") for name in names]
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new_names.setdefault(value.name, f"t{len(new_names)}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_block"),
    [
        ("smollm2-135m", ("decoder layer", 30)),
        ("bert-base", ("transformer layer", 12)),
        ("vit-base", ("transformer layer", 12)),
    ],
)
def test_zoo_blocks_are_detected_without_names(name, expected_block, tmp_path):
    model = onnx.load(get_data_directory("STRIDESCOPE_ZOO") / f"{name}.onnx")
    remove_names(model)
    onnx.save(model, path := tmp_path / "model.onnx")
    nodes = replay_stages([StageRecorder().record_stage(Compiler(path, Options()).import_stage)])
    path.unlink()
    assert not any(node["scope"] for node in nodes.values())
    assert list_blocks(nodes) == [expected_block]
