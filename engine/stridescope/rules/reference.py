"""Generates the rule reference from the registry: `python -m stridescope.rules.reference > docs/rules.md`."""

from stridescope.options import POLICIES
from stridescope.rules import RULES
from stridescope.rules.plugin_functions import PLUGIN_FUNCTIONS
from stridescope.rules.registry import ALL_POLICIES, OPENVINO, Rule

_INTRODUCTION = """\
# In-place rules

This page is generated from the rule registry by `python -m stridescope.rules.reference`. [Layouts](layouts.md) explains
the policies, the verdicts, and the terms halo, window and dynamic padding. A node's *producers* write its inputs, and
its *consumers* read its result.

The `openvino` and `openvino-onednn` policies model the rules of OpenVINO's GPU plugin at commit `f333247` (17 October
2026) of openvinotoolkit/openvino, on Stridescope's own graph. What they show is not that plugin's output, and the last
section lists what they leave out. A node is *dynamic* if its output or a direct input has a dynamic shape, and a crop
is *treated as dynamic* if it or its producer is. A *gemm* is a matmul of two computed tensors; with constant
weights it is *fully-connected*. `mvn` is a normalization that subtracts the mean.

Rules are evaluated from the top. After the first rule that accepts, only the rules for all policies are evaluated. Any
rejection means a copy, and every rejection is recorded. A rule's category is its basis: *correctness* holds for any
engine, *padding-only views* for one without arbitrary strides, and *kernel limit* for the plugin's kernels; *cost* is
an estimate, and *choice* is the user's. What-if can [waive](debugging.md#waiving-a-rule) the rules marked *waivable*.
The last column names the plugin's function that a rule models, and [the function table](#plugin-functions) has its
file.
"""
_SECTIONS = {
    "crop": "Crop",
    "reshape": "Reshape",
    "propagation": "Propagating run-time padding through a reshape. The first match decides",
    "outer padding": "Outer padding. Any match means that the padding is not only a start offset",
    "output padding": "A reshape's output padding. The first match decides",
    "permute": "Permute",
    "broadcast": "Broadcast",
    "concat": "Concat",
    "part": "Each input of a concat",
    "removal": "Removing a reorder. The first match decides",
    "reorder": "A reorder that is not removed",
    "overwrite": "Overwriting an element-wise op's input",
}
_HANDLED_ELSEWHERE = {
    "`reshape-identity`, `concat-single-input`": "Decided by the `remove-dead` pass.",
    "`skip-gather`": "Decided by `remove-dead`, where a Range enumerates the whole axis. Index data is not read.",
    "`reshape-of-constant`": "Decided by `fold-constants`.",
    "`reshape-needs-planar`": "Decided by `insert-reorders`.",
    "`adjust-dyn-axes`": "Is the three `pad-` rows above.",
    "`pad-base-none`, `pad-static-none`": "Those cases take `adjust-dyn-base` and `adjust-static-batch`.",
    "`skip-empty`": "Holds under every policy: a node with no elements launches nothing.",
    "`skip-shape-only`": "Holds under every policy: shapes are expressions, so such a node is dead.",
    "`skip-shape-unchanged`": "Holds under every policy: verdicts and arguments are cached for each set of shapes.",
}
_NOT_MODELED = {
    "`prop-vlsdpa-user`, `read-value-single-user`, KV-cache appends, skips of LoRA and dynamic quantization": (
        "No node corresponds to those primitives. Attention is the plugin's ordinary attention, and a state is a graph "
        "input and output. For the same reason `crop-dense-only-user` omits LoRA and ROI feature extraction."
    ),
    "`skip-resample`, `skip-scatter`": "Resize and scatter are not data movements here, and have no in-place verdict.",
    "Merging a chain that first narrows f32 to f16, or an integer": (
        "Dropping the rounding changes values, so `reorder-chain-lossy` keeps it. The plugin protects only float to "
        "integer."
    ),
    "Padding amounts from divided pitches": (
        "That can lose a remainder, an upper padding or a parent's window, and give wrong values. Amounts come from "
        "the view's addresses, and a view that no padding describes is rejected. So `outer-multi-blocked` covers any "
        "blocked format, and padding on the output alone is not outer padding."
    ),
    "Merging a crop's padding into a reorder that is already in place": (
        "The same amounts can mean other addresses in the reorder's layout, so `reorder-padded-input` copies."
    ),
    "Rejections deferred to run time": (
        "One that holds at every shape is planned as `no`, where the plugin's build-time flag still says optimized out."
    ),
    "The device's memory types": (
        "`concat-onednn` assumes unified memory, and `skip-reorder` that an output's source is not device-only."
    ),
    "A format change in a quantize node": "Quantization is element-wise arithmetic here, so the reorder stays.",
    "Keeping only the last of a chain of static reshapes": "Each stays in the graph, and gets its own verdict.",
    "Fusion into computing nodes, and OpenVINO's rewrites before the plugin's graph": (
        "Stridescope's own passes shape the graph. Only fusion into a data movement is predicted, for activations "
        "that are one function here. OpenVINO may first move an activation above a reshape, or a transpose into a "
        "gemm, and so avoid a copy shown here."
    ),
    "Rules about shape subgraphs": "Shape arithmetic is folded away before them, unless `fold-constants` is off.",
}


def _format_row(rule: Rule) -> str:
    policies = (
        "all" if rule.policies == ALL_POLICIES else ", ".join(policy for policy in POLICIES if policy in rule.policies)
    )
    effect = "accepts" if rule.is_acceptance else "rejects"
    category = f"{rule.category}, waivable" if rule.is_waivable else rule.category
    function = f"`{PLUGIN_FUNCTIONS[rule.id][0]}`" if rule.id in PLUGIN_FUNCTIONS and rule.policies & OPENVINO else ""
    return f"| `{rule.id}` | {effect} | {policies} | {rule.description} | {category} | {function} |"


def format_page() -> str:
    lines = [_INTRODUCTION]
    for table, title in _SECTIONS.items():
        lines += [f"## {title}\n", "| Rule | Effect | Policies | Description | Category | Plugin function |"]
        lines.append("|---|---|---|---|---|---|")
        lines += [*(_format_row(rule) for rule in RULES if table in rule.tables), ""]
    lines += ["## Plugin functions\n", "| Function | File under `src/plugins/intel_gpu/src` |", "|---|---|"]
    lines += [*(f"| `{name}` | `{path}` |" for name, path in sorted(set(PLUGIN_FUNCTIONS.values()))), ""]
    lines += ["## The plugin's other rules\n", "| Rule | Here |", "|---|---|"]
    lines += [*(f"| {ids} | {text} |" for ids, text in _HANDLED_ELSEWHERE.items()), ""]
    lines += ["## Not modeled\n", "| In the plugin | Why not |", "|---|---|"]
    return "\n".join([*lines, *(f"| {behavior} | {text} |" for behavior, text in _NOT_MODELED.items())])


if __name__ == "__main__":
    print(format_page())
