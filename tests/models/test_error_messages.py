"""An importer's error names the cause in one line, and never repeats a message of Python, numpy, onnx or protobuf."""
# ruff: noqa: E501

import re

import numpy as np
import pytest

import stridescope
from models.model_factories import ModelRunner, generate_floats, parse_model
from models.single_node import run_node
from stridescope.errors import InputError, ModelError, StridescopeError

X = generate_floats(2, 3)
INVALID_NODES = {
    "missing input": ("Gather", [X], {}, "its input 1 (indices) is missing"),
    "missing input without a schema": ("com.microsoft.SkipLayerNormalization", [X], {}, "its input 1 is missing"),
    "attribute type": ("Flatten", [X], {"axis": "one"}, "its attribute 'axis' must have type INT"),
    "input type": ("Det", [np.eye(2, dtype=np.int64)], {}, "its input 0 (X) has type i64 [2, 2], which this op does not take"),
    "shape inference": ("Det", [X], {}, "its inputs (f32 [2, 3]) are not valid for this op"),
    "input rank": (
        "RNN",
        [X, X, X],
        {"hidden_size": 3},
        "its inputs (f32 [2, 3], f32 [2, 3], f32 [2, 3]) are not valid for this op with the attributes (hidden_size=3)",
    ),
    "pad count": ("Pad", [X, [1, 1]], {}, "it has 2 pads for 2 axes; expected 4"),
    "repeat count": ("Tile", [X, [2]], {}, "it has 1 repeats for an input of rank 2"),
    "bound count": ("Slice", [X, [0, 0], [1]], {}, "it has 2 starts, 1 ends, 2 axes and 2 steps"),
    "scale count": ("Resize", [X, None, np.float32([2])], {}, "it has 1 scales or sizes for 2 axes"),
    "term count": ("Einsum", [X], {"equation": "ij,jk"}, "its equation 'ij,jk' has 2 terms for 1 inputs"),
    "direction": ("BitShift", [np.uint8([1])] * 2, {"direction": "UP"}, "'direction' = 'UP' is not one of [LEFT, RIGHT]"),
    "onnx.reference": (
        "Col2Im",
        [generate_floats(1, 4, 7), [3, 3], [2, 2]],
        {},
        "its inputs (f32 [1, 4, 7], i64 [2] = [3, 3], i64 [2] = [2, 2]) are not valid for this op",
    ),
    "numpy": (
        "STFT",
        [generate_floats(1, 5, 1), np.int64(1), None, np.int64(9)],
        {"is_data_dependent": True},
        "its inputs (f32 [1, 5, 1], i64 [] = [1], i64 [] = [9]) are not valid for this op",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("op", "inputs", "options", "message"), INVALID_NODES.values(), ids=INVALID_NODES)
def test_invalid_node_is_described(op, inputs, options, message):
    with pytest.raises(StridescopeError, match=f"^.*{re.escape(message)}$"):
        run_node(op, inputs, **options)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ConcatFromSequence <axis = 0, new_axis = 1> (s)", r"shapes \[\[2\], \[1\]\], which cannot be joined at axis=0"),
        ("SequenceAt(s, p)", r"position must have one element, and has shape \[2\]"),
    ],
)  # fmt: skip
def test_invalid_sequence_is_described(node, message):
    model = parse_model(
        f"g (float[n] x, int64[2] p) => (y) <int64 length = {{2}}> {{ s = SplitToSequence(x, length)  y = {node} }}"
    )
    with pytest.raises(InputError, match=message):
        ModelRunner(model, "reference").run(x=generate_floats(3), p=[0, 1])


@pytest.mark.parametrize(
    ("name", "text"),
    [("model.onnxtxt", "g (float[1] x) =>\n  ?"), ("model.textproto", "ir_version: 10\n  ?"), ("model.xml", "<net>\n  &")],
)  # fmt: skip
def test_syntax_error_gives_its_position(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=r"^.*: parsing failed at line 2, column 3(;.*)?$"):
        stridescope.compile(tmp_path / name, "reference")
