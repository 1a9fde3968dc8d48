"""The manual's op tables and limits match the code."""

import onnx
import pytest

from models.op_tables import GENERATED_MARKER, MANUAL_PATH, format_tables
from stridescope.ir.types import MAX_NESTING_DEPTH, MAX_NODE_COUNT, MAX_RANK
from stridescope.runtime.memory_planner import MAX_ELEMENTS

TEXT = MANUAL_PATH.read_text("utf-8")


def test_the_op_tables_are_current():
    if f"ONNX {'.'.join(onnx.__version__.split('.')[:2])}" not in TEXT:
        pytest.skip("the tables are for another version of onnx")
    assert TEXT.partition(GENERATED_MARKER)[2] == format_tables(), "run tests/models/op_tables.py"


@pytest.mark.parametrize("limit", [MAX_NESTING_DEPTH, MAX_NODE_COUNT, MAX_RANK, MAX_ELEMENTS])
def test_each_limit_is_stated(limit):
    assert f"| {limit:,} |" in TEXT
