"""Rule scenarios for concats."""

from engine.rule_scenarios import FSV16, ONEDNN, N, add_consumer, add_producer, register_variant
from engine.scenarios import expect_copy, expect_view, make_weights

IN_PLACE = expect_view("concat-in-place")
SHAPE = (1, 4, 2, 2)


def add_concat_with_producer(b, first, axis=1, **placement):
    """Return the concat `n` of `first` and an eltwise node of the same type."""
    return b.concat([first, add_producer(b, "q", first.shape, first.type.dtype, **placement)], axis, name="n")


@register_variant("activation", expect_copy("concat-fused-ops"))
@register_variant("activation with oneDNN", IN_PLACE, policy=ONEDNN)
@register_variant(
    "activation moved above a reshape", expect_copy("concat-fused-ops"), {"r": expect_view()}, pattern=[1, 2, 4, 4]
)
@register_variant(
    "activation after a change of rank", IN_PLACE, {"r": expect_copy("reshape-fused-ops")}, pattern=[1, 32]
)
def build_concat_with_activation(b, pattern=None):
    concat = add_concat_with_producer(b, add_producer(b, "p", SHAPE))
    return [b.elementwise("relu", b.reshape(concat, pattern, name="r") if pattern else concat)]


@register_variant("concat", expect_copy("concat-is-output"), output="n")
@register_variant("producer", expect_copy("concat-input-is-output"), output="p")
def build_concat_with_output(b, output):
    producer = add_producer(b, "p", SHAPE)
    concat = add_concat_with_producer(b, producer)
    return {"y": concat} if output == "n" else {"y": b.reorder(concat), "p": producer}


@register_variant("shape producer", expect_copy("concat-shape-subgraph"), disabled=("fold-constants",))
def build_concat_of_shape_and_data(b):
    return [add_concat_with_producer(b, b.elementwise("add", b.shape_of(b.input("x", [N, 3])), 1), 0)]


PRODUCERS = {
    "select": lambda b, x: b.elementwise("where", b.elementwise("less", x, 0), x, b.input("other", SHAPE)),
    "select as an operand": lambda b, x: add_consumer(b, PRODUCERS["select"](b, x)),
    "softmax": lambda b, x: b.softmax(x, [1]),
    "pool": lambda b, x: b.pool(x, "max", 1),
    "permute to channels last": lambda b, x: b.permute(x, (0, 2, 3, 1)),
    "other permute": lambda b, x: b.permute(x, (0, 1, 3, 2)),
}


@register_variant("select", expect_copy("concat-producer-type"), kind="select")
@register_variant("select as an operand", IN_PLACE, kind="select as an operand")
@register_variant("softmax", expect_copy("concat-producer-type"), kind="softmax")
@register_variant("pool", IN_PLACE, kind="pool")
@register_variant("permute to channels last", expect_copy("concat-producer-type"), kind="permute to channels last")
@register_variant("other permute", IN_PLACE, kind="other permute")
def build_concat_of_producer(b, kind):
    return [add_concat_with_producer(b, PRODUCERS[kind](b, b.input("x", SHAPE)))]


@register_variant(
    "in place", expect_copy("concat-producer-is-view"), {"p": expect_view("reorder-fsv16-flat", buffer="x")}, size=1
)
@register_variant("copying", IN_PLACE, {"p": expect_copy(buffer="n")}, size=2)
def build_concat_of_reorder(b, size):
    return [add_concat_with_producer(b, b.reorder(b.input("x", [1, 20, size, size], format=FSV16), name="p"))]


@register_variant("same axis", IN_PLACE, {"inner": IN_PLACE}, axis=1)
@register_variant("other axis", expect_copy("concat-nested-axis"), {"inner": IN_PLACE}, axis=2)
@register_variant("dynamic", expect_copy("concat-nested-axis"), {"inner": IN_PLACE}, axis=1, batch=N)
def build_nested_concat(b, axis, batch=1):
    inner = b.concat([add_producer(b, name, [batch, 4, 2, 2]) for name in ("o", "p")], 1, name="inner")
    return [add_concat_with_producer(b, inner, axis)]


@register_variant("two slots", expect_copy("concat-shared-producer"))
def build_concat_of_one_producer(b):
    return [b.concat([add_producer(b, "p", SHAPE)] * 2, 1, name="n")]


@register_variant("two consumers", IN_PLACE, other_consumer_count=1)
@register_variant("three consumers", expect_copy("concat-many-users"), other_consumer_count=2)
@register_variant("dynamic, one consumer", IN_PLACE, other_consumer_count=0, batch=N)
@register_variant("dynamic, two consumers", expect_copy("concat-many-users"), other_consumer_count=1, batch=N)
@register_variant(
    "dynamic producer of a static concat", expect_copy("concat-many-users"), other_consumer_count=1, height=N
)
def build_concat_of_shared_producer(b, other_consumer_count, batch=1, height=2):
    producer = b.resize(b.input("x", [batch, 4, height, 2]), [b.input("like", [batch]).shape[0], 4, 4, 4])
    return [
        add_concat_with_producer(b, producer),
        *(b.softmax(producer, [axis]) for axis in range(other_consumer_count)),
    ]


@register_variant("other format", expect_copy("concat-layout-mismatch"), {"p": {"format": "byxf"}})
def build_concat_of_mixed_formats(b):
    # With one feature both formats are the same bytes, so no reorder is inserted.
    return [
        b.concat([add_producer(b, "q", [1, 1, 2, 2]), add_producer(b, "p", [1, 1, 2, 2], format="byxf")], 1, name="n")
    ]


MISALIGNED = expect_copy("concat-block-misaligned")


@register_variant("whole blocks", IN_PLACE, features=(16, 5))
@register_variant("partial block", MISALIGNED, features=(20, 16))
@register_variant("fsv16 on y", MISALIGNED, axis=2)
@register_variant("fsv16 on b", MISALIGNED, axis=0)
@register_variant("fs_b_yx_fsv32 on y", IN_PLACE, format="fs_b_yx_fsv32", axis=2, features=(20, 20))
@register_variant("fs_b_yx_fsv32 on x", IN_PLACE, format="fs_b_yx_fsv32", axis=3)
@register_variant("fs_b_yx_fsv32 on b", MISALIGNED, format="fs_b_yx_fsv32", axis=0)
@register_variant("fsv4 with 4 features", IN_PLACE, format="b_fs_yx_fsv4", features=(4, 7))
@register_variant("fsv4 with 8 features", MISALIGNED, format="b_fs_yx_fsv4", features=(8, 4))
@register_variant("two blocks", expect_copy("concat-multi-blocked"), format="bs_fs_yx_bsv16_fsv16")
@register_variant("aligned at run time", IN_PLACE, inputs={"p_input": (2, 32, 2, 2)}, features=(N, 16))
@register_variant("misaligned at run time", MISALIGNED, inputs={"p_input": (2, 20, 2, 2)}, features=(N, 16))
def build_blocked_concat(b, format=FSV16, axis=1, features=(16, 16)):
    batch = "rows" if N in features else 2
    parts = [
        add_producer(b, name, [batch, count, 2, 2], format=format) for name, count in zip("pq", features, strict=True)
    ]
    return [b.concat(parts, axis, name="n")]


@register_variant("lower halo", IN_PLACE, lower=[0, 1, 0, 0])
@register_variant("upper halo", expect_copy("concat-axis-padded"), upper=[0, 1, 0, 0])
def build_concat_of_padded_producer(b, **placement):
    return [add_concat_with_producer(b, add_producer(b, "p", SHAPE, **placement))]


@register_variant("static producer", expect_copy("concat-dyn-mixed"))
def build_concat_of_static_and_dynamic(b):
    return [b.concat([add_producer(b, "p", SHAPE), add_producer(b, "q", [1, N, 2, 2])], 1, name="n")]


@register_variant("features", IN_PLACE, policy=ONEDNN)
@register_variant("spatial axis", expect_copy("concat-onednn-spatial"), policy=ONEDNN, axis=2)
@register_variant("offset of 48 bytes", expect_copy("concat-onednn-misaligned"), policy=ONEDNN, shape=(1, 3, 2, 2))
@register_variant("first of 48 bytes", IN_PLACE, policy=ONEDNN, shape=(1, 3, 2, 2), onednn_part="p")
@register_variant("channels last", expect_copy("concat-onednn-format"), policy=ONEDNN, format="byxf")
@register_variant("batch 2", expect_copy("concat-onednn"), policy=ONEDNN, shape=(2, 4, 2, 2))
@register_variant("without the oneDNN policy", IN_PLACE, shape=(2, 3, 2, 2), axis=2, format="byxf")
def build_concat_of_onednn_producer(b, shape=SHAPE, axis=1, format="bfyx", onednn_part="q"):
    parts = [add_producer(b, name, shape, format=format, onednn=name == onednn_part) for name in "pq"]
    return [b.concat(parts, axis, name="n")]


@register_variant("batch 2", IN_PLACE, policy=ONEDNN)
def build_concat_beside_onednn_consumer(b):
    producer = add_producer(b, "p", [2, 4, 2, 2])
    return [add_concat_with_producer(b, producer), b.softmax(producer, [1], onednn=True)]


@register_variant("tensor", expect_copy("concat-onednn"), policy=ONEDNN)
@register_variant("bias", IN_PLACE, policy=ONEDNN, is_constant=True)
def build_concat_of_fused_sum(b, is_constant=False):
    convolution = b.conv(b.input("x", SHAPE, format="bfyx"), make_weights(4, 4, 1, 1))
    addend = make_weights(1, 4, 1, 1) if is_constant else b.input("other", SHAPE)
    return [add_concat_with_producer(b, b.elementwise("add", convolution, addend), format="bfyx")]
