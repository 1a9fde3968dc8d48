"""Recordings and edited models for the tests of reports."""

from html.parser import HTMLParser
from pathlib import Path
from random import Random

import onnx

from stridescope.document import create_document
from stridescope.messages import apply_message
from stridescope.options import InputSpec, Options
from stridescope.reports.recording import Recording
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection
from stridescope_resources import EXAMPLES

DETECTOR, ATTENTION, CNN = (str(example.path) for example in EXAMPLES)
VERSION_1_DIRECTORY = Path(__file__).parent / "v1"
CAPTURE = VERSION_1_DIRECTORY / "detector-block.stridescope"
HOSTILE = "=1+1\"'></script><b id=planted>]]>&amp;|`*[a](b)*{{7*7}}卷\n\x1b[31m<!--"


class ParsedMarkup(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.words = set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.words.append(data)


def record_model(path, run=False, dims=None, **options):
    document = create_document()
    for message in stream_inspection(
        Session.from_source(str(path), Options(**options), InputSpec(dims=dims or {})), run
    ):
        apply_message(document, message)
    return Recording(document)


def insert_relu(model, index):
    node = model.graph.node[index]
    result, node.output[0] = node.output[0], f"{node.output[0]}-before"
    model.graph.node.insert(index + 1, onnx.helper.make_node("Relu", [node.output[0]], [result]))


def shuffle_node_names(model, seed=0):
    """Permute the node names, which is harder for the matcher than new names would be."""
    names = [node.name or f"unnamed{index}" for index, node in enumerate(model.graph.node)]
    Random(seed).shuffle(names)
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def get_changed_ops(diff):
    return [[entry["op"] for entry in diff[mark]] for mark in ("added", "removed", "changed")]
