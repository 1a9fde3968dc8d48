import onnx
import pytest

from reports.samples import HOSTILE, record_model
from stridescope_resources import EXAMPLES


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """The detector example, run, with hostile text for its name and in the name of every node and input."""
    model, path = onnx.load(EXAMPLES[0].path), tmp_path_factory.mktemp("model") / "a<b>&.onnx"
    model.graph.name = HOSTILE
    for index, node in enumerate(model.graph.node):
        node.name = f"/{HOSTILE}/{index}" if index % 2 else f"{HOSTILE}{index}"
        node.input[:] = [HOSTILE if name == model.graph.input[0].name else name for name in node.input]
    model.graph.input[0].name = HOSTILE
    onnx.save(model, path)
    return record_model(path, run=True, policy="openvino")
