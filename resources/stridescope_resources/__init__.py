"""Icons, themes, the HTML report template and example models."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent


class Example(NamedTuple):
    title: str
    summary: str
    path: Path


EXAMPLES = (
    Example(
        "Detector block",
        "Splits a feature map, convolves one half and concatenates the parts. See which crops and concats are views.",
        ROOT / "examples" / "detector-block.onnx",
    ),
    Example(
        "Attention",
        "One matmul computes queries, keys and values for any sequence length. See views with symbolic strides.",
        ROOT / "examples" / "attention.onnx",
    ),
    Example(
        "Small CNN",
        "Convolutions, batch norms and a residual branch. Step through the passes that fold and fuse them.",
        ROOT / "examples" / "small-cnn.onnx",
    ),
)
