"""A one-layer decoder with a key cache, and a model with an op that nothing implements."""

import numpy as np
import onnx

_HEADER = '<ir_version: 8, opset_import: ["": 18, "com.example": 1, "com.microsoft": 1], producer_name: "unit">'
HIDDEN_SIZE = 8


def _save_model(path, text, **initializers):
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    onnx.save(model, path)
    return str(path)


def write_decoder(directory, past_name="past_key", present_name="present_key", token_count="new"):
    """The embedding is tied to the output projection, and the mask has a dim of its own."""
    text = f"""decoder
        (int64[batch, {token_count}] input_ids, float[batch, total] mask, float[batch, old, 8] {past_name})
        => (float[batch, {token_count}, 16] logits, float[batch, total, 8] {present_name}) {{
        x = Gather(embedding, input_ids)
        key = MatMul(x, projection)
        {present_name} = Concat<axis=1>({past_name}, key)
        keys = Transpose<perm=[0, 2, 1]>({present_name})
        scores = MatMul(x, keys)
        axis = Constant<value=int64[1] {{1}}>()
        bias = Unsqueeze(mask, axis)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        context = MatMul(weights, {present_name})
        head = Transpose(embedding)
        logits = MatMul(context, head)
    }}"""
    rng = np.random.default_rng(0)
    embedding, projection = (rng.standard_normal((rows, HIDDEN_SIZE), np.float32) for rows in (16, HIDDEN_SIZE))
    return _save_model(directory / "decoder.onnx", text, embedding=embedding, projection=projection)


def write_fused_decoder(directory):
    """As ONNX Runtime's model builder exports it: only values tie the mask's length to the cache's."""
    cache, present = "float[1, 2, old, 16]", "float[1, 2, total, 16]"
    text = f"""fused (float[1, new, 32] x, int64[1, total] attention_mask, {cache} past_key, {cache} past_value)
        => (float[1, new, 32] y, {present} present_key, {present} present_value) <int64[1] one = {{1}}> {{
        length = ReduceSum<keepdims=0>(attention_mask, one)
        last = Sub(length, one)
        last_index = Cast<to=6>(last)
        mask_length = Size(attention_mask)
        total_length = Cast<to=6>(mask_length)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            x, x, x, past_key, past_value, last_index, total_length)
    }}"""
    return _save_model(directory / "fused.onnx", text)


def write_unknown_op_model(directory):
    text = "custom (float[1, 4] x) => (float[1, 4] y) { a = MatMul(x, w) y = com.example.Mystery(a, scale) }"
    return _save_model(directory / "custom.onnx", text, w=np.ones((4, 4), np.float32), scale=np.ones(4, np.float16))
