import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.random_graphs import RandomGraph
from stridescope.ir.layout import Layout
from stridescope.ops.base import Output
from stridescope.ops.movement import Concat, Movement
from stridescope.options import POLICIES
from support import CompiledModel, get_device, run_under_oclgrind


def compute_padded_addresses(layout):
    """Return the addresses by the plugin's offset formula, which uses no strides."""
    lower, upper = layout.padding
    return Layout.create_dense(layout.shape, layout.format, lower, upper).compute_addresses()


def verify_views(model, shapes):
    """Assert that each view's addresses equal its op applied to its input's addresses. Return the view count."""
    graph, binding = model.graph, model.plan.bind_inputs(model.generate_inputs(shapes))
    view_count = 0
    for node in graph:
        if isinstance(node.op, Output):
            assert binding.get_layout(graph[node.inputs[0]]).is_row_major == 1
            continue
        layout = binding.get_layout(node)
        addresses = layout.compute_addresses()
        assert ((addresses >= 0) & (addresses < binding.get_layout(graph[binding.owners[node.id]]).buffer_size)).all()
        if layout.padding is not None and addresses.size:
            np.testing.assert_array_equal(compute_padded_addresses(layout), addresses)
        if isinstance(node.op, Movement) and binding.sizes(node.in_place.condition):
            sources = [graph[source] for source in node.inputs]
            expected_addresses = node.op.bind_symbols(binding.sizes).compute_reference(
                *(binding.get_layout(source).compute_addresses() for source in sources)
            )
            np.testing.assert_array_equal(addresses, expected_addresses, err_msg=node.id)
            assert {binding.owners[source.id] for source in sources} == {binding.owners[node.id]}
            assert not isinstance(node.op, Concat) or len(np.unique(addresses)) == addresses.size
            view_count += 1
    return view_count


def assert_view_addresses_match(seed):
    case = RandomGraph(seed, steps=14)
    for policy in POLICIES:
        model = CompiledModel(case.graph, policy)
        view_count = sum(verify_views(model, shapes) for shapes in case.list_input_shapes())
        assert policy != "copy" or not view_count


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_every_accepted_view_has_the_right_addresses(seed):
    assert_view_addresses_match(seed)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("STRIDESCOPE_EXAMPLES", 150)))
@given(st.integers(0, 2**32))
def test_view_addresses_in_many_graphs(seed):
    assert_view_addresses_match(seed)


def test_the_random_graphs_contain_views():
    for policy in ("best", "openvino"):
        cases = [RandomGraph(seed) for seed in range(20)]
        assert sum(verify_views(CompiledModel(case.graph, policy), case.list_input_shapes()[0]) for case in cases) > 15


def assert_values_match(seed, target_device=None, separate=False):
    case = RandomGraph(seed)
    for policy in POLICIES:
        model = CompiledModel(case.graph, policy, target_device, isolate_buffers=separate)
        for run_index, shapes in enumerate(case.list_input_shapes()):
            model.assert_outputs_match(shapes, run_index)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
@pytest.mark.slow
def test_values_under_every_policy_and_changing_shapes(seed):
    assert_values_match(seed)


@pytest.mark.slow
def test_a_sample_is_clean_under_oclgrind(tmp_path):
    assert run_under_oclgrind("engine.test_in_place_properties", tmp_path) == ""


def run_sample():
    for seed in range(100, 112):
        assert_values_match(seed, get_device(["gpu", "cpu"][seed % 2]), separate=True)
