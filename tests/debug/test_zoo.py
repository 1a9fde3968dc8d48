"""Real models verify without false positives, and a fault in one is reduced to a few nodes."""

import numpy as np
import onnx
import pytest

from debug.faults import create_debugger, create_faulty_debugger
from support import get_data_directory

pytestmark = pytest.mark.slow
MODELS = (
    "squeezenet", "shufflenet", "mobilenetv2", "resnet50", "densenet121", "yolo", "minilm", "bert-base", "vit-base",
    "gpt2", "smollm2-135m",
)  # fmt: skip


def load_zoo_model(name):
    zoo = get_data_directory("STRIDESCOPE_ZOO")
    return zoo / f"{name}.onnx", dict(np.load(zoo / f"{name}.inputs.npz"))


@pytest.mark.parametrize(("name", "precision"), [*((name, "f32") for name in MODELS), ("minilm", "f16")])
def test_zoo_model_verifies(name, precision):
    verification = create_debugger(*load_zoo_model(name), precision=precision).verify()
    assert verification["ok"], verification["reason"]


def test_a_fault_in_the_middle_of_yolo_reduces_to_a_few_nodes(tmp_path):
    model, inputs = load_zoo_model("yolo")
    convolutions = [node.id for node in create_debugger(model, inputs).plan.graph if node.op.category == "convolution"]
    node = convolutions[len(convolutions) // 2]
    faulty = create_faulty_debugger(model, node, "wrong arithmetic", inputs)
    reduction = faulty.reduce(tmp_path / "small.onnx")
    assert len(onnx.load(reduction["model"]).graph.node) <= 5
    reduced = create_debugger(
        reduction["model"], dict(np.load(reduction["inputs"])), kernels={node: faulty.kernel_source(node)}
    )
    assert reduced.verify()["first_bad_node"] == node
