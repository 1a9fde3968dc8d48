"""Rule scenarios for reorders."""

import numpy as np

from engine.crop_scenarios import crop_axis
from engine.rule_scenarios import (
    FSV16,
    ONEDNN,
    N,
    add_consumer,
    add_producer,
    expect_not_removed,
    expect_removed,
    register_variant,
)
from engine.scenarios import expect_copy, expect_view, make_weights
from stridescope.ops.movement import Crop

INTO_CONSUMER, INTO_PRODUCER = expect_removed("reorder-into-user"), expect_removed("reorder-into-producer")
NEEDED = expect_not_removed("reorder-needed")
CONSUMERS = {
    "eltwise": add_consumer,
    "pool": lambda b, x: b.pool(x, "max", 2),
    "softmax": lambda b, x: b.softmax(x, [1], format="bfyx"),
    "fully connected": lambda b, x: b.matmul(x, make_weights(3, 2)),
    "convolution": lambda b, x: b.conv(x, make_weights(16, x.shape[1], 1, 1)),
    "strided slice": lambda b, x: b.add(Crop((0,) * 4, (*x.shape[:3], 2), (1, 1, 1, 2), 3, "slice"), x),
    "mvn": lambda b, x: b.normalize(x, [2, 3], format=FSV16),
    "reorder": lambda b, x: b.reorder(x, format="yxfb"),
}


@register_variant("eltwise", INTO_CONSUMER)
@register_variant("eltwise from blocks", NEEDED, source=FSV16)
@register_variant("dynamic eltwise", NEEDED, batch=N)
@register_variant("pool", INTO_CONSUMER, consumer="pool")
@register_variant("softmax", NEEDED, consumer="softmax")
@register_variant("fully connected", INTO_CONSUMER, consumer="fully connected", source=FSV16)
@register_variant("strided slice", INTO_CONSUMER, consumer="strided slice", source=FSV16)
@register_variant("reorder", INTO_CONSUMER, consumer="reorder")
@register_variant("dynamic mvn", INTO_CONSUMER, consumer="mvn", source="b_fs_yx_fsv32", target=FSV16, batch=N)
@register_variant("4 features", INTO_CONSUMER, consumer="convolution", source="bfyx", target=FSV16, batch=N)
@register_variant("5 features", NEEDED, consumer="convolution", source="bfyx", target=FSV16, features=5)
def build_reorder_into_consumer(b, consumer="eltwise", source="byxf", target="bfyx", batch=2, features=4):
    reorder = b.reorder(b.input("x", [batch, features, 3, 3], format=source), format=target, name="n")
    return [CONSUMERS[consumer](b, reorder)]


@register_variant("computed", INTO_CONSUMER, {"p": {"halo_lower": [0, 0, 1, 1]}})
@register_variant("graph input", NEEDED, reads_input=True)
def build_reorder_with_halo(b, reads_input=False):
    x = b.input("x", [1, 4, 3, 3]) if reads_input else add_producer(b, "p", [1, 4, 3, 3])
    return [b.pool(b.reorder(x, lower=[0, 0, 1, 1], name="n"), "max", 2)]


@register_variant("activation", expect_not_removed("reorder-computes") | expect_copy("reorder-fused-ops"))
@register_variant("activation with oneDNN", expect_view("reorder-compatible"), policy=ONEDNN)
def build_reorder_with_activation(b):
    return [b.elementwise("relu", b.reorder(b.input("x", [2, 1, 3, 3], format="byxf"), name="n"))]


@register_variant("widening", {"removal": ("reorder-chain", "yes")}, types=("f16", "f32", "i32"))
@register_variant("float to integer", expect_not_removed("reorder-chain-lossy"), types=("f32", "i32", "f32"))
@register_variant("f32 to f16", expect_not_removed("reorder-chain-lossy"), types=("f32", "f16", "f32"))
def build_reorder_chain(b, types):
    return {"y": b.reorder(b.reorder(b.input("x", [2, 4], types[0]), types[1]), types[2], name="n")}


@register_variant("static", expect_removed("reorder-duplicate"), batch=2)
@register_variant("dynamic", NEEDED, batch=N)
def build_sibling_reorders(b, batch):
    x = b.input("x", [batch, 4, 3, 3], format="byxf")
    return [b.softmax(b.reorder(x, name=name), [1]) for name in ("first", "n")]


PRODUCERS = {
    "eltwise": add_consumer,
    "gather": lambda b, x: b.gather(x, np.int64([1, 0]), 1),
    "mvn": lambda b, x: b.normalize(x, [2, 3]),
    "concat": lambda b, x: b.concat([x, x], 1),
    "broadcast": lambda b, x: b.broadcast(x, [3, *x.shape]),
    "softmax": lambda b, x: b.softmax(x, [1]),
    "fully connected": lambda b, x: b.matmul(x, make_weights(3, 2)),
    "permute": lambda b, x: b.permute(x, (0, 1, 3, 2)),
}


@register_variant("eltwise", INTO_PRODUCER, producer="eltwise", target="i32")
@register_variant("eltwise from f16", INTO_PRODUCER, producer="eltwise", source="f16", target="f32")
@register_variant("gather", INTO_PRODUCER, producer="gather")
@register_variant("mvn", INTO_PRODUCER, producer="mvn")
@register_variant("concat", INTO_PRODUCER, producer="concat", target="i32")
@register_variant("broadcast", INTO_PRODUCER, producer="broadcast")
@register_variant("softmax", expect_not_removed("reorder-converts"), producer="softmax")
@register_variant("fully connected", expect_not_removed("reorder-converts"), producer="fully connected")
@register_variant("oneDNN fully connected", INTO_PRODUCER, policy=ONEDNN, producer="fully connected")
def build_type_conversion(b, producer, source="f32", target="f16"):
    return {"y": b.reorder(PRODUCERS[producer](b, b.input("x", [2, 4, 3, 3], source)), target, name="n")}


@register_variant("second consumer behind removed reorders", expect_not_removed("reorder-converts"))
def build_conversion_of_shared_producer(b):
    shared = b.reorder(add_producer(b, "p", [2, 4]))
    return {"y": b.reorder(b.reorder(shared), "i32", name="n"), "z": add_consumer(b, shared)}


@register_variant("permute", INTO_PRODUCER, producer="permute")
@register_variant("dynamic permute to blocks", INTO_PRODUCER, producer="permute", batch=N)
@register_variant("dynamic permute to channels last", NEEDED, producer="permute", batch=N, format="byxf")
@register_variant("eltwise", NEEDED, producer="eltwise")
def build_format_change(b, producer, batch=2, format=FSV16):
    reorder = b.reorder(PRODUCERS[producer](b, b.input("x", [batch, 4, 3, 3])), format=format, name="n")
    return [b.softmax(reorder, [1], format=format)]


@register_variant("static", {}, {"last": {"format": "bfyx"}})
@register_variant("oneDNN", {}, {"last": {"format": FSV16}}, policy=ONEDNN)
@register_variant("dynamic", {}, {"last": {"format": FSV16}}, batch=N)
def build_blocked_convolutions(b, batch=1):
    x = b.input("x", [batch, 16, 2, 2])
    # The plugin chooses blocks only for more than 11 convolutions.
    for index in range(12):
        x = b.conv(x, make_weights(16, 16, 1, 1) / 4, name="last" if index == 11 else f"conv{index}")
    return {"y": x}


@register_variant("one pixel", expect_view("reorder-fsv16-flat", pad_upper=[0, 12, 0, 0]))
@register_variant("dynamic", expect_copy("reorder-dynamic"), shape=(N, 20, 1, 1))
@register_variant("blocks of 32", expect_copy("reorder-moves-data"), source="b_fs_yx_fsv32")
@register_variant("oneDNN consumer", expect_copy("reorder-moves-data"), policy=ONEDNN)
@register_variant(
    "whole blocks along features", expect_view("reorder-compatible"), source="b_fs_yx_fsv32", shape=(1, 64, 1, 1)
)
@register_variant("one block to channels last", expect_view("reorder-compatible"), shape=(2, 16, 3, 3), target="byxf")
@register_variant(
    "channels last to one block", expect_view("reorder-compatible"), shape=(2, 16, 3, 3), source="byxf", target=FSV16
)
@register_variant("two blocks to channels last", expect_copy("reorder-moves-data"), shape=(2, 32, 3, 3), target="byxf")
def build_relabeling_reorder(b, shape=(2, 20, 1, 1), source=FSV16, target="bfyx"):
    reorder = b.reorder(b.input("x", shape, format=source), format=target, name="n")
    return [b.softmax(reorder, [1], format=target, onednn=True)]


@register_variant("identical", expect_removed("reorder-identical"), batch=2)
@register_variant("dynamic", expect_view("skip-reorder", planned="at-run-time"), batch=N)
@register_variant("dynamic, two consumers", expect_copy("reorder-dynamic"), batch=N, consumer_count=2)
def build_reorder_within_format(b, batch, consumer_count=1):
    reorder = b.reorder(add_producer(b, "p", [batch, 4]), name="n")
    return [b.softmax(reorder, [axis]) for axis in range(consumer_count)]


@register_variant("sole consumer", expect_not_removed("reorder-output-kept") | expect_view("reorder-compatible"))
@register_variant("shared producer", expect_copy("reorder-output-copied"), is_shared=True)
@register_variant("dynamic shared producer", expect_view("skip-reorder"), is_shared=True, batch=N)
@register_variant("dynamic graph input", expect_copy("reorder-output-copied"), reads_input=True, batch=N)
def build_output_reorder(b, batch=2, is_shared=False, reads_input=False):
    x = b.input("x", [batch, 4]) if reads_input else add_producer(b, "p", [batch, 4])
    return {"y": b.reorder(x, name="n")} | ({"z": b.softmax(x, [1])} if is_shared else {})


@register_variant("window", expect_copy("reorder-padded-input"), size=2, shape=[2, 2, 2, 1, 4])
@register_variant("change of rank", expect_copy("reorder-rank-after-crop"), size=4, shape=[2, 4, 2, 4])
@register_variant("same rank", expect_view("reorder-compatible"), size=4, shape=[2, 4, 2, 1, 4])
def build_reorder_of_crop(b, size, shape):
    crop = crop_axis(b, b.input("x", [2, 4, 2, 2, 2]), 1, 0, size, "crop")
    return {"y": b.softmax(b.reorder(crop, shape=shape, name="n"), [1])}


@register_variant(
    "same order",
    expect_view("reorder-undone-by-permute"),
    {"permute": expect_view("permute-already-ordered", buffer="x")},
)
@register_variant("other order", expect_copy(), {"permute": expect_copy()}, axes=(0, 1, 3, 2))
@register_variant("dynamic", expect_copy(), {"permute": expect_copy()}, batch=N)
@register_variant("fused activation", expect_copy(), {"permute": expect_copy()}, consumer=("relu",))
@register_variant("fused sum", expect_copy(), {"permute": expect_copy()}, consumer=("add", 1))
def build_reorder_and_permute(b, axes=(0, 2, 1, 3), batch=2, consumer=("max", 0)):
    reorder = b.reorder(b.input("x", [batch, 2, 3, 5], format="byfx"), name="n")
    return [b.elementwise(consumer[0], b.permute(reorder, axes, name="permute"), *consumer[1:])]
