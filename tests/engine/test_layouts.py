from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.formats import Format
from stridescope.ir.layout import Layout, pack_array
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.rules import RULES, reference
from stridescope.runtime.arena import BufferRequest, align_size, compute_live_peak, plan_arena

FORMATS = {
    "bfyx": ((0, 1, 2, 3), ()),
    "byxf": ((0, 2, 3, 1), ()),
    "yxfb": ((2, 3, 1, 0), ()),
    "bfwzyx": ((0, 1, 2, 3, 4, 5), ()),
    "b_fs_yx_fsv4": ((0, 1, 2, 3), ((1, 4),)),
    "b_fs_zyx_fsv16": ((0, 1, 2, 3, 4), ((1, 16),)),
    "fs_b_yx_fsv32": ((1, 0, 2, 3), ((1, 32),)),
    "bs_fs_yx_bsv16_fsv16": ((0, 1, 2, 3), ((0, 16), (1, 16))),
    "yxio": ((2, 3, 1, 0), ()),
    "goiyx": ((0, 1, 2, 3, 4), ()),
    "os_iyx_osv32": ((0, 1, 2, 3), ((0, 32),)),
    "os_is_yx_isv16_osv16": ((0, 1, 2, 3), ((1, 16), (0, 16))),
    "os_is_yx_isv8_osv16_isv2": ((0, 1, 2, 3), ((1, 8), (0, 16), (1, 2))),
    "gs_oiyx_gsv16": ((0, 1, 2, 3, 4), ((0, 16),)),
}


@pytest.mark.parametrize(("name", "expected"), FORMATS.items(), ids=FORMATS.keys())
def test_format_parsing_and_packing_agree_with_addresses(name, expected):
    rank = len(expected[0])
    format = Format.parse(name, rank)
    assert ((format.order, format.blocks), format.name) == (expected, name)
    layout = Layout.create_dense(
        (3, 19, 2, 3, 2, 2)[:rank], format, (1, 2, *[0] * (rank - 2)), (0, 1, *[1] * (rank - 2))
    )
    values = np.arange(1, dims.product(layout.shape) + 1).reshape(layout.shape)
    buffer = pack_array(values, layout)
    assert (buffer.size, np.count_nonzero(buffer)) == (layout.buffer_size, values.size)
    np.testing.assert_array_equal(buffer[layout.compute_addresses()], values)
    assert layout.padding == (layout.halo_lower, layout.halo_upper)


def test_padding_is_applied_before_blocking():
    layout = Layout.create_dense((1, 20, 2, 3), Format.parse("b_fs_yx_fsv16", 4), (0, 0, 1, 1), (0, 0, 1, 1))
    assert (layout.buffer_size, layout.compute_addresses()[0, 17, 1, 2]) == (640, 529)


@pytest.mark.parametrize("name", ["bfy", "bfzyx", "b_f_yx_fsv16", "b_fs_yx", "b_fs_yx_fsv0", "nchw"])
def test_invalid_format_names_are_rejected(name):
    with pytest.raises(ModelError, match="is not a format"):
        Format.parse(name, 4)


OPERATIONS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a // 3 + b % 4,) * 2,
    (lambda a, b: a // (b * b + 1),) * 2,
    (dims.minimum, min),
    (dims.maximum, max),
    (lambda a, b: dims.select(dims.less(a, b), a + 1, dims.equal(a, b)), lambda a, b: a + 1 if a < b else int(a == b)),
]


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=5),
    st.integers(0, 40),
    st.integers(2, 9),
)
def test_expressions_match_integer_arithmetic_and_their_bounds(steps, n, m):
    pairs = [(dims.create_symbol("n"), n), (dims.create_symbol("m", 2, 9), m), (6, 6), (-2, -2)]
    for (symbolic, concrete), i, j in steps:
        (a, x), (b, y) = pairs[i % len(pairs)], pairs[j % len(pairs)]
        pairs.append((symbolic(a, b), concrete(x, y)))
    for size, value in pairs:
        assert SymbolBindings({"n": n, "m": m})(size) == value
        assert dims.get_bounds(size)[0] <= value <= dims.get_bounds(size)[1]


@given(
    st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 12), st.integers(0, 6)), max_size=25),
    st.sampled_from([None, 1024, 2500]),
    st.booleans(),
)
def test_simultaneously_live_buffers_are_disjoint_and_within_an_allocation(rows, max_allocation_size, reuses_order):
    requests = [BufferRequest(size, first, first + length) for size, first, length in rows]
    rounded_requests = np.array(
        [request._replace(byte_count=request.byte_count * 7 % 900) for request in requests], int
    ).reshape(-1, 4)
    arena = plan_arena(requests, max_allocation_size, rounded_requests=rounded_requests if reuses_order else None)
    assert compute_live_peak(requests) <= arena.total_bytes
    assert max_allocation_size is None or max(arena.allocation_sizes) <= max_allocation_size
    for index, (request, (allocation, offset), start) in enumerate(
        zip(requests, arena.locations, arena.compute_global_offsets(), strict=True)
    ):
        assert offset == align_size(offset) and offset + request.byte_count <= arena.allocation_sizes[allocation]
        for other, other_start in zip(requests[:index], arena.compute_global_offsets(), strict=False):
            if (
                other.first_use <= request.last_use
                and request.first_use <= other.last_use
                and other.byte_count
                and request.byte_count
            ):
                assert start + request.byte_count <= other_start or other_start + other.byte_count <= start


def test_the_rule_reference_is_current():
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8")
    assert page.strip() == reference.format_page().strip(), "run: python -m stridescope.rules.reference > docs/rules.md"
    policy_rule_ids = [(policy, rule.id) for rule in RULES for policy in rule.policies]
    assert len(set(policy_rule_ids)) == len(policy_rule_ids)
    assert all(rule.description and f"`{rule.id}`" in page for rule in RULES)
