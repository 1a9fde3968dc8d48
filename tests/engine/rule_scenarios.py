"""The registry of rule scenarios: for each rule of the OpenVINO policies, graphs on both sides of its condition.

A scenario function builds a graph whose node `n` is under test, and returns the tensors to feed into sinks, or a dict
of graph outputs. Each variant gives the function's arguments and the expected fields of `n`.
"""

from dataclasses import dataclass
from functools import partial

ONEDNN = "openvino-onednn"
FSV16 = "b_fs_yx_fsv16"
N = "batch"
"""A dynamic dim. Its size is 2 unless the variant gives `inputs`."""


@dataclass(frozen=True)
class RuleScenario:
    build: object
    expected: dict
    """Fields of `n`. The key `removal` holds the rule id and verdict of the `remove-reorders` pass."""
    expected_others: dict
    """Fields of other nodes, by id."""
    policy: str
    inputs: dict
    disabled: tuple


RULE_SCENARIOS = {}


def register_variant(label, expected, expected_others=None, policy="openvino", inputs=None, disabled=(), **arguments):
    def register_builder(build):
        name = f"{build.__name__.removeprefix('build_')}: {label}"
        assert name not in RULE_SCENARIOS
        RULE_SCENARIOS[name] = RuleScenario(
            partial(build, **arguments), expected, expected_others or {}, policy, inputs or {}, disabled
        )
        return build

    return register_builder


def expect_removed(rule_id):
    return {"removal": (rule_id, "yes")}


def expect_not_removed(rule_id):
    return {"removal": (rule_id, "no")}


def add_producer(b, name, shape, dtype="f32", **placement):
    """Add an input, and return the eltwise node `name` that reads it."""
    x = b.input(f"{name}_input", shape, dtype, **{key: placement[key] for key in placement.keys() & {"format"}})
    return b.elementwise("add", x, 1, name=name, **placement)


def add_consumer(b, x, **placement):
    """Add an eltwise node that the plugin fuses into no data movement."""
    return b.elementwise("max", x, -1, **placement)
