"""Each rule of the OpenVINO policies, on both sides of its condition."""

import onnx
import pytest

from engine import concat_scenarios, crop_scenarios, reorder_scenarios, reshape_scenarios  # noqa: F401
from engine.rule_scenarios import RULE_SCENARIOS
from engine.scenarios import SCENARIOS, add_sinks, assert_nodes_match
from engine.test_in_place_properties import verify_views
from stridescope import Builder
from stridescope.debug.provenance import Provenance
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ops.movement import Concat
from stridescope.rules import RULES
from stridescope.rules.registry import OPENVINO
from stridescope.runtime.inputs import infer_symbol_values
from stridescope.runtime.reference import evaluate_graph, map_inputs_to_nodes
from support import CompiledModel, assert_outputs_equal

# A plain copy or a kept reorder needs no run on the device: other tests cover those kernels.
OPTIMIZED_SCENARIOS = {
    name: scenario
    for name, scenario in RULE_SCENARIOS.items()
    if scenario.expected.get("actual") or "yes" in scenario.expected.get("removal", ())
}


def compile_scenario(scenario, overrides=()):
    """Return the compiled model and the input shapes of its run."""
    builder = Builder()
    results = scenario.build(builder)
    graph = builder.graph(**(results if isinstance(results, dict) else add_sinks(builder, *results)))
    model = CompiledModel(graph, scenario.policy, disabled_passes=scenario.disabled, overrides=overrides)
    inputs = model.plan.inputs
    shapes = {name: tuple(size if isinstance(size, int) else 2 for size in inputs[name].shape) for name in inputs}
    return model, shapes | scenario.inputs


@pytest.mark.parametrize("scenario", RULE_SCENARIOS.values(), ids=RULE_SCENARIOS.keys())
def test_verdict_addresses_and_reference_values(scenario):
    model, shapes = compile_scenario(scenario)
    expected = dict(scenario.expected)
    if removal := expected.pop("removal", None):
        decision = next(decision for decision in model.get_decisions("remove-reorders") if decision.node == "n")
        assert (decision.rule, decision.verdict) == removal, decision.reason
    assert_nodes_match(
        model.create_run_record(shapes)["nodes"], ({"n": expected} if expected else {}) | scenario.expected_others
    )
    verify_views(model, shapes)
    inputs = model.generate_inputs(shapes)
    sizes = SymbolBindings(infer_symbol_values(model.plan.inputs, inputs))
    assert_outputs_equal(
        evaluate_graph(model.graph, map_inputs_to_nodes(model.graph, inputs), sizes),
        model.compute_expected_outputs(inputs),
    )


@pytest.mark.slow
@pytest.mark.parametrize("scenario", OPTIMIZED_SCENARIOS.values(), ids=OPTIMIZED_SCENARIOS.keys())
def test_device_values(scenario):
    model, shapes = compile_scenario(scenario)
    model.assert_outputs_match(shapes)


def test_producer_holds_the_value_of_an_absorbed_conversion():
    model, _ = compile_scenario(RULE_SCENARIOS["type_conversion: eltwise"])
    assert list(Provenance(model.plan).lowered_ids.values()).count("n") == 1


DENSE_ONLY_CONSUMERS = {
    "LSTM": ("<float[1, 4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[1, 4, 1] r = {1, 2, 3, 4}>", "float[1, 1, 2, 1] y",
             "y = LSTM<hidden_size=1>(high, w, r)"),
    "NonMaxSuppression": ("<float[1, 2, 4] boxes = {0, 0, 1, 1, 2, 2, 3, 3}, int64 limit = {2}>", "int64[n, 3] y",
                          "y = NonMaxSuppression(boxes, high, limit)"),
    "Loop": ("<int64 limit = {2}, bool go = {1}>", "float[1, 2, 2] y",
             "y = Loop(limit, go, high) <body = b (int64 i, bool c, float[1, 2, 2] v) => (bool d, float[1, 2, 2] w)"
             "{ d = Identity(c) w = Add(v, v) }>"),
    "RNN": ("<float[1, 1, 2] w = {1, 2}, float[1, 1, 1] r = {1}>", "float[1, 1, 2, 1] y",
            "y = RNN<hidden_size=1>(high, w, r)"),
}  # fmt: skip


def compile_onnx(directory, signature, body):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}')
    onnx.save(model, directory / "model.onnx")
    return CompiledModel(directory / "model.onnx", "openvino")


@pytest.mark.parametrize("op", DENSE_ONLY_CONSUMERS)
def test_crop_dense_only_consumer(op, tmp_path):
    initializers, output, body = DENSE_ONLY_CONSUMERS[op]
    signature = f"(float[2, 2, 2] x) => ({output}) {initializers}"
    verdict = compile_onnx(tmp_path, signature, f"low, high = Split<axis=0>(x) {body}").graph["split_0.1"].in_place
    assert ("crop-dense-only-user" in [violation.rule for violation in verdict.violations]) == (op != "RNN")


@pytest.mark.parametrize(
    ("producer", "expected_rule_id"),
    [("mask = Less(x, other) p = Where(mask, x, other)", "concat-producer-type"), ("p = Elu(x)", "concat-in-place")],
)
def test_only_an_imported_where_is_a_select(producer, expected_rule_id, tmp_path):
    body = f"{producer} q = Add(x, other) joined = Concat<axis=1>(p, q) y = Softmax(joined)"
    graph = compile_onnx(tmp_path, "(float[1, 4] x, float[1, 4] other) => (float[1, 8] y)", body).graph
    [concat] = graph.find_nodes(Concat)
    assert concat.in_place.rule == expected_rule_id


def test_every_openvino_rule_has_a_scenario():
    expectations = [fields for scenario in SCENARIOS.values() for fields in scenario.expected.values()]
    for scenario in RULE_SCENARIOS.values():
        expectations += [scenario.expected, *scenario.expected_others.values()]
    covered = {rule for fields in expectations for rule in (*fields.get("rules", ()), *fields.get("removal", ())[:1])}
    rule_ids = {rule.id for rule in RULES if rule.policies <= OPENVINO or "removal" in rule.tables}
    # The first is tested above. The second is a guard: `insert-reorders` gives every reshape an unblocked input.
    # test_waivers.py tests the third.
    assert rule_ids - covered == {"crop-dense-only-user", "outer-multi-blocked", "waived-view"}
