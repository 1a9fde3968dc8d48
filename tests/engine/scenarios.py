"""Graphs on which OpenVINO's GPU plugin has known verdicts, restated from what its unit tests check.

Each builds a graph and returns its outputs. `expected` maps a node id to fields of its in-place record and output
layout at the run's shapes. `rules` lists rule ids that the verdict must cite, and `mask` the dynamically padded axes.
"""

from dataclasses import dataclass, field

import numpy as np

ANY = None


@dataclass(frozen=True)
class Scenario:
    build: object
    expected: dict
    inputs: dict = field(default_factory=dict)
    expected_values: dict = field(default_factory=dict)
    disabled: tuple = ()
    expected_onednn: dict | None = None
    """The expected fields under `openvino-onednn`, if they differ."""


SCENARIOS = {}


def register_scenario(number, expected, **options):
    def register_builder(build):
        SCENARIOS[f"{number}-{build.__name__.removeprefix('build_')}"] = Scenario(build, expected, **options)

    return register_builder


def expect_view(rule=None, **fields):
    return {"actual": True, "rules": [rule] if rule else [], **fields}


def expect_copy(*rules, **fields):
    return {"actual": False, "rules": rules, **fields}


def assert_nodes_match(nodes, expectations):
    """Compare the nodes of a run record with `expectations`, which maps node ids to expected fields."""
    for node_id, expected in expectations.items():
        node, fields = nodes[node_id], dict(expected)
        [tensor] = node["outputs"]
        mask = np.flatnonzero(tensor["dynamic_padding"]).tolist()
        actual = {**node, **tensor, **(node["in_place"] or {}), "mask": mask}
        for rule in fields.pop("rules", ()):
            rule_ids = [actual["rule"], *(violation["rule"] for violation in actual["objections"])]
            assert rule in rule_ids or f"({rule})" in actual["reason"], (node_id, rule_ids, actual["reason"])
        assert {key: actual[key] for key in fields} == fields, (node_id, actual.get("rule"), actual.get("reason"))


def make_weights(*shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def make_ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def add_sinks(b, *tensors):
    return {f"y{index}": b.reorder(tensor, name=f"sink{index}") for index, tensor in enumerate(tensors)}


def add_permuted_concat(b, first, second):
    parts = [
        b.permute(b.input("a", first), (0, 3, 2, 1), name="p"),
        b.permute(b.input("b", second), (3, 2, 0, 1), name="q"),
    ]
    return {"y": b.permute(b.concat(parts, 2, name="c"), (0, 2, 3, 1))}


CONCAT_WINDOWS = {
    "p": {"buffer": "c", "pad_lower": [0, 0, 0, 0], "pad_upper": [0, 0, 1, 0]},
    "q": {"buffer": "c", "pad_lower": [0, 0, 3, 0], "pad_upper": [0, 0, 0, 0]},
}


@register_scenario(1, {"c": expect_view("concat-in-place", planned="yes", shape=[1, 4, 4, 2]), **CONCAT_WINDOWS})
def build_concat_static(b):
    return add_permuted_concat(b, [1, 2, 3, 4], [1, 2, 4, 1])


@register_scenario(
    2,
    {
        "c": expect_view("concat-in-place", planned="at-run-time"),
        **{node: {**fields, "mask": [2]} for node, fields in CONCAT_WINDOWS.items()},
    },
    inputs={"a": (1, 2, 3, 4), "b": (1, 2, 4, 1)},
)
def build_concat_dynamic(b):
    return add_permuted_concat(b, [ANY] * 4, [ANY] * 4)


def add_reordered_concat(b, shape, axis, **options):
    parts = [
        b.reorder(b.input(x, shape, "f16", format="b_fs_yx_fsv16"), name=name, **options) for x, name in ("ap", "bq")
    ]
    return {"y": b.permute(b.concat(parts, axis, name="c"), (0, 2, 3, 1))}


@register_scenario(
    3,
    {
        "c": expect_view(),
        "p": {"buffer": "c", "pad_upper": [0, 16, 0, 0]},
        "q": {"buffer": "c", "pad_lower": [0, 16, 0, 0]},
    },
)
def build_concat_onednn_batch_1(b):
    return add_reordered_concat(b, [1, 16, 2, 1], 1, onednn=True)


@register_scenario(
    4,
    {"c": expect_view(planned="at-run-time")},
    inputs={"a": (1, 16, 2, 1), "b": (1, 16, 2, 1)},
    expected_onednn={
        "c": expect_copy("concat-onednn", planned="at-run-time", buffer="c"),
        "p": {"buffer": "p"},
        "q": {"buffer": "q"},
    },
)
def build_concat_onednn_batch_2(b):
    return add_reordered_concat(b, [ANY] * 4, 0, onednn=True)


@register_scenario(5, {"c": expect_copy("concat-block-misaligned")})
def build_concat_misaligned(b):
    inputs = [b.input(f"x{n}", [2, n, 57, 57], "f16", format="fs_b_yx_fsv32") for n in (36, 72, 144)]
    parts = [b.resize(x, x.shape, lower=[0, 18, 1, 1] if x is inputs[0] else ()) for x in inputs]
    return add_sinks(b, b.concat(parts, 1, name="c"))


@register_scenario(
    6, {"c": expect_copy("concat-dyn-other-pad", planned="no")}, inputs=dict.fromkeys("abde", (1, 3, 320, 640))
)
def build_concat_padded_on_other_axes(b):
    inputs = [b.input(name, [ANY, 3, ANY, ANY], "f16") for name in "abde"]
    parts = [b.crop(x, [0] * 4, [*x.shape[:3], x.shape[3] // 2], [1, 1, 1, 2]) for x in inputs]
    return add_sinks(b, b.concat(parts, 1, name="c", lower=[0, 0, 1, 1], upper=[0, 0, 1, 1]))


# With constant folding on, shape arithmetic leaves the graph before any in-place rule could see it.
@register_scenario(
    7,
    {"c": expect_copy("concat-shape-subgraph", buffer="c"), "crop": expect_copy("crop-shape-subgraph", buffer="crop")},
    inputs={"x": (1, 32, 3, 5)},
    disabled=("fold-constants",),
)
def build_concat_of_shapes(b):
    x = b.input("x", [1, 32, ANY, ANY])
    shape = b.shape_of(x)
    height, width = (b.elementwise("mul", b.gather(shape, [axis]), 1) for axis in (2, 3))
    target = b.concat([b.crop(shape, [0], [2], name="crop"), width, height], 0, name="c")
    return add_sinks(b, b.reshape(x, target), target)


@register_scenario(
    8, {"crop": expect_view("crop-simple-format", pad_lower=[1, 0, 0, 0], pad_upper=[1, 0, 0, 0], offset=8)}
)
def build_crop_on_batch(b):
    return {"y": b.reorder(b.crop(b.input("x", [3, 2, 2, 2]), [1, 0, 0, 0], [1, 2, 2, 2], name="crop"), "i8")}


@register_scenario(
    9,
    {
        "first": expect_view(pad_lower=[0, 0, 0], pad_upper=[0, 0, 4]),
        "second": expect_view(pad_lower=[0, 0, 4], pad_upper=[0, 0, 0]),
    },
)
def build_crops_static(b):
    projection = b.matmul(b.input("x", [1, 2, 4]), make_weights(4, 8))
    return add_sinks(
        b,
        b.crop(projection, [0, 0, 0], [1, 2, 4], name="first"),
        b.crop(projection, [0, 0, 4], [1, 2, 4], name="second"),
        projection,
    )


@register_scenario(10, {"second": expect_copy("crop-gemm-offset", buffer="second")})
def build_crop_into_gemm(b):
    x = b.input("x", [1, 6, 16, 16], "f16")
    first, second = b.crop(x, [0] * 4, [1, 6, 8, 16]), b.crop(x, [0, 0, 8, 0], [1, 6, 8, 16], name="second")
    return add_sinks(b, b.matmul(b.permute(first, (0, 1, 3, 2)), second))


@register_scenario(
    11,
    {
        "gather": {"launches": 1},
        "reorder_a": expect_view(),
        "reshape_a": expect_view(),
        "crop": expect_view(pad_lower=[1, 0, 0, 0, 0], pad_upper=[1, 0, 0, 0, 0]),
        "reorder_b": expect_copy(launches=1),
    },
)
def build_crop_then_reorder(b):
    x = b.input("x", [3, 6, 2, 2, 2])
    branches = {"a": b.gather(x, [2], name="gather"), "b": b.crop(x, [1, 0, 0, 0, 0], [1, 6, 2, 2, 2], name="crop")}
    flat = {key: b.reorder(branch, shape=[1, 6, 2, 4], name=f"reorder_{key}") for key, branch in branches.items()}
    return add_sinks(
        b, b.matmul(*(b.reshape(branch, [6, 2, 2, 2], name=f"reshape_{key}") for key, branch in flat.items()))
    )


UNPADDED = {"pad_lower": [0] * 4, "pad_upper": [0] * 4}


@register_scenario(
    12, dict.fromkeys(["s.0", "s.1"], expect_copy("crop-static-user", **UNPADDED)), inputs={"x": (1, 128)}
)
def build_static_crop_after_dynamic(b):
    first, second = b.split(b.reshape(b.input("x", [ANY, 128]), [1, 4, 4, 8]), 2, [2, 2], name="s")
    return add_sinks(b, b.matmul(b.elementwise("mul", first, first), b.permute(second, (0, 1, 3, 2))))


@register_scenario(
    13,
    {
        "outer": expect_view("crop-along-feature", pad_upper=[0, 1, 0, 0]),
        "inner": expect_view("crop-along-feature", pad_upper=[0, 2, 0, 0]),
    },
)
def build_crop_of_crop(b):
    outer = b.crop(b.input("x", [5, 6, 1, 1]), [0] * 4, [5, 5, 1, 1], name="outer")
    return add_sinks(b, b.crop(outer, [0] * 4, [5, 4, 1, 1], name="inner"))


@register_scenario(
    14,
    {"crop": expect_view(pad_lower=[0, 0, 0, 1], pad_upper=[0, 0, 0, 1])},
    inputs={"x": make_ramp(3, 2, 1, 3)},
    expected_values={"y0": [2, 5, 8, 11, 14, 17]},
)
def build_crop_on_x(b):
    return add_sinks(b, b.crop(b.input("x", [3, 2, 1, 3]), [0, 0, 0, 1], [3, 2, 1, 1], name="crop"))


SIGNED = {"x": np.array([-1, 2, -3, 4], np.float32).reshape(1, 4, 1, 1)}
OUTPUT_CROPS = dict.fromkeys(["s.0", "s.1"], expect_copy("crop-is-output", launches=1))


@register_scenario(15, OUTPUT_CROPS, inputs=SIGNED, expected_values={"p": [-1, 2], "q": [-3, 4]})
def build_split_to_outputs(b):
    return dict(zip("pq", b.split(b.input("x", [(1, 10), 4, 1, 1]), 1, 2, name="s"), strict=True))


@register_scenario(16, OUTPUT_CROPS, inputs=SIGNED, expected_values={"p": [-1, 2, -3], "q": [4]})
def build_variadic_split_to_outputs(b):
    return dict(zip("pq", b.split(b.input("x", [(1, 10), 4, 1, 1]), 1, [3, 1], name="s"), strict=True))


@register_scenario(
    17,
    {**OUTPUT_CROPS, "x": {"strides": [12544, 3136, 14, 1], "offset": 904, "mask": [2]}},
    inputs={"x": (1, 4, 128, 4)},
)
def build_split_of_padded_input(b):
    x = b.input("x", [ANY, 4, 128, 4], lower=[0, 0, 64, 8], upper=[0, 0, 32, 2], dynamic_padding=[2])
    return dict(zip("pq", b.split(x, 2, [64, 64], name="s"), strict=True))


@register_scenario(18, dict.fromkeys(["crop20", "crop32"], expect_copy("crop-blocked-format")))
def build_crop_of_blocked_formats(b):
    formats = {20: "b_fs_yx_fsv16", 32: "bs_fs_yx_bsv16_fsv16"}
    inputs = {n: b.input(f"x{n}", [3, n, 2, 2], "f16", format=format) for n, format in formats.items()}
    return add_sinks(b, *(b.crop(x, [1, 0, 0, 0], [1, n, 2, 2], name=f"crop{n}") for n, x in inputs.items()))


def add_projected_split(b, lengths=(2, 6), axis=2, shape=(ANY, ANY, 4)):
    return b.split(b.matmul(b.input("x", shape), make_weights(4, 8)), axis, lengths, name="s")


ONE_BY_TWO = {"x": (1, 2, 4)}


@register_scenario(
    19,
    {
        "s.0": expect_view(planned="at-run-time"),
        "s.1": expect_view("crop-dyn-deferred", pad_lower=[0, 0, 2], mask=[2]),
        "r": expect_view("prop-tail-split", shape=[1, 2, 3, 2], pad_lower=[0, 0, 1, 0], mask=[2]),
    },
    inputs=ONE_BY_TWO,
)
def build_split_then_reshape(b):
    first, second = add_projected_split(b)
    return add_sinks(b, first, b.reshape(second, [0, 0, 3, 2], name="r"))


@register_scenario(
    20,
    {"s.1": expect_view(), "r": expect_view("prop-axes-ok", shape=[1, 1, 2, 6], pad_lower=[0, 0, 0, 2], mask=[3])},
    inputs=ONE_BY_TWO,
)
def build_split_then_unsqueeze(b):
    first, second = add_projected_split(b)
    return add_sinks(b, first, b.unsqueeze(second, [1], name="r"))


@register_scenario(21, {"s.1": expect_copy("prop-mvn-user"), "r": expect_view("reshape-dense")}, inputs=ONE_BY_TWO)
def build_split_then_normalize(b):
    first, second = add_projected_split(b)
    return add_sinks(b, first, b.normalize(b.reshape(second, [0, 0, 3, 2], name="r"), [2, 3], scales=False))


@register_scenario(
    22, dict.fromkeys(["s.0", "s.1"], expect_copy("crop-runtime-lengths")), inputs={**ONE_BY_TWO, "like": (2, 6)}
)
def build_split_by_run_time_lengths(b):
    first, second = add_projected_split(b, b.shape_of(b.input("like", [ANY, ANY])))
    return add_sinks(b, first, b.reshape(second, [0, 0, 3, 2]))


@register_scenario(
    23, {"s.1": expect_copy("crop-yields-to-reshape", "prop-squeeze-crop-axis")}, inputs={"x": (2, 2, 4)}
)
def build_split_then_squeeze_of_that_axis(b):
    first, second = add_projected_split(b, (1, 1), 0, (2, ANY, 4))
    return add_sinks(b, first, b.elementwise("mul", b.squeeze(second, [0]), 2))


def add_reshaped_parts(b, shape, axis, pattern, dtype="f32"):
    parts = b.split(b.input("x", shape, dtype), axis, [1] * shape[axis], name="s")
    return [b.reshape(part, pattern, name=f"r{index}") for index, part in enumerate(parts)]


@register_scenario(
    24,
    {f"s.{index}": expect_view() for index in range(3)}
    | {
        f"r{index}": expect_view("prop-batch-absorbed", shape=[2, 2, 4], pad_lower=[2 * index, 0, 0])
        for index in range(3)
    },
    inputs={"x": make_ramp(3, 2, 2, 4) - 1},
    expected_values={f"y{index}": range(16 * index, 16 * index + 16) for index in range(3)},
)
def build_batch_split_absorbed(b):
    return add_sinks(b, *add_reshaped_parts(b, [3, ANY, 2, 4], 0, [-1, 2, 4]))


@register_scenario(
    25,
    dict.fromkeys(["s.0", "s.1"], expect_copy("prop-batch-kept")),
    inputs={"x": make_ramp(2, 4, 3, 5) - 1},
    expected_values={f"y{index}": range(60 * index, 60 * index + 60) for index in range(2)},
)
def build_batch_split_preserved(b):
    return add_sinks(b, *add_reshaped_parts(b, [2, ANY, 3, 5], 0, [1, -1, 15]))


@register_scenario(
    26,
    {"s.0": expect_copy("prop-axis-dropped"), "s.1": expect_view(), "kept": expect_view("prop-tail-split")},
    inputs={"x": (2, 3, 4)},
)
def build_last_axis_split_collapsed(b):
    first, second, *rest = b.split(b.input("x", [ANY, ANY, 4]), 2, [1] * 4, name="s")
    return add_sinks(b, b.reshape(first, [0, 0]), b.reshape(second, [0, 0, 1], name="kept"), *rest)


@register_scenario(
    27,
    dict.fromkeys(["s.0", "s.1"], expect_copy("crop-reshape-indivisible")) | {"s.2": expect_view(pad_lower=[0, 0, 12])},
    inputs={"x": (1, 2, 13)},
)
def build_indivisible_padding(b):
    first, second, third = b.split(b.elementwise("identity", b.input("x", [ANY, 2, 13])), 2, [8, 4, 1], name="s")
    return add_sinks(b, b.reshape(first, [0, 0, 4, 2]), b.reshape(second, [0, 0, 2, 2]), third)


@register_scenario(
    28,
    {f"s.{index}": expect_view() for index in range(3)}
    | {
        f"r{index}": expect_view(
            "prop-axis1-squeeze",
            mask=[1],
            pad_lower=[0, 4 * index, 0],
            pad_upper=[0, 8 - 4 * index, 0],
            strides=[96, 8, 1],
            offset=32 * index,
        )
        for index in range(3)
    },
    inputs={"x": (32, 3, 4, 8)},
)
def build_feature_split_squeezed(b):
    return {
        f"y{index}": b.elementwise("mul", part, 2)
        for index, part in enumerate(add_reshaped_parts(b, [ANY, 3, 4, 8], 1, [-1, 4, 8], "f16"))
    }


@register_scenario(29, {"r": expect_view("reshape-dense"), "sink0": {"shape": [2, 2]}}, inputs={"x": (1, 2, 4)})
def build_static_after_dynamic_reshape(b):
    flat = b.reshape(b.permute(b.input("x", [1, 2, ANY]), (0, 2, 1)), [2, 4], name="r")
    return add_sinks(b, b.matmul(flat, make_weights(2, 4).T))


@register_scenario(30, {"r": expect_copy("reshape-padded", "outer-feature-pad")})
def build_reshape_of_feature_padding(b):
    padded = b.elementwise("relu", b.input("x", [2, 24, 1, 1], "f16"), upper=[0, 8, 0, 0])
    return add_sinks(b, b.reshape(padded, [2, 6, 1, 4], name="r"))


@register_scenario(
    31, dict.fromkeys(["reorder", "permute"], expect_view("reorder-undone-by-permute", launches=0, buffer="x"))
)
def build_reorder_and_permute_cancel(b):
    planar = b.reorder(b.input("x", [1, 2, 3, 5], "f16", format="byfx"), name="reorder")
    return {"y": b.permute(planar, (0, 2, 1, 3), name="permute")}


@register_scenario(
    32, {"r": expect_view("reshape-dense", format="bfyx", shape=[12, 3])}, inputs={"x": (3, 3, 2, 2, 1, 1)}
)
def build_reshape_of_rank_6(b):
    return add_sinks(b, b.reshape(b.input("x", [ANY] * 6), [-1, 3], name="r"))


@register_scenario(
    33,
    {"r": expect_copy(offset=1025, strides=[1024, 64, 16, 1], pad_lower=[1, 0, 0, 1], pad_upper=[0, 2, 3, 0])},
    inputs={"x": make_ramp(2, 5, 3, 7)},
    expected_values={"y": range(1, 211)},
)
def build_reshape_into_padding(b):
    return {
        "y": b.reshape(b.input("x", [2, 5, 3, 7]), [1, 14, 1, 15], name="r", lower=[1, 0, 0, 1], upper=[0, 2, 3, 0])
    }


def register_tiling_scenario(number, format, shape, sizes, repeats):
    data = make_ramp(*shape)

    @register_scenario(
        number,
        {"t": {"format": format, "shape": sizes}},
        inputs={"x": data},
        expected_values={"y": np.tile(data, repeats).ravel()},
    )
    def build_tile(b):
        return {"y": b.tile_to(b.input("x", shape, format=format), sizes, name="t")}


register_tiling_scenario(42, "yxfb", [1, 1, 2, 3], [1, 2, 2, 9], (1, 2, 1, 3))
register_tiling_scenario(43, "bfyx", [4, 2, 2, 2], [8, 2, 6, 4], (2, 1, 3, 2))
register_tiling_scenario(44, "bfyx", [2, 1, 1, 5], [2, 13, 11, 5], (1, 13, 11, 1))
