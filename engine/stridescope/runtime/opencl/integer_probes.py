"""The self-tests of the instructions that multiply 8-bit integers."""

from typing import NamedTuple

import numpy as np

from stridescope.codegen.writer import render_prelude, render_template
from stridescope.ir.types import Array
from stridescope.target import Target


class IntegerProbe(NamedTuple):
    source: str
    item_count: int
    operands: Array
    expected: Array
    """What the kernel `probe` must leave in an array of zeros."""


def build_integer_probe(target: Target) -> IntegerProbe:
    rng, instructions = np.random.default_rng(0), target.integer_instructions
    if instructions == "mma.sync":
        operands = rng.integers(0, 256, (24, 32), np.uint8)
        columns = operands[16:].view(np.int8).astype(np.int32).T
        expected = np.array([operands[:16].view(dtype) @ columns for dtype in (np.uint8, np.int8)])
        return IntegerProbe(render_prelude(target) + render_template("integer_mma_probe.cl"), 32, operands, expected)
    operands = rng.integers(0, 256, (2, target.lanes, 4), np.uint8)
    # vpmaddubsw is exact only if two adjacent unsigned bytes sum to at most 256.
    operands[0] >>= instructions == "vpmaddubsw"
    expected = (operands[0].astype(np.int32) * operands[1].view(np.int8)).sum(-1)
    source = render_template("integer_probe.cl", instructions=instructions, w=target.lanes)
    return IntegerProbe(source, 1, operands, expected)
