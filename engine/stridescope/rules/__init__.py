"""The in-place rules. Importing a module registers its rules, so the import order here is the evaluation order."""

# ruff: noqa: F401, I001
from stridescope.document import RuleRecord
from stridescope.rules import overrides
from stridescope.rules import openvino_concat, openvino_propagation, openvino_crop, openvino_reshape, openvino_skips
from stridescope.rules import openvino_reorders, views, concat_inputs, buffer_reuse, reorders
from stridescope.rules.plugin_functions import PLUGIN_FUNCTIONS
from stridescope.rules.registry import RULES
from stridescope.rules.waivers import find_waivable_rules


def build_rule_records() -> dict[str, RuleRecord]:
    """Return the record of each rule, by rule id."""
    return {
        rule.id: RuleRecord(
            description=rule.description,
            is_acceptance=rule.is_acceptance,
            waiver=next(iter(find_waivable_rules([rule.id])), None),
            plugin_function="{} in {}".format(*PLUGIN_FUNCTIONS[rule.id]) if rule.id in PLUGIN_FUNCTIONS else None,
        )
        for rule in RULES
    }
