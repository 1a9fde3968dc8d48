"""Single-node test cases for the attention ops and rotary embeddings of ONNX and of ONNX Runtime's domain."""
# ruff: noqa: E501

import numpy as np

from models.contrib_cases import F32, I8, I32, U8, NodeCase, make_case, sample_bytes, sample_scales
from models.model_factories import generate_floats, generate_integers

HEAD_SIZE = 16
GQA_OPTIONAL_INPUTS = (
    "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight",
    "k_norm_weight", "query_seqlens",
)  # fmt: skip
LOWEST = float(np.finfo(F32).min)


def make_gqa_case(row_count, lengths, cache_length=None, total_length=None, key_count=None, is_packed=False, **options):
    """`lengths` are the total lengths of the batch entries. `options` are optional inputs and attributes by name."""
    batch_size, key_count = len(lengths), row_count if key_count is None else key_count
    head_size = options.pop("head_size", HEAD_SIZE)
    key, value = generate_floats(2, batch_size, key_count, 2 * head_size)
    operands = [generate_floats(batch_size, row_count, 4 * head_size), key, value]
    if is_packed:
        operands = [np.concatenate(operands, -1), None, None]
    cache = [None] * 2 if cache_length is None else generate_floats(2, batch_size, 2, cache_length, head_size)
    inputs = [*operands, *cache, I32(lengths) - 1, I32(total_length or max(lengths))]
    inputs += [options.pop(name, None) for name in GQA_OPTIONAL_INPUTS]
    return make_case("GroupQueryAttention", inputs, 3 + bool(options.get("qk_output")), num_heads=4, kv_num_heads=2, **options)  # fmt: skip


def make_windowed_case(row_count, lengths, cache_length, window_size, **options):
    return make_gqa_case(row_count, lengths, cache_length, sliding_window_cache=1, local_window_size=window_size, **options)  # fmt: skip


def make_quantized_cache_case(bit_width, quant_type, row_count, lengths, cache_length, **options):
    shape = (1,) if quant_type == "PER_TENSOR" else (1, 2, 1, HEAD_SIZE)
    scale = sample_scales(*shape) * (1 if bit_width == 8 else 8)
    options |= {"k_quant_type": quant_type, "v_quant_type": quant_type, "kv_cache_bit_width": bit_width}
    case = make_gqa_case(row_count, lengths, cache_length, k_scale=scale, v_scale=scale / 2, **options)
    cache = generate_integers(0, 256, 2, len(lengths), 2, cache_length, HEAD_SIZE * bit_width // 8, dtype=U8)
    case.inputs[3:5] = cache.view(I8 if bit_width == 8 else U8)
    return case


def make_self_attention_case(*optional_inputs, outputs=1, width=24, **attributes):
    inputs = [generate_floats(2, 3, 8), generate_floats(8, width) / 3, generate_floats(width), *optional_inputs]
    return make_case("Attention", inputs, outputs, num_heads=2, **attributes)


def make_quantized_attention_case(*optional_inputs, outputs=1, weight_scale=0.01, **attributes):
    inputs = [
        sample_bytes(2, 3, 8),
        sample_bytes(8, 24, dtype=I8),
        generate_floats(24),
        F32(0.01),
        F32(weight_scale),
        *optional_inputs,
    ]
    return make_case("QAttention", inputs, outputs, num_heads=2, **attributes)


def make_multi_head_case(*optional_inputs, outputs=1, row_count=3, key_count=5, **attributes):
    inputs = [generate_floats(2, row_count, 8), *generate_floats(2, 2, key_count, 8), *optional_inputs]
    return make_case("MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


def make_standard_case(*optional_inputs, rank=4, opset=23, outputs=1, key_count=5, **attributes):
    operands = [generate_floats(2, 4, 3, 8), generate_floats(2, 2, key_count, 8), generate_floats(2, 2, key_count, 6)]
    if rank == 3:
        operands = [x.transpose(0, 2, 1, 3).reshape(2, x.shape[2], -1) for x in operands]
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    return NodeCase("Attention", [*operands, *optional_inputs], attributes, outputs, "", opset)


def make_standard_rotary_case(*inputs, **attributes):
    return NodeCase("RotaryEmbedding", list(inputs), attributes, 1, "", 23)


ROTARY = {"do_rotary": 1, "cos_cache": generate_floats(24, 8), "sin_cache": generate_floats(24, 8, seed=1)}
POSITION_IDS = generate_integers(0, 9, 2, 3)
NORM_WEIGHTS = {"q_norm_weight": generate_floats(HEAD_SIZE), "k_norm_weight": generate_floats(HEAD_SIZE, seed=1)}
KEY_MASK, LEFT_PADDING = I32([[1, 2, 0, -1, 1], [0, 1, 1, 1, 0]]), I32([[0, 0, 1], [1, 1, 1]])
STANDARD_PAST = [generate_floats(2, 2, 2, 8), generate_floats(2, 2, 2, 6)]

GQA_CASES = {
    "gqa prompt": make_gqa_case(5, [5, 5], scale=0.3, smooth_softmax=-1, k_quant_type="NONE", kv_cache_bit_width=0),
    "gqa padded prompt": make_gqa_case(5, [5, 2], 0, **ROTARY),
    "gqa padded prompt with a window": make_gqa_case(5, [5, 3], 8, local_window_size=2, softcap=2.0),
    "gqa packed": make_gqa_case(3, [7], 4, is_packed=True, rotary_interleaved=1, **ROTARY),
    "gqa partial rotary": make_gqa_case(2, [5], 3, head_size=32, **ROTARY),
    "gqa ragged decoding": make_gqa_case(1, [7, 3], 6, local_window_size=4, **ROTARY),
    "gqa static cache": make_gqa_case(1, [3, 6], 9, attention_bias=generate_floats(1, 4, 1, 6)),
    "gqa non-causal prompt": make_gqa_case(5, [5, 3], causal=0),
    "gqa non-causal continuation": make_gqa_case(3, [6], 9, causal=0, attention_bias=generate_floats(1, 1, 3, 6), **ROTARY),
    "gqa position_ids in a prompt": make_gqa_case(3, [3, 3], position_ids=POSITION_IDS, **ROTARY),
    "gqa position_ids in decoding": make_gqa_case(1, [4, 4], 3, position_ids=np.array([[9], [2]]), **ROTARY),
    "gqa unused rotary inputs": make_gqa_case(3, [3, 3], position_ids=POSITION_IDS, rotary_interleaved=1, **ROTARY | {"do_rotary": 0}),
    "gqa smooth softmax": make_gqa_case(3, [5], 2, smooth_softmax=1),
    "gqa head sink": make_gqa_case(3, [5], 2, head_sink=generate_floats(4) * 3, smooth_softmax=1, softcap=3.0, local_window_size=3),
    "gqa scores": make_gqa_case(3, [5], 7, qk_output=1, softcap=3.0, local_window_size=2, attention_bias=generate_floats(1, 4, 3, 5)),
    "gqa probabilities": make_gqa_case(3, [5], 2, qk_output=2, head_sink=generate_floats(4)),
    "gqa shared cache in a prompt": make_gqa_case(4, [4], 4, key_count=0, **ROTARY),
    "gqa shared cache in decoding": make_gqa_case(1, [5, 3], 6, key_count=0, local_window_size=4, **ROTARY),
    "gqa unused epsilons and scales": make_gqa_case(2, [2], k_scale=F32([2]), v_scale=F32([2]), qk_norm_epsilon=0.1, q_norm_epsilon=0.2, k_norm_epsilon=0.3),
    **{
        f"gqa {bit_width}-bit {quant_type} cache in {name}": make_quantized_cache_case(bit_width, quant_type, *sizes, **ROTARY)
        for bit_width in (4, 8)
        for quant_type, name, sizes in (("PER_TENSOR", "a prompt", (3, [3, 3], 0)), ("PER_CHANNEL", "decoding", (1, [5, 3], 6)))
    },
    "gqa quantized windowed cache": make_quantized_cache_case(8, "PER_TENSOR", 2, [9], 4, sliding_window_cache=1, local_window_size=4),
    "gqa full chunk": make_gqa_case(3, [5, 3], 8, 8, query_seqlens=I32([3, 3]), **ROTARY),
    "gqa full windowed cache": make_windowed_case(1, [7, 4], 4, 4, **ROTARY),
    "gqa prompt longer than its windowed cache": make_windowed_case(9, [9], 3, 3, **ROTARY),
    "gqa windowed cache with bias": make_windowed_case(3, [11], 5, 3, attention_bias=generate_floats(1, 4, 3, 11)),
}  # fmt: skip

# ONNX Runtime leaves padding rows and unused cache rows of these unspecified.
PARTLY_SPECIFIED_GQA_CASES = {
    "padded chunks": make_gqa_case(3, [5, 1, 4], 8, 8, query_seqlens=I32([2, 1, 0]), local_window_size=3, **ROTARY),
    "padded chunk as long as total_sequence_length": make_gqa_case(3, [3], 8, 3, query_seqlens=I32([2]), position_ids=np.array([[7, 2, 0]]), **ROTARY),
    "padded chunks in a windowed cache": make_windowed_case(3, [12, 2, 7], 5, 3, query_seqlens=I32([2, 1, 0]), **ROTARY),
    "ragged windowed cache": make_windowed_case(1, [2, 6, 7, 8, 11], 6, 3, attention_bias=generate_floats(5, 1, 1, 11)),
    "short prompt in a windowed cache": make_windowed_case(3, [3, 3], 6, 2, head_sink=generate_floats(4)),
}  # fmt: skip

ATTENTION_CASES = {
    "self-attention": make_self_attention_case(width=28, qkv_hidden_sizes=[8, 8, 12], scale=0.3, do_rotary=0, rotary_embedding_dim=32),
    "self-attention with end positions": make_self_attention_case(I32([9, 2]), None, generate_floats(2, 1, 3, 3), mask_filter_value=-2.0),
    "self-attention with start positions": make_self_attention_case(I32([3, 2, 1, 0])),
    "self-attention with cumulative lengths": make_self_attention_case(I32([3, 2, 0, 3, 6, 0, 3, 6])),
    "self-attention with a broadcast mask": make_self_attention_case(I32([[0], [1]])),
    "self-attention with a rank-3 mask": make_self_attention_case(generate_integers(-1, 2, 2, 3, 3, dtype=I32), unidirectional=1, mask_filter_value=-3.0),
    "self-attention with a cache": make_self_attention_case(KEY_MASK, generate_floats(2, 2, 2, 2, 4), outputs=2, unidirectional=1),
    "self-attention with fully masked rows": make_self_attention_case(LEFT_PADDING, unidirectional=1, mask_filter_value=LOWEST),
    "self-attention with an unused shared buffer": make_self_attention_case(None, None, None, I32(2), outputs=2, past_present_share_buffer=1),
    "quantized attention": make_quantized_attention_case(I32([3, 2]), U8(60), I8(3), mask_filter_value=-2.0),
    "quantized attention with a cache": make_quantized_attention_case(KEY_MASK, None, sample_bytes(24, dtype=I8), generate_floats(2, 2, 2, 2, 4), outputs=2, weight_scale=sample_scales(24), unidirectional=1),
    "quantized attention with scale": make_quantized_attention_case(scale=0.1),
    "multi-head": make_multi_head_case(generate_floats(24), KEY_MASK, generate_floats(1, 2, 3, 5), outputs=4, scale=0.3, mask_filter_value=-2.0),
    "multi-head with end positions": make_multi_head_case(None, I32([4, 2])),
    "multi-head with a rank-3 mask": make_multi_head_case(None, generate_integers(0, 2, 2, 3, 5, dtype=I32), mask_filter_value=-3.0),
    "multi-head with a wider value": make_case("MultiHeadAttention", [generate_floats(2, 3, 8), generate_floats(2, 5, 8), generate_floats(2, 5, 12), generate_floats(28)], num_heads=2),
    "multi-head with rank-4 keys": make_case("MultiHeadAttention", [generate_floats(2, 3, 8), *generate_floats(2, 2, 2, 5, 4), generate_floats(24)], 3, num_heads=2),
    **{
        f"causal multi-head with {row_count} queries and {key_count} keys": make_multi_head_case(row_count=row_count, key_count=key_count, unidirectional=1)
        for row_count, key_count in ((3, 5), (5, 3), (1, 4))
    },
    "multi-head with a cache": make_multi_head_case(None, KEY_MASK, None, *generate_floats(2, 2, 2, 2, 4), outputs=4, key_count=3, unidirectional=1),
    "multi-head with a shared buffer": make_multi_head_case(generate_floats(24), KEY_MASK, None, *generate_floats(2, 2, 2, 7, 4), I32([2]), outputs=3, key_count=3, unidirectional=1),
    "rotary": make_case("RotaryEmbedding", [generate_floats(2, 3, 16), POSITION_IDS, *generate_floats(2, 9, 4)], interleaved=1, scale=2.0),
    "rotary from an offset": make_case("RotaryEmbedding", [generate_floats(2, 2, 3, 8), np.array([4]), *generate_floats(2, 9, 4)]),
    "rotary with packed batches": make_case("RotaryEmbedding", [generate_floats(1, 5, 16), np.array([[0, 1, 2, 0, 1]]), *generate_floats(2, 3, 4)], is_packed_batching=1),
    "partial rotary": make_case("RotaryEmbedding", [generate_floats(2, 3, 16), POSITION_IDS, *generate_floats(2, 9, 2)], num_heads=2, rotary_embedding_dim=4),
    "partial rotary with wide caches": make_case("RotaryEmbedding", [generate_floats(2, 2, 3, 8), POSITION_IDS, *generate_floats(2, 9, 4)], num_heads=2, rotary_embedding_dim=6, interleaved=1),
}  # fmt: skip

STANDARD_CASES = {
    "standard rank 4 with head counts": make_standard_case(q_num_heads=4, kv_num_heads=2),
    "standard rank 4 with one head count": make_standard_case(kv_num_heads=2, is_causal=1, softmax_precision=1),
    "standard rank 3": make_standard_case(generate_floats(4, 3, 5), rank=3, scale=0.3, softcap=2.0, softmax_precision=11),
    "standard with a cache": make_standard_case(generate_floats(2, 1, 3, 5) > -1, *STANDARD_PAST, rank=3, outputs=3, key_count=3, is_causal=1),
    "standard with a fully masked row": make_standard_case(np.tri(3, 5, -1, bool)),
    "standard with key lengths": make_standard_case(None, None, None, np.array([5, 2]), opset=24, is_causal=1),
    "standard with a window": make_standard_case(opset=25, key_count=2, left_window_size=0, right_window_size=1),
    "standard with a window and a cache": make_standard_case(None, *STANDARD_PAST, opset=25, outputs=3, left_window_size=1, is_causal=1),
    **{
        f"standard qk_matmul_output_mode={mode}": make_standard_case(generate_floats(2, 4, 3, 7), *STANDARD_PAST, outputs=4, softcap=2.0, qk_matmul_output_mode=mode)
        for mode in range(4)
    },
    "standard rotary": make_standard_rotary_case(generate_floats(2, 3, 16), *generate_floats(2, 9, 4), POSITION_IDS, num_heads=2, interleaved=1),
    "standard rotary rank 4 with num_heads": make_standard_rotary_case(generate_floats(2, 2, 3, 8), *generate_floats(2, 9, 2), POSITION_IDS, num_heads=2, rotary_embedding_dim=4),
    "standard rotary without position_ids": make_standard_rotary_case(generate_floats(2, 2, 3, 8), *generate_floats(2, 2, 3, 3), rotary_embedding_dim=6, interleaved=1),
}  # fmt: skip

# Each key ends with a text that the error message must contain.
REJECTED_ATTENTION_CASES = {
    "gqa: k_quant_type": make_gqa_case(2, [2], k_quant_type="PER_TENSOR"),
    "gqa: cache of type i8": make_gqa_case(1, [3], 2, k_quant_type="PER_TENSOR", kv_cache_bit_width=8, k_scale=F32([1])),
    "gqa: kv_cache_bit_width": make_gqa_case(2, [2], kv_cache_bit_width=8),
    "gqa: local_window_size=0": make_gqa_case(2, [2], local_window_size=0),
    "gqa: causal=0": make_gqa_case(2, [2], local_window_size=2, causal=0),
    "gqa: cos_cache": make_gqa_case(2, [2], do_rotary=1),
    "gqa: k_norm_weight": make_gqa_case(2, [2], q_norm_weight=generate_floats(HEAD_SIZE)),
    "gqa: local_window_size=5 exceeds": make_windowed_case(1, [7], 4, 5),
    "self-attention: rotary_embedding_dim": make_self_attention_case(do_rotary=1, rotary_embedding_dim=32),
    "self-attention: past_present_share_buffer": make_self_attention_case(None, generate_floats(2, 2, 2, 9, 4), None, I32(2), outputs=2, past_present_share_buffer=1),
    "self-attention: rank 4": make_self_attention_case(np.ones((2, 1, 3, 3), I32)),
    "quantized attention: past_present_share_buffer": make_quantized_attention_case(None, None, None, generate_floats(2, 2, 2, 9, 4), outputs=2, past_present_share_buffer=1),
    "multi-head: cache_indirection": make_multi_head_case(None, None, None, *generate_floats(2, 2, 2, 7, 4), I32([2]), np.zeros((1, 2, 7), I32), outputs=3, row_count=1, key_count=1),
    "standard: q_num_heads=2": make_standard_case(q_num_heads=2),
    "standard: qk_matmul_output_mode": make_standard_case(qk_matmul_output_mode=4),
}  # fmt: skip
