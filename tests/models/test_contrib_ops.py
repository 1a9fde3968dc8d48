"""Attention ops and the ops of `com.microsoft`, against ONNX Runtime's CPU kernels and schemas."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from models import attention_cases, contrib_cases, exported_cases
from models.attention_cases import NORM_WEIGHTS, PARTLY_SPECIFIED_GQA_CASES, ROTARY, make_gqa_case
from models.model_factories import ModelRunner, build_single_op_model, generate_floats, run_onnxruntime
from stridescope.errors import InputError, ModelError
from stridescope.importers.onnx.ops import CONVERTERS
from stridescope.ops.host import HostCall
from stridescope.ops.products import Attention
from support import assert_outputs_equal, import_onnxruntime

ATTENTION_CASES = attention_cases.GQA_CASES | attention_cases.ATTENTION_CASES | attention_cases.STANDARD_CASES
CASES = ATTENTION_CASES | contrib_cases.FUSED_CASES | contrib_cases.QUANTIZED_CASES
REJECTED_CASES = attention_cases.REJECTED_ATTENTION_CASES | contrib_cases.REJECTED_CASES
NORMALIZED_GQA_CASE = make_gqa_case(3, [5], 2, qk_norm_epsilon=0.5, k_norm_epsilon=2.0, **NORM_WEIGHTS, **ROTARY)
BIFURCATION_CASES = [
    contrib_cases.make_case(
        "BifurcationDetector", map(np.int64, ([1, 5, 3, 1, 5, 4], *inputs)), 2, min_ngram_size=low, max_ngram_size=high
    )
    for low, high in ((1, 1), (2, 4))
    for inputs in (([3, 1, 5], 0), ([9], [0]), ([2], 2, [3, 1, 4, 4, 8]), ([2], 4, [5, 4, 3]))
]


def run_case(case, input_mode="runtime", device_kind="reference"):
    """Return Stridescope's outputs and ONNX Runtime's."""
    expected = run_onnxruntime(*case.build_model("runtime"))
    model, feed = case.build_model(input_mode)
    runner = ModelRunner(model, device_kind)
    outputs = runner.run(**feed)
    assert not runner.plan.graph.find_nodes(HostCall)
    return outputs, expected


def list_case_parameters():
    """The default suite runs each case in the input mode that is closest to exported models."""
    for name in CASES:
        default_mode = "dynamic" if name in ATTENTION_CASES else "constant"
        for input_mode in ("constant", "runtime", "dynamic"):
            yield pytest.param(name, input_mode, marks=() if input_mode == default_mode else pytest.mark.slow)


@pytest.mark.parametrize(("name", "input_mode"), list(list_case_parameters()))
def test_matches_onnxruntime(name, input_mode):
    assert_outputs_equal(*run_case(CASES[name], input_mode))


@pytest.mark.slow
@pytest.mark.parametrize("device_kind", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "name",
    [
        "gqa ragged decoding",
        "gqa windowed cache with bias",
        "gqa 4-bit PER_CHANNEL cache in decoding",
        "self-attention with fully masked rows",
        "standard with a fully masked row",
    ],
)
def test_kernels_match_onnxruntime(name, device_kind):
    assert_outputs_equal(*run_case(CASES[name], "runtime", device_kind))


@pytest.mark.parametrize(
    "name", ["gqa ragged decoding", "gqa head sink", "partial rotary", "standard with a cache", "skip norm"]
)
def test_f16_model_matches_f32_result(name):
    def convert_inputs(case, source, target):
        inputs = [x.astype(target) if x is not None and x.dtype == source else x for x in case.inputs]
        return replace(case, inputs=inputs)

    half_case = convert_inputs(CASES[name], np.float32, np.float16)
    outputs, half_expected = run_case(half_case)
    expected = run_onnxruntime(*convert_inputs(half_case, np.float16, np.float32).build_model("runtime"))
    assert_outputs_equal(outputs, {key: x.astype(half_expected[key].dtype) for key, x in expected.items()})


def sample_gqa_case(seed):
    random = np.random.default_rng(seed)
    row_count, past_length, window_size = random.integers([1, 0, 1], [6, 9, 5]).tolist()
    total_length, has_chunks, is_windowed = past_length + row_count, *(random.random(2) < 0.4)
    batch_size = 1 if row_count > 1 and past_length and not has_chunks else 3
    is_ragged = (row_count == 1 or has_chunks or not (past_length or is_windowed)) and batch_size > 1
    lengths = [total_length, *random.integers(1 if is_ragged else total_length, total_length + 1, batch_size - 1)]
    optional = [
        ROTARY | {"rotary_interleaved": seed % 2},
        {"position_ids": random.integers(0, 9, (batch_size, row_count))},
        {"attention_bias": generate_floats(batch_size, 4, row_count, total_length)},
        {"head_sink": generate_floats(4)},
        {"softcap": 2.0},
        {"local_window_size": window_size} if has_chunks or is_windowed or seed % 3 else {"causal": 0},
    ]
    options = {key: value for group in optional if random.random() < 0.5 for key, value in group.items()}
    if has_chunks:
        options["query_seqlens"] = random.integers(0, np.minimum(lengths, row_count) + 1).astype(np.int32)
    if is_windowed:
        options |= {"sliding_window_cache": 1, "local_window_size": window_size}
        cache_length = window_size + seed % 4
    else:
        cache_length = total_length + row_count if has_chunks or seed % 2 else past_length
    return make_gqa_case(row_count, lengths, cache_length, is_packed=random.random() < 0.3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_random_gqa_matches_onnxruntime(seed):
    assert_specified_rows_match(sample_gqa_case(seed), "dynamic" if seed % 5 == 0 else "runtime")


@pytest.mark.parametrize("name", PARTLY_SPECIFIED_GQA_CASES)
def test_gqa_matches_onnxruntime_in_specified_rows(name):
    assert_specified_rows_match(PARTLY_SPECIFIED_GQA_CASES[name], "dynamic")


def assert_specified_rows_match(case, input_mode):
    outputs, expected = run_case(case, input_mode)
    lengths, query_lengths, capacity = case.inputs[5] + 1, case.inputs[16], case.inputs[3].shape[2]
    if case.attributes.get("sliding_window_cache"):
        block_size = capacity - case.attributes["local_window_size"] + 1
        lengths = lengths - block_size * -(-np.maximum(lengths - capacity, 0) // block_size)
    for results in (outputs, expected):
        for index, length in enumerate(lengths):
            results["y1"][index, :, length:] = results["y2"][index, :, length:] = 0
            if query_lengths is not None:
                results["y0"][index, query_lengths[index] :] = 0
    assert_outputs_equal(outputs, expected)


def test_gqa_normalizes_heads_before_rotation():
    """ONNX Runtime's CPU kernel lacks the norm weights, so it gets normalized operands instead."""
    inputs = list(NORMALIZED_GQA_CASE.inputs[:14])
    for index, (weight, epsilon) in enumerate(zip(NORM_WEIGHTS.values(), (0.5, 2.0), strict=True)):
        heads = inputs[index].reshape(-1, weight.size)
        normalized = heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * weight
        inputs[index] = normalized.reshape(inputs[index].shape)
    expected = run_onnxruntime(*replace(NORMALIZED_GQA_CASE, inputs=inputs).build_model("runtime"))
    model, feed = NORMALIZED_GQA_CASE.build_model("runtime")
    assert_outputs_equal(ModelRunner(model, "reference").run(**feed), expected)


def test_gqa_ignores_nan_in_unused_cache_rows():
    case = make_gqa_case(1, [3], 6)
    for cache in case.inputs[3:5]:
        cache[:, :, 2:] = np.nan
    outputs, expected = run_case(case)
    assert np.isfinite(outputs["y0"]).all()
    assert_outputs_equal(outputs, expected)


@pytest.mark.parametrize(
    "name",
    [
        "gqa ragged decoding",
        "multi-head with a rank-3 mask",
        "standard with a cache",
        "standard rank 4 with head counts",
    ],
)
def test_attention_is_fused(name):
    model, feed = CASES[name].build_model("runtime")
    plan = ModelRunner(model, "reference").compiler.get_plan({key: x.shape for key, x in feed.items()}, feed)
    assert plan.graph.find_nodes(Attention)


@pytest.mark.parametrize("name", REJECTED_CASES)
def test_unsupported_form_is_rejected_by_name(name):
    model, feed = REJECTED_CASES[name].build_model("runtime")
    with pytest.raises(ModelError, match=name.partition(": ")[2]):
        ModelRunner(model, "reference").run(**feed)


def find_uncovered_parameters(schema, cases):
    """Return the schema's attributes that no case sets to a non-default value, and its unused inputs and outputs."""
    uncovered = []
    for name, attribute in schema.attributes.items():
        default = onnx.AttributeProto.FromString(attribute._default_value)
        values = [onnx.helper.make_attribute(name, case.attributes[name]) for case in cases if name in case.attributes]
        get_value = onnx.helper.get_attribute_value
        if all(default.type and get_value(value) == get_value(default) for value in values):
            uncovered.append(name)
    inputs = {index for case in cases for index, x in enumerate(case.inputs) if x is not None}
    outputs = {index for case in cases for index, name in enumerate(case.output_names) if name}
    for parameters, covered in ((schema.inputs, inputs), (schema.outputs, outputs)):
        uncovered += [parameter.name for index, parameter in enumerate(parameters) if index not in covered]
    return uncovered


@pytest.mark.parametrize("case", BIFURCATION_CASES)
def test_bifurcation_detector_matches_onnxruntime(case):
    model, feed = case.build_model("runtime")
    assert_outputs_equal(ModelRunner(model, "reference").run(**feed), run_onnxruntime(model, feed))


QUANTIZED_ROTARY_CASE = attention_cases.make_quantized_attention_case(do_rotary=1)


def test_quantized_attention_rotates_as_float_attention_does():
    x, weights, bias, x_scale, weight_scale = QUANTIZED_ROTARY_CASE.inputs
    float_case = replace(QUANTIZED_ROTARY_CASE, op_type="Attention", inputs=[x * x_scale, weights * weight_scale, bias])
    models = (case.build_model("runtime") for case in (QUANTIZED_ROTARY_CASE, float_case))
    assert_outputs_equal(*(ModelRunner(model, "reference").run(**feed) for model, feed in models))


def test_cases_cover_onnxruntime_schemas():
    schemas = import_onnxruntime().capi._pybind_state.get_all_operator_schema()
    cases = [*CASES.values(), *REJECTED_CASES.values(), *PARTLY_SPECIFIED_GQA_CASES.values(), NORMALIZED_GQA_CASE]
    cases += [*BIFURCATION_CASES, QUANTIZED_ROTARY_CASE]
    cases += exported_cases.iterate_contrib_cases()
    titles = {title for title in CONVERTERS if title.rpartition(".")[0] == "com.microsoft"}
    titles |= {".Attention", ".RotaryEmbedding", ".SimplifiedLayerNormalization"}
    uncovered = {title: ["schema"] for title in titles}
    for schema in sorted(schemas, key=lambda schema: schema.since_version):
        if (title := f"{schema.domain}.{schema.name}") in titles:
            op_cases = [case for case in cases if (case.domain, case.op_type) == (schema.domain, schema.name)]
            uncovered[title] = find_uncovered_parameters(schema, op_cases)
    assert {title: names for title, names in uncovered.items() if names} == {}


def test_invalid_cache_is_reported_before_total_length_is_read():
    """The unmet requirement mentions the cache's new length, which depends on a value that is not read yet."""
    case = make_gqa_case(1, [4], 3)
    case.inputs[3] = generate_floats(1, 2, 3, 8)
    model, feed = case.build_model("dynamic")
    with pytest.raises(InputError, match="does not fit node groupqueryattention_0"):
        ModelRunner(model, "reference").run(**feed)


@pytest.mark.parametrize(("rotary_size", "past_length"), [(64, 0), (32, 5)])
def test_rotary_attention_equals_its_unfused_form(rotary_size, past_length):
    """ONNX Runtime has the fused form only for CUDA, so its CPU kernels compute the steps."""
    x, weights, past = generate_floats(1, 3, 8), generate_floats(8, 384) / 3, generate_floats(2, 1, 2, past_length, 64)
    attributes = {"num_heads": 2, "rotary_embedding_dim": rotary_size}
    model, inputs = build_single_op_model(
        "com.microsoft.Attention", [x, weights, np.zeros(384, "f4"), None, past], 2, do_rotary=1, **attributes
    )
    angles = np.float32(np.arange(8)[:, None] / 1e4 ** (np.arange(0, rotary_size, 2) / rotary_size))
    rotary_inputs = [np.int64([past_length]), np.cos(angles), np.sin(angles)]
    *unrotated, values = np.split(x @ weights, 3, -1)
    queries, keys = (
        run_onnxruntime(*build_single_op_model("com.microsoft.RotaryEmbedding", [rows, *rotary_inputs], **attributes))
        for rows in unrotated
    )
    operands = [queries["y0"], keys["y0"], values, None, None, None, *past]
    expected = run_onnxruntime(*build_single_op_model("com.microsoft.MultiHeadAttention", operands, 3, num_heads=2))
    outputs = ModelRunner(model, "reference").run(**inputs)
    assert_outputs_equal(outputs, {"y0": expected["y0"], "y1": np.stack([expected["y1"], expected["y2"]])})
