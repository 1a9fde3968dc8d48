"""Rule scenarios for reshapes, padding propagation, permutes and broadcasts."""

from engine.crop_scenarios import crop_axis
from engine.rule_scenarios import ONEDNN, N, add_consumer, add_producer, register_variant
from engine.scenarios import expect_copy, expect_view, make_weights
from stridescope.ops.movement import Reshape
from stridescope.ops.rows import Normalize

DENSE = expect_view("reshape-dense")


@register_variant("change of rank", expect_copy("reshape-fused-ops"))
@register_variant("same rank", DENSE, pattern=[-1, 2, 4])
@register_variant(
    "same rank after a graph input", expect_copy("reshape-fused-ops"), pattern=[-1, 2, 4], reads_input=True
)
@register_variant("dynamic", DENSE, batch=N)
@register_variant("oneDNN", DENSE, policy=ONEDNN)
def build_reshape_with_activation(b, pattern=(-1, 8), batch=2, reads_input=False):
    x = b.input("x", [batch, 4, 2]) if reads_input else add_producer(b, "p", [batch, 4, 2])
    return [b.elementwise("relu", b.reshape(x, pattern, name="n"))]


@register_variant("output", expect_copy("reshape-is-output"))
def build_output_reshape(b):
    return {"y": b.reshape(add_producer(b, "p", [2, 4]), [8], name="n")}


@register_variant("dense", expect_view("reshape-dense", pad_upper=[0]))
def build_reshape_of_dynamic_reshape(b):
    return [b.reshape(b.reshape(b.input("x", [N, "length"]), [-1, 4]), [-1], name="n")]


@register_variant("batch", expect_view("reshape-outer-pad-onednn", pad_lower=[4, 0]), policy=ONEDNN, lower=[1, 0, 0, 0])
@register_variant(
    "batch amounts", expect_view("adjust-static-batch", pad_upper=[4, 0]), policy=ONEDNN, upper=[1, 0, 0, 0]
)
@register_variant("batch without oneDNN", expect_copy("reshape-padded"), lower=[1, 0, 0, 0])
@register_variant("spatial", expect_copy("outer-spatial-pad"), policy=ONEDNN, lower=[0, 0, 1, 0])
@register_variant("feature", expect_copy("outer-feature-pad"), policy=ONEDNN, lower=[0, 1, 0, 0])
@register_variant("dynamic", expect_copy("dynamic-needs-plain"), batch=N, lower=[1, 0, 0, 0])
def build_padded_reshape(b, batch=2, **placement):
    reshape = b.reshape(add_producer(b, "p", [batch, 4, 2, 2], **placement), [-1, 4], name="n")
    return [b.matmul(reshape, make_weights(4, 3))]


@register_variant("batch is innermost", expect_copy("outer-batch-not-first"), policy=ONEDNN)
def build_reshape_of_yxfb(b):
    # With these unit axes, `yxfb` is the same bytes as `bfyx`, so no reorder is inserted.
    producer = add_producer(b, "p", [4, 1, 1, 1], format="yxfb", lower=[4, 0, 0, 0])
    return [b.matmul(b.reshape(producer, [1, 4], name="n"), make_weights(4, 3))]


@register_variant("base mode", expect_copy("reshape-dyn-pad-lost", "prop-not-crop"), op=("base", (0, 4)))
@register_variant("run-time axes", expect_copy("prop-axes-unknown"), op=("squeeze", ()))
@register_variant(
    "squeeze of the masked axis", expect_copy("pad-squeeze-padded-axis"), op=("squeeze", (1,)), masked_axis=1
)
@register_variant("squeeze of another axis", expect_view("pad-squeeze-drop", mask=[1]), op=("squeeze", (1,)))
def build_reshape_of_masked_tensor(b, op, masked_axis=2):
    producer = add_producer(b, "p", [N, 1, 4], dynamic_padding=[masked_axis])
    return [b.add(Reshape((producer.shape[0], 4), *op), producer, name="n")]


@register_variant("unsqueeze", expect_view(mask=[2], rules=["reshape-dyn-pad-propagates", "pad-unsqueeze-insert"]))
def build_unsqueeze_of_crop(b):
    return [b.unsqueeze(crop_axis(b, b.input("x", [N, 8]), 1, 4, 4, "crop"), [0], name="n")]


def expect_crop_copy(rule_id):
    return {"expected": DENSE, "expected_others": {"crop": expect_copy("crop-yields-to-reshape", rule_id)}}


@register_variant("foldable target", expect_view("prop-batch-absorbed"), shape=(3, N, 4), axis=0, size=1, target=None)
@register_variant("two batches", **expect_crop_copy("prop-batch-not-one"), shape=(3, N, 4), axis=0, size=2)
@register_variant("middle axis", **expect_crop_copy("prop-not-last-axis"), shape=(N, 6, 4), axis=1, size=2)
@register_variant(
    "foldable target, last axis", expect_view("prop-tail-split"), shape=(N, 12), axis=1, size=4, target=None
)
@register_variant("rows straddle gaps", **expect_crop_copy("prop-tail-mismatch"), shape=(N, 2, 6), axis=2, size=2)
@register_variant("tail", expect_view("adjust-dyn-base", mask=[1], pad_lower=[0, 1]), shape=(N, 12), axis=1, size=4)
@register_variant(
    "unit feature, computed target", expect_view("prop-axis1-squeeze"), shape=(N, 3, 4), axis=1, size=1, target=None
)
def build_reshape_of_crop(b, shape, axis, size, target=(-1, 4)):
    crop = crop_axis(b, b.input("x", shape), axis, 1, size, "crop")
    if target is None:
        return [b.add(Reshape((crop.type.element_count // 4, 4)), crop, name="n")]
    return [b.reshape(crop, target, name="n")]


@register_variant("batch", **expect_crop_copy("prop-batch-no-pattern"), shape=(3, N, "length", 4), axis=0, size=1)
@register_variant("last axis", **expect_crop_copy("prop-no-pattern"), shape=("length", N, 12), axis=2, size=4)
def build_reshape_with_two_computed_sizes(b, shape, axis, size):
    crop = crop_axis(b, b.input("x", shape), axis, 1, size, "crop")
    dynamic_sizes = [size for size in crop.shape if not isinstance(size, int)]
    return [b.add(Reshape((*(dynamic_sizes[::-1] if axis else dynamic_sizes), 4)), crop, name="n")]


@register_variant("mvn", **expect_crop_copy("prop-mvn-user"), consumer="mvn")
@register_variant("mvn and a second consumer", expect_view("prop-tail-split"), consumer="mvn", has_second_consumer=True)
@register_variant("RMS normalization", expect_view("prop-tail-split"), consumer="rms")
@register_variant("oneDNN", **expect_crop_copy("prop-onednn-user"), policy=ONEDNN)
@register_variant("oneDNN, crop on the batch", **expect_crop_copy("prop-onednn-user"), policy=ONEDNN, cuts_batch=True)
@register_variant(
    "oneDNN and a second consumer", expect_view("prop-tail-split"), policy=ONEDNN, has_second_consumer=True
)
@register_variant("crop on the batch", expect_view("prop-batch-absorbed"), cuts_batch=True)
def build_crop_reshape_consumer(b, consumer="fully connected", has_second_consumer=False, cuts_batch=False):
    x = b.input("x", [3, N, 8])
    crop = crop_axis(b, x, 0, 1, 1, "crop") if cuts_batch else crop_axis(b, x, 2, 4, 4, "crop")
    reshape = b.reshape(crop, [-1, 2, 2], name="n")
    op = Normalize((2,), 1e-5, consumer == "mvn")
    result = b.matmul(reshape, make_weights(2, 3)) if consumer == "fully connected" else b.add(op, reshape)
    return [result, reshape] if has_second_consumer else [result]


@register_variant("unit axis", expect_view("skip-permute", planned="at-run-time"), inputs={"x": (1, 3, 4)})
@register_variant("longer axis", expect_copy("skip-permute", planned="at-run-time"))
@register_variant("static", expect_copy("has-own-kernel"), batch=1)
@register_variant(
    "fused activation", expect_copy("has-own-kernel", planned="no"), inputs={"x": (1, 3, 4)}, consumer=("relu",)
)
@register_variant(
    "fused multiplication", expect_copy("has-own-kernel", planned="no"), inputs={"x": (1, 3, 4)}, consumer=("mul", 2)
)
def build_permute(b, batch=N, consumer=("max", 0)):
    return [b.elementwise(consumer[0], b.permute(b.input("x", [batch, 3, 4]), (1, 0, 2), name="n"), *consumer[1:])]


@register_variant("no reorder before it", expect_copy("has-own-kernel"))
def build_permute_of_channels_last(b):
    return [b.permute(b.input("x", [1, 2, 3, 5], format="byxf"), (0, 2, 3, 1), name="n")]


@register_variant("after", expect_view("permute-onednn-conv"), {"conv": {"format": "byxf"}}, policy=ONEDNN)
@register_variant("before", expect_view("permute-onednn-conv", format="byxf"), policy=ONEDNN, is_before=True)
@register_variant("fused activation", expect_copy("has-own-kernel"), policy=ONEDNN, function="relu")
@register_variant("dynamic", expect_copy(), policy=ONEDNN, batch=N)
@register_variant("without oneDNN", expect_copy("has-own-kernel"))
def build_permute_beside_convolution(b, is_before=False, function=None, batch=1):
    x, filters = b.input("x", [batch, 8, 8, 8]), make_weights(6, 8, 1, 1)
    if is_before:
        return [b.conv(b.permute(x, (0, 3, 1, 2), name="n"), filters, name="conv")]
    permute = b.permute(b.conv(x, filters, name="conv"), (0, 2, 3, 1), name="n")
    return [b.elementwise(function, permute) if function else add_consumer(b, permute)]


@register_variant("equal shapes", expect_view("skip-broadcast", planned="at-run-time"))
@register_variant("expanded at run time", expect_copy("skip-broadcast", planned="at-run-time"), inputs={"x": (1, 4)})
@register_variant(
    "added axis", expect_copy("has-own-kernel", planned="no"), inputs={"like": (2, 4, 4), "x": (4, 4)}, rank=3
)
def build_broadcast(b, rank=2):
    target = b.shape_of(b.input("like", [N, *[4] * (rank - 1)]))
    return [add_consumer(b, b.broadcast(b.input("x", ["rows", 4]), target, name="n"))]
