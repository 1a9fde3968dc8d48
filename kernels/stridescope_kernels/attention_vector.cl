{# Computes fused attention for one query per head, as in decoding. `lane_count` work-items share each key, with four
   elements of the depth each, and take `block` keys at a time. Their partial softmaxes are merged at the end. Requires
   head sizes up to 128, in multiples of 4. #}
{% from "summation.cl" import declare_error, rescale_and_add %}
{% set head, last = writer.unravel_index("head", batch), batch | length + 1 %}
{% set lane_count = [4, 8, 16, 32] | select("ge", [depth, width] | max / 4) | first %}
{% set group_size, block, prefetch_count = 256, 10, 4096 %}
{% set slice_count, key_count = group_size // lane_count, writer.format_size(count) %}
{% set is_compensated = is_long_dot_product(count) %}
{{ writer.set_grid(product(batch), group_size=group_size) }}
{{ writer.declare_local("float4", slice_results=group_size) }}
{{ writer.declare_local("float", slice_maxima=slice_count, slice_totals=slice_count) }}
const int local_id = get_local_id(0), head = get_group_id(0), slice = local_id / {{ lane_count }}, d = local_id % {{ lane_count }} * 4;
const int key_element = min(d, {{ depth - 4 }}), value_element = min(d, {{ width - 4 }});
// The weights have evicted the keys and values from the L2 cache since the last token.
for (int key = local_id; key < min({{ key_count }}, {{ prefetch_count }}); key += {{ group_size }}) {
    {% for element in range(0, depth, 32) %}
    PREFETCH({{ keys.name }} + ({{ keys.emit_address(head + [element | string, "key"]) }}));
    {% endfor %}
    {% for element in range(0, width, 32) %}
    PREFETCH({{ values.name }} + ({{ values.emit_address(head + ["key", element | string]) }}));
    {% endfor %}
}
{{ writer.emit_input_wait() }}
{{ queries.emit_read("query", head + ["0", "key_element"], Lanes(4, last)) }}
float running_max = -FLT_MAX, total = 0;
float4 result = 0;
{{ declare_error(is_compensated, "float", "total") }}
{{ declare_error(is_compensated, "float4", "result") }}
#pragma unroll 1
for (int first = 0; first < {{ key_count }}; first += {{ block * slice_count }}) {
    {% for n in range(block) %}
    const int position{{ n }} = min(first + slice + {{ n * slice_count }}, {{ writer.format_size(count - 1) }});
    {{ keys.emit_read("key%d" % n, head + ["key_element", "position%d" % n], Lanes(4, last - 1)) }}
    const float bias{{ n }} = {{ mask.emit_element(head + ["0", "position%d" % n]) if mask else 0 }};
    {% endfor %}
    {% for n in range(block) %}
    {{ values.emit_read("value%d" % n, head + ["position%d" % n, "value_element"], Lanes(4, last)) }}
    {% endfor %}
    {% for n in range(block) %}
    float score{{ n }} = d < {{ depth }} ? dot(query, key{{ n }}) : 0;
    {% endfor %}
    {% for bit in (1, 2, 4, 8, 16) if bit < lane_count %}
    {% for n in range(block) %}
    score{{ n }} += shuffle_xor(score{{ n }}, {{ bit }});
    {% endfor %}
    {% endfor %}
    float new_max = running_max, block_total = 0;
    float4 block_result = 0;
    {% for n in range(block) %}
    const bool exists{{ n }} = first + slice + {{ n * slice_count }} < {{ key_count }};
    score{{ n }} = exists{{ n }} ? score{{ n }} * {{ writer.format_number(op.scale) }} + bias{{ n }} : -INFINITY;
    new_max = fmax(new_max, score{{ n }});
    {% endfor %}
    {% for n in range(block) %}
    const float weight{{ n }} = exp(score{{ n }} - new_max);
    block_total += weight{{ n }};
    block_result += weight{{ n }} * (exists{{ n }} ? value{{ n }} : (float4)0);
    {% endfor %}
    const float rescale = exp(running_max - new_max);
    running_max = new_max;
    {{ rescale_and_add(is_compensated, "float", "total", "total_error", "rescale", "block_total") }}
    {{ rescale_and_add(is_compensated, "float4", "result", "result_error", "rescale", "block_result") }}
}
if (d == 0) {
    slice_maxima[slice] = running_max;
}
barrier(CLK_LOCAL_MEM_FENCE);
float row_max = -FLT_MAX;
#pragma unroll
for (int s = 0; s < {{ slice_count }}; s++) {
    row_max = fmax(row_max, slice_maxima[s]);
}
const float slice_weight = exp(running_max - row_max);
slice_results[local_id] = result * slice_weight;
if (d == 0) {
    slice_totals[slice] = total * slice_weight;
}
barrier(CLK_LOCAL_MEM_FENCE);
if (local_id < {{ width // 4 }}) {
    float weight_sum = 0;
    float4 value = 0;
    #pragma unroll
    for (int s = 0; s < {{ slice_count }}; s++) {
        weight_sum += slice_totals[s];
        value += slice_results[s * {{ lane_count }} + local_id];
    }
    value = {{ "weight_sum > 0" if op.guarded else key_count }} ? value * (1 / weight_sum) : (float4)0;
    {{ writer.emit_store("value", head + ["0", "d"], Lanes(4, last)) }}
}
