"""Rule scenarios for crops and strided slices."""

import numpy as np

from engine.rule_scenarios import FSV16, ONEDNN, N, add_consumer, add_producer, register_variant
from engine.scenarios import expect_copy, expect_view, make_weights
from stridescope.ops.movement import Crop
from stridescope.ops.rows import Normalize

DEFERRED = expect_view("crop-dyn-deferred", planned="at-run-time")


def crop_axis(b, x, axis, start, size, name="n", **placement):
    starts = [start * (index == axis) for index in range(len(x.shape))]
    return b.crop(x, starts, [*x.shape[:axis], size, *x.shape[axis + 1 :]], name=name, **placement)


@register_variant("static consumer", expect_copy("crop-static-user"))
@register_variant("dynamic consumer", DEFERRED, has_dynamic_consumer=True)
@register_variant(
    "dynamic tensor further up", expect_view("crop-along-feature", planned="yes"), has_static_producer=True
)
def build_static_crop_after_dynamic_node(b, has_dynamic_consumer=False, has_static_producer=False):
    x = b.input("x", [N, 8, 2, 2])
    total = b.reduce(x, "sum", [0])
    crop = crop_axis(b, b.softmax(total, [1]) if has_static_producer else total, 1, 4, 4)
    return [b.elementwise("max", crop, b.input("other", [N, 4, 2, 2])) if has_dynamic_consumer else crop]


@register_variant("static activation", expect_copy("crop-fused-ops"))
@register_variant("dynamic activation", expect_copy("crop-fused-ops"), batch=N)
@register_variant("activation with oneDNN", expect_copy("crop-fused-ops"), policy=ONEDNN)
@register_variant("tanh with oneDNN", expect_view(), policy=ONEDNN, function="tanh")
@register_variant("parametric activation", expect_copy("crop-fused-ops"), function="clip", operands=(0, 6))
@register_variant(
    "activation merged with its consumer", expect_copy("crop-fused-ops"), has_consumer=True, is_output=True
)
@register_variant("eltwise", expect_view(), function="add", operands=(1,))
@register_variant("activation is the output", expect_view(), is_output=True)
def build_crop_with_elementwise_consumer(b, batch=1, function="relu", operands=(), has_consumer=False, is_output=False):
    result = b.elementwise(function, crop_axis(b, b.input("x", [batch, 8, 2, 2]), 1, 4, 4), *operands)
    result = add_consumer(b, result) if has_consumer else result
    return {"y": result} if is_output else [result]


@register_variant("static input padding", expect_copy("dynamic-needs-plain"), upper=[0, 2, 0, 0])
@register_variant("channels last", expect_copy("dynamic-needs-plain"), format="byxf")
@register_variant("plain", DEFERRED)
def build_dynamic_crop(b, **placement):
    return [crop_axis(b, add_producer(b, "p", [N, 8, 2, 2], **placement), 1, 4, 4)]


@register_variant("constant", expect_copy("crop-constant"), disabled=("fold-constants",))
def build_crop_of_constant(b):
    return [b.elementwise("add", crop_axis(b, b.constant(make_weights(2, 8)), 1, 4, 4), b.input("x", [2, 4]))]


@register_variant("inner concat", expect_copy("crop-concat-user"))
@register_variant("output concat", expect_view(), is_output=True)
def build_crop_into_concat(b, is_output=False):
    x = b.input("x", [1, 8, 2, 2])
    concat = b.concat([crop_axis(b, x, 1, 4, 4), x], 1)
    return {"y": concat} if is_output else [concat]


@register_variant("last axis at rank 4", expect_copy("crop-mvn-user"))
@register_variant("last axis at rank 4, y is 1", expect_view(), shape=(2, 8, 1, 4))
@register_variant("last axis at rank 3", expect_view(), shape=(2, 8, 4), axes=(2,))
@register_variant("both spatial axes", expect_view(), axes=(2, 3))
@register_variant("RMS normalization", expect_view(), centers=False)
def build_crop_into_normalization(b, shape=(2, 8, 3, 4), axes=(3,), centers=True):
    return [b.add(Normalize(axes, 1e-5, centers), crop_axis(b, b.input("x", shape), 1, 4, 4))]


@register_variant("upper feature padding", expect_copy("crop-gemm-offset"), axis=1)
@register_variant("upper x padding", expect_copy("crop-gemm-offset"), axis=3)
@register_variant("batch padding", expect_view(), axis=0, start=2)
@register_variant("z padding at rank 5", expect_view(), axis=2, start=2, rank=5)
@register_variant("y padding at rank 5", expect_copy("crop-gemm-offset"), axis=3, rank=5)
@register_variant("fully connected", expect_view(), axis=1, has_weights=True)
@register_variant("oneDNN", expect_copy("crop-onednn-user"), policy=ONEDNN, axis=0)
@register_variant("dynamic gemm", expect_copy("crop-dyn-conv-gemm"), axis=0, features=N)
@register_variant("dynamic fully connected", DEFERRED, axis=0, features=N, has_weights=True)
def build_crop_into_matmul(b, axis, start=0, rank=4, features=4, has_weights=False):
    crop = crop_axis(b, b.input("x", [4, features, *[4] * (rank - 2)]), axis, start, 2)
    shape = [crop.shape[-1], 3]
    return [b.matmul(crop, make_weights(*shape) if has_weights else b.input("other", shape))]


@register_variant("dynamic", expect_copy("crop-dyn-conv-gemm"), batch=N)
@register_variant("static", expect_view(), batch=1)
@register_variant("halo", expect_copy("crop-own-padding"), batch=1, pad=1)
def build_crop_into_convolution(b, batch, pad=0):
    return [b.conv(crop_axis(b, b.input("x", [batch, 8, 3, 3]), 1, 4, 4), make_weights(2, 4, 3, 3), pad=pad)]


@register_variant("second consumer", expect_copy("crop-reshape-not-sole"), has_second_consumer=True)
@register_variant("sole consumer", DEFERRED)
@register_variant("static", expect_copy("crop-yields-to-reshape"), batch=2)
@register_variant(
    "static, reshape hosts an activation",
    expect_view(),
    {"r": expect_copy("reshape-fused-ops")},
    batch=2,
    function="relu",
)
def build_crop_into_reshape(b, batch=N, has_second_consumer=False, function=None):
    crop = crop_axis(b, b.input("x", [batch, 8]), 1, 4, 4)
    reshape = b.reshape(crop, [0, 2, 2], name="r")
    result = b.elementwise(function, reshape) if function else reshape
    return [result, crop] if has_second_consumer else [result]


@register_variant("variadic", {}, {"s.1": expect_copy("crop-variadic-chain"), "n": DEFERRED}, parts=[4, 4])
@register_variant(
    "equal parts", expect_view(pad_lower=[0, 5, 0, 0], pad_upper=[0, 1, 0, 0]), {"s.1": DEFERRED}, parts=2
)
@register_variant("static variadic", expect_view(pad_lower=[0, 5, 0, 0]), {"s.1": expect_view()}, parts=[4, 4], batch=2)
def build_split_into_crop(b, parts, batch=N):
    first, second = b.split(b.input("x", [batch, 8, 2, 2]), 1, parts, name="s")
    return [first, crop_axis(b, second, 1, 1, 2)]


@register_variant(
    "variadic",
    {},
    {"s.1": expect_copy("crop-runtime-lengths")},
    inputs={"axis": np.int64([1]).reshape(())},
    parts=[2, 2],
)
@register_variant("equal parts", {}, {"s.1": DEFERRED}, inputs={"axis": np.int64([1]).reshape(())}, parts=2)
def build_split_on_run_time_axis(b, parts):
    return b.split(b.input("x", [4, 4]), b.input("axis", [], "i64"), parts, name="s")


@register_variant("padded on y", expect_copy("crop-input-padded"), upper=[0, 0, 1, 0])
@register_variant("padded on f", expect_view("crop-along-feature", pad_upper=[0, 2, 0, 0]), upper=[0, 2, 0, 0])
@register_variant("padded on f at rank 5", expect_copy("crop-blocked-format"), rank=5, upper=[0, 2, 0, 0, 0])
@register_variant("unpadded at rank 5", expect_view("crop-simple-format"), rank=5)
@register_variant("channels last", expect_view("crop-simple-format"), format="byxf")
def build_feature_crop(b, rank=4, **placement):
    return [add_consumer(b, crop_axis(b, add_producer(b, "p", [2, 8, *[2] * (rank - 2)], **placement), 1, 4, 4))]


@register_variant("misaligned", expect_copy("crop-block-misaligned"), start=8)
@register_variant("aligned", expect_view(), start=16)
@register_variant(
    "misaligned at run time", expect_copy("crop-block-misaligned"), inputs={"x": (1, 40, 2, 2)}, start=16, features=N
)
@register_variant("aligned at run time", DEFERRED, inputs={"x": (1, 48, 2, 2)}, start=16, features=N)
def build_crop_into_blocked_consumer(b, start, features=32):
    crop = crop_axis(b, b.input("x", ["rows" if features == N else 1, features, 2, 2]), 1, start, 16)
    return {"y": add_consumer(b, b.reorder(crop, format=FSV16, lower=[0, 0, 1, 1]))}


@register_variant(
    "remainder",
    expect_copy("crop-reshape-indivisible", planned="at-run-time"),
    {"r": expect_view()},
    inputs={"x": (2, 13)},
)
@register_variant("no remainder", DEFERRED, {"r": expect_view(pad_upper=[0, 3, 0], mask=[1])}, inputs={"x": (2, 14)})
def build_crop_of_dynamic_length(b):
    return [b.reshape(crop_axis(b, b.input("x", [N, "length"]), 1, 0, 8), [0, 4, 2], name="r")]


@register_variant("gemm", expect_copy("crop-feature-reshape-dense-user"), consumer="gemm")
@register_variant("attention", expect_copy("crop-feature-reshape-dense-user"), consumer="attention")
@register_variant(
    "fully connected", DEFERRED, {"r": expect_view(pad_lower=[0, 0, 2, 0], pad_upper=[0, 0, 2, 0], mask=[2])}
)
@register_variant(
    "gemm after a crop on y", DEFERRED, {"r": expect_view("prop-tail-split")}, consumer="gemm", shape=(1, N, 24)
)
@register_variant(
    "attention after a crop on y",
    DEFERRED,
    {"r": expect_view("prop-tail-split")},
    consumer="attention",
    shape=(1, N, 24),
)
def build_packed_heads(b, consumer="fully connected", shape=(N, 24)):
    heads = b.reshape(crop_axis(b, b.input("x", shape), len(shape) - 1, 8, 8), [1, -1, 2, 4], name="r")
    if consumer == "attention":
        return [b.attention(heads, b.input("keys", [1, N, 4, 3]), b.input("values", [1, N, 3, 4]))]
    return [b.matmul(heads, b.input("other", [4, 3]) if consumer == "gemm" else make_weights(4, 3))]


@register_variant("static model", expect_view("crop-along-feature"))
@register_variant("dynamic tensor elsewhere", expect_copy("crop-is-strided-slice"), other_size=N)
@register_variant("step of 2", expect_copy("crop-is-strided-slice"), step=2)
def build_static_slice(b, other_size=2, step=1):
    part = b.add(Crop((0, 1), (2, 3), (1, step), 1, "slice"), b.input("x", [2, 8]), name="n")
    return [part, b.input("other", [other_size])]


@register_variant("whole input", expect_view("skip-strided-slice", planned="at-run-time"))
@register_variant("constant end on a dynamic axis", expect_copy("crop-is-strided-slice", planned="no"), end=2)
@register_variant("run-time end", expect_view("skip-strided-slice", planned="at-run-time"), end=2, is_constant=False)
@register_variant("fused activation", expect_copy("crop-fused-ops"), function="relu")
def build_dynamic_slice(b, end=None, is_constant=True, function=None):
    x = b.input("x", [(2, None), 8])
    part = b.add(Crop((0, 0), (end or x.shape[0], 8), (1, 1), 0, "slice", is_constant), x, name="n")
    return [b.elementwise(function, part) if function else b.elementwise("max", part, b.input("other", [N, 8]))]
