"""Rules by which OpenVINO's GPU plugin lets a concat's producers write into its buffer: all of them or none."""

from collections import Counter
from functools import cache
from itertools import accumulate

from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.types import DTYPES
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Concat, Crop, Permute, Reorder, Reshape
from stridescope.ops.windows import Resize, SlidingWindowOp
from stridescope.rules.evaluation import RuleMatch, evaluate_rules, match_if, match_nodes
from stridescope.rules.openvino_fusion import check_fused_ops, has_in_place_sum
from stridescope.rules.openvino_primitives import is_in_shape_subgraph, is_optimized_out, is_select
from stridescope.rules.registry import ONEDNN, OPENVINO, register_acceptance, register_rejection
from stridescope.rules.sites import RuleSite

_FORMATS_WITHOUT_BATCH_PADDING = ("b_fs_yx_fsv16", "fs_b_yx_fsv32")
_FULL_BLOCK_FORMATS = ("b_fs_yx_fsv16", "b_fs_zyx_fsv16", "b_fs_yx_fsv32", "b_fs_zyx_fsv32", "b_fs_yx_fsv4")
_ONEDNN_ALIGNMENT_BYTES = 64


@register_rejection("concat-fused-ops", "concat", OPENVINO, "correctness")
def match_fused_ops(site: RuleSite) -> RuleMatch | None:
    """No kernel would apply the concat's fused ops. Without oneDNN, the plugin fuses a following activation."""
    return check_fused_ops(site)


@register_rejection("concat-is-output", "concat", OPENVINO, "kernel limit")
def match_graph_output(site: RuleSite) -> RuleMatch | None:
    """A graph output gets a buffer that only its own kernel writes."""
    return match_if(site.is_output, "It is a graph output.")


@register_rejection("concat-shape-subgraph", "concat", OPENVINO, "kernel limit")
def match_shape_subgraph(site: RuleSite) -> RuleMatch | None:
    """The plugin computes shapes on the host, on dense data. This covers the concat and each producer."""
    concat_match = match_if(is_in_shape_subgraph(site.node), "It computes a shape.")
    return concat_match or match_nodes(filter(is_in_shape_subgraph, site.sources), "{} computes a shape.")


@register_rejection("concat-input-is-output", "concat", OPENVINO, "correctness")
def match_output_producer(site: RuleSite) -> RuleMatch | None:
    """A producer that is a graph output must be dense."""
    return match_nodes(
        (producer for producer in site.sources if site.context.graph.is_result(producer.id)), "{} is a graph output."
    )


@register_rejection("concat-producer-type", "concat", OPENVINO, "kernel limit")
def match_unsupported_producer(site: RuleSite) -> RuleMatch | None:
    """Only convolution, pooling, element-wise, resize, reorder, crop, concat and most permute kernels write padding.
    Select (`Where`) is not element-wise in the plugin."""

    def can_write_padding(producer: Node) -> bool:
        if isinstance(producer.op, Permute):
            return producer.type.rank < 3 or producer.op.axes != (0, *range(2, producer.type.rank), 1)
        return isinstance(
            producer.op, SlidingWindowOp | Elementwise | Resize | Reorder | Crop | Concat
        ) and not is_select(producer)

    return match_nodes(
        (producer for producer in site.sources if not can_write_padding(producer)), "{} cannot write a padded output."
    )


@register_rejection("concat-producer-is-view", "concat", OPENVINO, "correctness")
def match_view_producer(site: RuleSite) -> RuleMatch | None:
    """A producer that launches no kernel would leave its part of the concat unwritten. The producer stays in place."""

    def is_future_view(producer: Node) -> bool:
        # The plugin decides static reorders, reshapes and permutes before concats, and all else after them.
        if not isinstance(producer.op, Reorder | Reshape | Permute) or site.context.is_dynamic(producer):
            return False
        return (
            evaluate_rules(producer.op.title.lower(), RuleSite(site.context.view_context, producer))[0].planned == "yes"
        )

    return match_nodes(filter(is_future_view, site.sources), "{} is in place, and writes nothing.")


@register_rejection("concat-nested-axis", "concat", OPENVINO, "kernel limit")
def match_incompatible_nested_concat(site: RuleSite) -> RuleMatch | None:
    """In-place concats nest only on one axis, and only with static shapes."""
    concats = [producer for producer in site.sources if isinstance(producer.op, Concat) and is_optimized_out(producer)]
    nested = [producer for producer in concats if site.is_dynamic or producer.op != site.op]
    return match_nodes(nested, "{} is an in-place concat that cannot nest in this one.")


@register_rejection("concat-shared-producer", "concat", OPENVINO, "correctness")
def match_repeated_producer(site: RuleSite) -> RuleMatch | None:
    """A producer can alias only one concat input."""

    @cache
    def count_inputs(concat_id: str) -> Counter[str]:
        return Counter(site.context[concat_id].inputs)

    def count_concat_uses(producer: Node) -> int:
        concats = (consumer for consumer in site.context.get_consumers(producer) if isinstance(consumer.op, Concat))
        return sum(count_inputs(concat.id)[producer.id] for concat in concats)

    return match_nodes(
        (producer for producer in site.sources if count_concat_uses(producer) > 1),
        "{} feeds more than one concat input.",
    )


@register_rejection("concat-many-users", "concat", OPENVINO, "kernel limit")
def match_too_many_consumers(site: RuleSite) -> RuleMatch | None:
    """A producer may have two consumers, or one if the producer is dynamic."""
    context = site.context
    shared = [
        producer
        for producer in site.sources
        if len(context.get_consumers(producer)) > (1 if context.is_dynamic(producer) else 2)
    ]
    limit = "one consumer" if any(map(context.is_dynamic, shared)) else "two consumers"
    return match_nodes(shared, f"{{}} has more than {limit}.")


@register_rejection("concat-layout-mismatch", "concat", OPENVINO, "correctness")
def match_format_mismatch(site: RuleSite) -> RuleMatch | None:
    """A producer in another format needs a conversion."""
    format = site.node.assigned_layout.format
    return match_nodes(
        (producer for producer in site.sources if producer.assigned_layout.format != format), f"{{}} is not {format}."
    )


@register_rejection("concat-multi-blocked", "concat", OPENVINO, "kernel limit")
def match_multi_block_format(site: RuleSite) -> RuleMatch | None:
    """Formats with two or more blocks are not supported."""
    return match_if(
        len(site.node.assigned_layout.format.blocks) > 1, f"{site.node.assigned_layout.format} has several blocks."
    )


@register_rejection("concat-block-misaligned", "concat", OPENVINO, "kernel limit")
def match_block_misalignment(site: RuleSite) -> RuleMatch | None:
    """Kernels store whole blocks, so each input must start on a block boundary. The `b_fs_` formats concatenate only on
    features, and `fs_b_yx_fsv32` not on the batch."""
    format, axis = site.node.assigned_layout.format, site.op.axis
    needs_full_blocks = format.name in _FULL_BLOCK_FORMATS and len(site.sources) > 1
    if (axis == 0 and format.name in _FORMATS_WITHOUT_BATCH_PADDING) or (axis != 1 and needs_full_blocks):
        return RuleMatch(f"It concatenates on axis {axis}, which the kernels of {format} cannot pad.")
    block = format.get_block_size(axis)
    first_start: Dim = max(site.node.assigned_layout.halo_lower[axis], site.source.assigned_layout.halo_lower[axis])
    starts = list(accumulate((producer.type.shape[axis] for producer in site.sources[:-1]), initial=first_start))
    misaligned = [1 - dims.equal(start % block, 0) for start in starts]
    reason = f"The inputs start at {dims.format_shape(starts)}, so {{}} is not aligned to a block of {block}."
    producers = site.sources
    if needs_full_blocks and block == 4 and dims.any_of(misaligned) != 1:
        producers = site.sources[:-1]
        misaligned = [1 - dims.equal(producer.type.shape[1], block) for producer in producers]
        reason = f"{format} needs exactly {block} features in {{}}."
    blamed = (producer for producer, condition in zip(producers, misaligned, strict=True) if condition != 0)
    return match_nodes(blamed, reason, dims.any_of(misaligned))


@register_rejection("concat-axis-padded", "concat", OPENVINO, "correctness")
def match_halo_on_concat_axis(site: RuleSite) -> RuleMatch | None:
    """A producer's halo on the concat axis would overlap the adjacent input."""
    axis = site.op.axis
    padded = [
        producer
        for index, producer in enumerate(site.sources)
        if producer.assigned_layout.halo_upper[axis] or (index and producer.assigned_layout.halo_lower[axis])
    ]
    return match_nodes(padded, f"{{}} has a halo on axis {axis}.")


@register_rejection("concat-dyn-mixed", "concat", OPENVINO, "kernel limit")
def match_static_producer(site: RuleSite) -> RuleMatch | None:
    """A static producer's offsets are compiled in, so it cannot write into a dynamic concat."""
    return match_nodes(
        (producer for producer in site.sources if site.is_dynamic and not site.context.is_dynamic(producer)),
        "{} is static.",
    )


@register_rejection("concat-dyn-other-pad", "concat", OPENVINO, "kernel limit")
def match_padding_on_other_axes(site: RuleSite) -> RuleMatch | None:
    """A dynamic concat may be padded only on the concat axis."""
    other_axes = sorted(site.node.assigned_layout.padded_axes - {site.op.axis})
    return match_if(site.is_dynamic and other_axes, f"It is dynamic, and padded on axes {other_axes}.")


@register_rejection("concat-onednn-spatial", "concat", ONEDNN, "kernel limit")
def match_onednn_spatial_axis(site: RuleSite) -> RuleMatch | None:
    """A oneDNN producer supports only a start offset, which cannot describe a window on a spatial axis."""
    producers = site.filter_onednn(site.sources) if site.op.axis > 1 else []
    return match_nodes(producers, f"{{}} is a oneDNN kernel, and the concat axis is {site.op.axis}.")


@register_rejection("concat-onednn-misaligned", "concat", ONEDNN, "kernel limit")
def match_onednn_misalignment(site: RuleSite) -> RuleMatch | None:
    """A oneDNN producer must start at a multiple of 64 bytes."""
    sizes = (producer.assigned_layout.buffer_size * DTYPES[producer.type.dtype].itemsize for producer in site.sources)
    offsets = zip(site.sources, accumulate(sizes, initial=0), strict=False)
    misaligned = [
        (producer, offset, condition)
        for producer, offset in offsets
        if site.filter_onednn([producer]) and (condition := 1 - dims.equal(offset % _ONEDNN_ALIGNMENT_BYTES, 0)) != 0
    ]
    if not misaligned:
        return None
    producers, byte_offsets, conditions = zip(*misaligned, strict=True)
    reason = f"{{}} is a oneDNN kernel, at byte offsets {dims.format_shape(byte_offsets[:3])}."
    return match_nodes(producers, reason, dims.any_of(conditions))


@register_rejection("concat-onednn-format", "concat", ONEDNN, "kernel limit")
def match_onednn_interleaved_format(site: RuleSite) -> RuleMatch | None:
    """With a oneDNN producer, features must be the outermost axis after the batch, or the inputs would interleave."""
    format = site.node.assigned_layout.format
    interleaves = next((axis for axis in format.order if axis != 0), 1) != 1
    return match_nodes(
        site.filter_onednn(site.sources) if interleaves else [], f"{{}} is a oneDNN kernel, and writes {format}."
    )


@register_rejection("concat-onednn", "concat", ONEDNN, "kernel limit")
def match_onednn_batch_or_sum(site: RuleSite) -> RuleMatch | None:
    """A oneDNN producer supports only a start offset, which suffices at batch 1 and without a fused in-place sum."""
    producers = site.filter_onednn(site.sources)
    summing = [producer for producer in producers if has_in_place_sum(site.context.graph, producer)]
    return match_nodes(summing, "{} is a oneDNN kernel that adds into another tensor's buffer.") or match_nodes(
        producers, "{} is a oneDNN kernel, and the batch is above 1.", dims.less(1, site.node.type.shape[0])
    )


@register_acceptance("concat-in-place", "concat", OPENVINO)
def match_in_place_concat(site: RuleSite) -> RuleMatch | None:
    """Producers write directly into the concat's buffer, each padded by the other inputs."""
    reason = f"Its {len(site.sources)} producers write into its buffer, padded on axis {site.op.axis}."
    return RuleMatch(reason, is_deferred=site.is_dynamic)
