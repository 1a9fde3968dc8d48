"""Scenarios 34 to 41 and 45 are about shapes and errors, and are in test_split.py and test_broadcast.py."""

import pytest

from engine.scenarios import SCENARIOS, assert_nodes_match
from stridescope import Builder
from stridescope.options import POLICIES
from support import CompiledModel

parametrize_scenarios = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS.keys())


def compile_scenario(scenario, policy):
    builder = Builder()
    return CompiledModel(builder.graph(**scenario.build(builder)), policy, disabled_passes=scenario.disabled)


@parametrize_scenarios
@pytest.mark.parametrize("policy", ["openvino", "openvino-onednn"])
def test_verdicts_and_paddings(scenario, policy):
    expectations = (policy == "openvino-onednn" and scenario.expected_onednn) or scenario.expected
    assert_nodes_match(compile_scenario(scenario, policy).create_run_record(scenario.inputs)["nodes"], expectations)


@parametrize_scenarios
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow
def test_values(scenario, policy):
    outputs = compile_scenario(scenario, policy).assert_outputs_match(scenario.inputs)
    for name, values in scenario.expected_values.items():
        assert outputs[name].ravel().tolist() == list(values)
