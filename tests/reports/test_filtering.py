import pytest

from stridescope.reports.columns import Column
from stridescope.reports.filtering import filter_rows
from stridescope_inspector.models.table import TableViewModel

TEXTS = [
    "conv_10\nConv + Add\n1×3×640×640\nf 128|0\n20 µs",
    "conv_2\nConv\n1×16×320×320\nno  crop-rule",
    "crop_1\nCrop\n1×8\nf 0|128\nPWN(Relu",
]
FILTER_CASES = {
    "Conv + Add": [0],
    "f 128|0": [0],
    "128|0": [0],
    "f 64|0": [],
    "1x3x640": [0],
    "1×3×640": [0],
    "20 us": [0],
    "no crop-rule": [1],
    "pwn(": [2],
    "^conv$": [1],
    r"^1x\d+x": [0, 1],
    "conv_2|crop_1": [1, 2],
    "[": [],
}


@pytest.mark.parametrize(("query", "expected_indices"), FILTER_CASES.items())
def test_filter_matches_displayed_text_before_regular_expressions(query, expected_indices):
    assert filter_rows(query, range(len(TEXTS)), TEXTS) == expected_indices


def test_table_sorts_digit_runs_by_value_and_filters_by_displayed_text():
    table = TableViewModel([Column("node", str)], str)
    table.set_rows(["conv_10", "conv_2", "Conv + Add", "9" * 5000, "conv_2.1"])
    table.sort_rows(0)
    assert table.rows == ["9" * 5000, "Conv + Add", "conv_2", "conv_2.1", "conv_10"]
    table.set_filter("conv + add")
    assert table.rows == ["Conv + Add"]
