"""Waiving rules of the OpenVINO policies never changes a value, and the rules that would change one stay."""

import random

import numpy as np
import pytest

import stridescope
from debug.faults import DETECTOR
from engine.random_graphs import RandomGraph
from engine.rule_scenarios import RULE_SCENARIOS
from engine.test_in_place_properties import verify_views
from engine.test_rule_scenarios import compile_scenario
from stridescope import Builder, Override, StridescopeError
from stridescope.debug.formatting import format_savings
from stridescope.overrides import merge_overrides, read_overrides, write_overrides
from stridescope.rules import RULES, build_rule_records, evaluation
from stridescope.rules.plugin_functions import PLUGIN_FUNCTIONS
from stridescope.rules.registry import OPENVINO, get_rules
from support import CompiledModel, get_device

WAIVABLE_IDS = {rule.id for rule in RULES if rule.is_waivable}


def create_waivers(policy, probability=1.0, seed=0):
    rng = random.Random(seed)
    rules = (rule for rule in RULES if rule.is_waivable and policy in rule.policies)
    return [Override("*", "waive", rule.id) for rule in rules if rng.random() < probability]


def compile_random_case(seed, step_count):
    case, policy = RandomGraph(seed, step_count), sorted(OPENVINO)[seed % 2]
    waivers = create_waivers(policy, (1.0, 0.7, 0.3)[seed % 3], seed)
    return CompiledModel(case.graph, policy, overrides=waivers), case.list_input_shapes()


def list_waived_rules(model):
    return [rule_id for node in model.graph if node.in_place for rule_id in node.in_place.waived_rules]


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)])
def test_views_have_the_right_addresses_under_random_waivers(seeds):
    waived_ids = set()
    for seed in seeds:
        model, input_shapes = compile_random_case(seed, 14)
        waived_ids.update(list_waived_rules(model))
        for shapes in input_shapes[:4]:
            verify_views(model, shapes)
    assert len(waived_ids) >= 12


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 24))])
def test_device_values_under_random_waivers(seed):
    model, input_shapes = compile_random_case(seed, 10)
    for run_index, shapes in enumerate(input_shapes):
        model.assert_outputs_match(shapes, run_index)


def test_waiving_the_rule_of_each_scenario_lifts_its_objection():
    covered_ids = set()
    for name, scenario in RULE_SCENARIOS.items():
        for rule_id in WAIVABLE_IDS.intersection(scenario.expected.get("rules", ())) - covered_ids:
            model, shapes = compile_scenario(scenario, [Override("n", "waive", rule_id)])
            verdict = model.graph["n"].in_place
            assert rule_id in verdict.waived_rules, name
            assert rule_id not in [violation.rule for violation in verdict.violations], name
            verify_views(model, shapes)
            covered_ids.add(rule_id)
    assert len(covered_ids) >= 35


@pytest.mark.slow
def test_every_scenario_under_every_waiver():
    for scenario in RULE_SCENARIOS.values():
        verify_views(*compile_scenario(scenario, create_waivers(scenario.policy)))


def build_concatenated_constant(builder):
    parts = [builder.constant(np.ones((1, 4), np.float32)), builder.elementwise("neg", builder.input("x", [1, 4]))]
    return builder.elementwise("max", builder.concat(parts, 1), -1)


def build_concatenated_crop(builder):
    x = builder.elementwise("neg", builder.input("x", [1, 4, 2, 2]))
    parts = [builder.crop(x, [0, 1, 0, 0], [1, 2, 2, 2]), builder.elementwise("add", x, 1)]
    return builder.elementwise("max", builder.concat(parts, 1), -1)


@pytest.mark.parametrize(
    ("rule_id", "build"),
    [("part-not-computed", build_concatenated_constant), ("view-lands-in-concat", build_concatenated_crop)],
)
def test_a_correctness_rule_guards_values_after_every_waiver(rule_id, build, monkeypatch):
    def assert_values_match():
        builder = Builder()
        model = CompiledModel(builder.graph(y=build(builder)), "openvino", overrides=create_waivers("openvino"))
        model.assert_outputs_match()

    assert_values_match()
    monkeypatch.setattr(
        evaluation, "get_rules", lambda *key: tuple(rule for rule in get_rules(*key) if rule.id != rule_id)
    )
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_values_match()


def test_no_correctness_rule_is_waivable():
    for rule_id in {rule.id for rule in RULES if rule.category == "correctness" and not rule.is_acceptance}:
        with pytest.raises(StridescopeError, match=f"cannot waive the rule {rule_id} in the whole model: correctness"):
            stridescope.compile(Builder().graph(), policy="openvino", overrides=[Override("*", "waive", rule_id)])


@pytest.mark.parametrize(
    ("policy", "node_id", "rule_id", "expected_message"),
    [
        ("openvino", "*", "crop-concat-usr", "no such rule; did you mean crop-concat-user"),
        ("openvino", "*", "crop-along-feature", "it accepts nodes"),
        ("openvino", "*", "skip-permute", "exception to has-own-kernel"),
        ("openvino", "*", "crop-onednn-user", "only under the policy openvino-onednn, not openvino"),
        ("best", "*", "crop-concat-user", "not best"),
        ("best", "*", "view-slows-reader", "specific to an OpenVINO policy"),
        ("openvino", "split_99", "crop-concat-user", "no such node"),
    ],
)
def test_invalid_waiver_is_rejected_with_the_reason(policy, node_id, rule_id, expected_message):
    with pytest.raises(StridescopeError, match=expected_message):
        stridescope.compile(DETECTOR, get_device(), policy=policy, overrides=[Override(node_id, "waive", rule_id)])


def test_only_a_waiver_can_apply_to_the_whole_model():
    with pytest.raises(StridescopeError, match="needs a node"):
        Override("*", "no-fusion")


def test_a_node_waiver_changes_only_that_node():
    builder = Builder()
    x = builder.elementwise("neg", builder.input("x", ["batch", 3, 4]))
    outputs = {name: builder.elementwise("max", builder.permute(x, axes, name=name), -1)
               for name, axes in (("first", [0, 2, 1]), ("second", [2, 1, 0]))}  # fmt: skip
    graph = builder.graph(**outputs)

    def list_copies(*waivers):
        run_record = CompiledModel(graph, "openvino", overrides=waivers).create_run_record({"x": (2, 3, 4)})
        return sorted(finding["node"] for finding in run_record["findings"])

    assert list_copies() == ["first", "second"]
    assert list_copies(Override("first", "waive", "has-own-kernel")) == ["second"]
    assert list_copies(Override("*", "waive", "has-own-kernel")) == []


def test_waivers_accumulate_and_round_trip(tmp_path):
    waivers = (Override("*", "waive", "crop-concat-user"), Override("*", "waive", "reshape-padded"))
    write_overrides(tmp_path / "waivers.json", merge_overrides(waivers[:1], *waivers))
    assert read_overrides(tmp_path / "waivers.json") == waivers


def test_savings_sentence():
    before = {"copy_kernels": 5, "bytes_copied": 3000, "latency_ms": 10.0, "latency_spread_ms": 0.2}
    after = {"copy_kernels": 3, "bytes_copied": 1000, "latency_ms": 9.0, "latency_spread_ms": 0.2}
    assert format_savings(before, after) == "Saves 2 copies (2.00 kB less copied); latency is 1.00 ms (10.0%) lower."
    assert format_savings(after, before | {"latency_spread_ms": 2.0}) == (
        "Adds 2 copies (2.00 kB more copied); latency is 1.00 ms (11.1%) higher, which is within its IQR."
    )


def test_every_plugin_rule_names_its_function():
    plugin_ids = {rule.id for rule in RULES if rule.policies <= OPENVINO or "removal" in rule.tables}
    assert plugin_ids - PLUGIN_FUNCTIONS.keys() == {"waived-view"}
    assert PLUGIN_FUNCTIONS.keys() <= {rule.id for rule in RULES}
    records = build_rule_records()
    assert records["crop-concat-user"]["plugin_function"].startswith("crop_in_place_optimization::match in graph/")
    assert [records[rule_id]["waiver"] for rule_id in ("skip-permute", "crop-is-output")] == ["has-own-kernel", None]
