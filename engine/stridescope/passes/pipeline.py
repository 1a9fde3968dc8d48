"""The ordered list of passes, and the loop that runs them and yields a snapshot after each."""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from stridescope.errors import InputError, ModelError
from stridescope.ir.graph import Graph
from stridescope.ops.base import Input, Output
from stridescope.passes.attention import share_heads, simplify_attention
from stridescope.passes.base import Pass, PassConfig
from stridescope.passes.batch_norm import fold_batch_norm
from stridescope.passes.cleanup import fold_constants, merge_duplicates, remove_dead_nodes
from stridescope.passes.concat_prefixes import nest_concats
from stridescope.passes.concats import place_concats
from stridescope.passes.formats import choose_formats
from stridescope.passes.fusion import fuse_epilogues, merge_elementwise
from stridescope.passes.group_norm import split_group_norms
from stridescope.passes.hoist import hoist_elementwise
from stridescope.passes.horizontal_fusion import merge_matmuls
from stridescope.passes.host_fallback import move_to_host
from stridescope.passes.kernels import select_kernels
from stridescope.passes.memory import plan_memory
from stridescope.passes.normalized_products import fold_norm_scales, fuse_normalizations
from stridescope.passes.padding import add_padding
from stridescope.passes.pattern_fusion import fuse_patterns
from stridescope.passes.precision import narrow_precision
from stridescope.passes.quantization.folding import fold_quantization
from stridescope.passes.quantization.requantization import fuse_requantization
from stridescope.passes.reorders import insert_reorders, remove_reorders
from stridescope.passes.row_gathers import gather_rows
from stridescope.passes.shapes import infer_shapes, lower_composites
from stridescope.passes.stage import Stage
from stridescope.passes.tied_weights import share_tied_weights
from stridescope.passes.views import make_views, overwrite_inputs
from stridescope.passes.winograd import use_winograd

PASSES = (
    Pass("infer-shapes", infer_shapes, required_reason="Every later pass needs shapes."),
    Pass("lower", lower_composites, required_reason="Kernels exist only for the primitives."),
    Pass("fold-quantization", fold_quantization),
    Pass("share-tied-weights", share_tied_weights),
    Pass("fold-constants", fold_constants),
    Pass("remove-dead", remove_dead_nodes),
    Pass("merge-duplicates", merge_duplicates),
    Pass("nest-concats", nest_concats),
    Pass("fuse-requantization", fuse_requantization),
    Pass("simplify-attention", simplify_attention),
    Pass("recognise", fuse_patterns),
    Pass("share-heads", share_heads),
    Pass("fold-batch-norm", fold_batch_norm),
    Pass("fold-norm-scales", fold_norm_scales),
    Pass("split-group-norms", split_group_norms),
    Pass("hoist-elementwise", hoist_elementwise),
    Pass("gather-rows", gather_rows),
    Pass("merge-elementwise", merge_elementwise),
    Pass("move-to-host", move_to_host, required_reason="The kernels of those nodes would not build."),
    Pass("fuse-epilogues", fuse_epilogues),
    Pass("merge-products", merge_matmuls),
    Pass("narrow-precision", narrow_precision),
    Pass("choose-formats", choose_formats, required_reason="A kernel cannot address a tensor that has no layout."),
    Pass("insert-reorders", insert_reorders, required_reason="Outputs would have the wrong format."),
    Pass("remove-reorders", remove_reorders),
    Pass("add-padding", add_padding),
    Pass("place-concats", place_concats),
    Pass("make-views", make_views),
    Pass("fuse-normalizations", fuse_normalizations),
    Pass("overwrite-inputs", overwrite_inputs),
    Pass("use-winograd", use_winograd),
    Pass("select-kernels", select_kernels, required_reason="Nothing would run."),
    Pass("plan-memory", plan_memory, required_reason="No tensor would have a buffer."),
)


def validate_disabled_passes(names: Collection[str]) -> None:
    """Raise `InputError` if one of `names` is not a pass, or is a required pass."""
    passes_by_name = {pass_.name: pass_ for pass_ in PASSES}
    for name in names:
        if name not in passes_by_name:
            optional_names = ", ".join(pass_.name for pass_ in PASSES if not pass_.required_reason)
            raise InputError(f"there is no pass {name!r}; these can be disabled: {optional_names}")
        if passes_by_name[name].required_reason:
            raise InputError(f"the pass {name} cannot be disabled. {passes_by_name[name].required_reason}")


def run_passes(
    graph: Graph, config: PassConfig, disabled: Collection[str] = (), after: str | None = None
) -> Iterator[Stage]:
    """Run the passes in order.

    Args:
        graph: The imported graph, or the result of the pass `after`.
        config: The target and the user's options.
        disabled: The names of the passes to skip. Each still yields a stage, with an unchanged graph.
        after: The name of the pass that produced `graph`, or None to start with the first pass.

    Yields:
        One stage per pass.

    Raises:
        ModelError: A node has no shape. The stage of shape inference is yielded first.
        InputError: An input has no declared shape, or an override cannot be applied.
    """
    start_index = [None, *(pass_.name for pass_ in PASSES)].index(after)
    for pass_ in PASSES[start_index:]:
        start_time, is_disabled, pass_config = time.perf_counter(), pass_.name in disabled, replace(config)
        graph, decisions = (graph, []) if is_disabled else pass_.run(graph, pass_config)
        seconds = time.perf_counter() - start_time
        yield Stage(
            pass_.name, pass_.purpose, graph, seconds, tuple(decisions), pass_.required_reason, is_disabled, pass_config
        )
        if pass_.run is infer_shapes:
            require_shapes(graph)


def iterate_reusable_stages(stages: Iterable[Stage], config: PassConfig, disabled: Collection[str]) -> Iterator[Stage]:
    """Yield the leading `stages` that `run_passes` would reproduce with `config` and `disabled`."""
    for stage in stages:
        if stage.is_disabled != (stage.name in disabled) or not (stage.config and stage.config.is_equivalent(config)):
            return
        yield stage


def require_shapes(graph: Graph, allows_missing_outputs: bool = False) -> None:
    """Raise for the first missing output or input of unknown rank, or if there is no output.

    With `allows_missing_outputs`, those raise only if no node is left to run.
    """
    if graph.missing_outputs and not (allows_missing_outputs and _has_runnable_nodes(graph)):
        raise ModelError(next(iter(graph.missing_outputs.values())))
    for node in graph:
        if isinstance(node.op, Input) and not node.type.is_ranked:
            raise InputError(f"input {node.name!r} has no declared shape; give one, or a file of inputs")
    if not graph.find_nodes(Output):
        raise ModelError("the graph has no outputs")


def _has_runnable_nodes(graph: Graph) -> bool:
    return len(graph.missing_outputs) < len(graph.find_nodes(Output)) or any(
        node.types and not node.error and node.op.category not in ("io", "constant", "shape") for node in graph
    )
