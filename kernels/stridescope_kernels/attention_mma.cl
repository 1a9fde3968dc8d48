{# Computes fused attention on NVIDIA tensor cores. A warp takes 16 queries. The warps with the same queries alternate
   over blocks of 16 keys, and merge their partial softmaxes at the end. Work-item 4g + t holds queries g and g + 8,
   so its scores are already in the fragment layout of the second matmul. Keys and values are read from global
   memory, or from chunks in local memory that the warps share. Requires head sizes up to 128, in multiples of 4. #}
{% set head = writer.unravel_index("head", batch) %}
{% set last = batch | length + 1 %}
{# With `is_f16` the operands stay packed, and a work-item loads 4 or 8 elements at once. #}
{% set is_f16, chunk = packed_vector > 0, tile.staged_key_count %}
{% set key_vector = 8 if packed_vector == 8 and depth % 32 == 0 else 4 %}
{% set value_vector = 8 if packed_vector == 8 and width % 64 == 0 else 4 %}
{# In 16-byte units, padded so that the fragments are read without bank conflicts. #}
{% set key_pitch, value_pitch = depth // 64 * 8 + 4, width // 8 + 1 %}
{% set D, V = ceil_divide(depth, 4 * key_vector), ceil_divide(width, 8 * value_vector) %}
{% set W, pitch, query_count = V * value_vector, 8 * V * value_vector + 4, 16 * tile.query_warp_count %}
{% set key_type, value_type = "uint%d" % (key_vector // 2 if is_f16 else 4), "uint%d" % (value_vector // 2 if is_f16 else 4) %}
{% set key_step = 16 * tile.key_warp_count %}
{{ writer.set_grid(ceil_divide(rows, query_count), product(batch), group_size=32 * tile.warp_count, is_standalone=is_standalone) }}
{{ writer.declare_local("float4", scratch_tile=[tile.warp_count * 16 * pitch // 4, chunk * (key_pitch + value_pitch)] | max) }}
{{ writer.declare_local("float2", partial=tile.warp_count * 16) }}
{% if is_standalone and chunk and depth + width <= 128 %}
asm volatile("{{ OCCUPANCY_MARKER }}{{ 16 // tile.warp_count }}");
{% endif %}
const int local_id = get_local_id(0), g = local_id % 32 / 4, t = local_id % 4, warp = local_id / 32, head = get_group_id(1), first_row = get_group_id(0) * {{ query_count }};
{% for r in (0, 1) %}
const int row{{ r }} = min(first_row + warp % {{ tile.query_warp_count }} * 16 + g + {{ 8 * r }}, {{ writer.format_size(rows - 1) }});
{% endfor %}
{% macro load(name, type, tensor, index, axis) %}
{% if is_f16 %}
{{ name }} = *(global const {{ type }}*)({{ tensor.name }} + ({{ tensor.emit_address(index) }}));
{% else %}
{
    {{ tensor.emit_read("loaded", index, Lanes(4, axis)) }}
    {{ name }} = as_uint4(loaded);
}
{% endif %}
{% endmacro %}
{% macro clamp(start, lane, vector, size, lane_count) %}
{{ ("min(%d + %d * %s, %d)" % (start, vector, lane, size - vector)) if start + lane_count * vector > size else "(%d + %d * %s)" % (start, vector, lane) }}
{%- endmacro %}
{# If the registers suffice, each block is loaded as soon as the previous one has been used. #}
{% set loads_early = not chunk and (is_f16 or depth + width <= 128) %}
{% macro load_keys(first) %}
{% for n in (0, 1) %}
{% set key = "min(%s + %d + g, %s)" % (first, 8 * n, writer.format_size(count - 1)) %}
{% for d in range(D) %}
{% if chunk %}
key[{{ n }}][{{ d }}] = staged_keys[({{ first }} - chunk_start + {{ 8 * n }} + g) * {{ key_pitch }} + {{ 4 * d }} + t];
{% else %}
{{ load("key[%d][%d]" % (n, d), key_type, keys, head + [clamp(4 * key_vector * d, "t", key_vector, depth, 4), key], last - 1) }}
{% endif %}
{% endfor %}
{% if mask %}
bias[{{ n }}] = (float4)({% for r in (0, 1) %}{% for j in (0, 1) %}{{ mask.emit_element(head + ["row%d" % r, "min(%s + %d + 2 * t, %s)" % (first, 8 * n + j, writer.format_size(count - 1))]) }}{{ ", " if r + j < 2 }}{% endfor %}{% endfor %});
{% endif %}
{% endfor %}
{% endmacro %}
{% macro load_values(first) %}
{% for k in range(4) %}
{% set key = "min(%s + %d + 2 * t, %s)" % (first, k // 2 * 8 + k % 2, writer.format_size(count - 1)) %}
{% for v in range(V) %}
{% if chunk %}
value[{{ k }}][{{ v }}] = ((local {{ value_type }}*)(staged_values + ({{ first }} - chunk_start + {{ k // 2 * 8 + k % 2 }} + 2 * t) * {{ value_pitch }}))[{{ 8 * v }} + g];
{% else %}
{{ load("value[%d][%d]" % (k, v), value_type, values, head + [key, clamp(8 * value_vector * v, "g", value_vector, width, 8)], last) }}
{% endif %}
{% endfor %}
{% endfor %}
{% endmacro %}
{{ key_type }} query[2][{{ D }}], key[2][{{ D }}];
{{ value_type }} value[4][{{ V }}];
float4 bias[2];
int first = warp / {{ tile.query_warp_count }} * 16;
{% for r in (0, 1) %}
{% for d in range(D) %}
{{ load("query[%d][%d]" % (r, d), key_type, queries, head + ["row%d" % r, clamp(4 * key_vector * d, "t", key_vector, depth, 4)], last) }}
{% endfor %}
{% endfor %}
{% if loads_early %}
if (first < {{ writer.format_size(count) }}) {
    {{ load_keys("first") }}
    {{ load_values("first") }}
}
{% endif %}
{% if depth % (4 * key_vector) %}
if (t >= {{ depth % (4 * key_vector) // key_vector }}) {
    query[0][{{ D - 1 }}] = query[1][{{ D - 1 }}] = 0;
}
{% endif %}
float2 running_max = -FLT_MAX, total = 0;
float4 result[{{ W }}] = {0};
{% set segment = segment_iteration_count * key_step if is_long_dot_product(count) else none %}
{% if segment %}
// A long row is summed in segments, which are added in local memory because no registers are left for compensation.
float2 stored_max = -FLT_MAX, stored_total = 0;
int segment_start = 0;
do {
const int segment_end = segment_start + min({{ segment }}, {{ writer.format_size(count) }} - segment_start);
{% endif %}
{% if chunk %}
local uint4* staged_keys = (local uint4*)scratch_tile, * staged_values = staged_keys + {{ chunk * key_pitch }};
#pragma unroll 1
for (int chunk_start = 0; chunk_start < {{ count }}; chunk_start += {{ chunk }}) {
{% for name, tensor, size, row_pitch in (("keys", keys, depth, key_pitch), ("values", values, width, value_pitch)) %}
#pragma unroll 2
for (uint unit = local_id; unit < {{ chunk * size // 8 }}; unit += {{ 32 * tile.warp_count }}) {
    const int row = unit / {{ size // 8 }}, column = unit % {{ size // 8 }}, position = min(chunk_start + row, {{ count - 1 }});
    {% set index = ["(8 * column)", "position"] if name == "keys" else ["position", "(8 * column)"] %}
    copy_async(staged_{{ name }} + row * {{ row_pitch }} + column, {{ tensor.name }} + ({{ tensor.emit_address(head + index) }}), chunk_start + row < {{ count }});
}
{% endfor %}
COMMIT_COPIES();
WAIT_FOR_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
#pragma unroll 1
for (; first < {{ "min(chunk_start + %d, %d)" % (chunk, count) if chunk else "segment_end" if segment else writer.format_size(count) }}; first += {{ key_step }}) {
    const int next = first + {{ key_step }};
    {{ load_keys("first") if not loads_early }}
    {# The assembler keeps the order of the products, so independent ones are adjacent. #}
    float4 score0 = 0, score1 = 0;
    {% for d in range(D) %}
    {% for half in ([".lo", ".hi"] if key_vector == 8 or not is_f16 else [""]) %}
    {% for n in (0, 1) %}
    {% set operands = "query[0][%d]%s, query[1][%d]%s, key[%d][%d]%s" % (d, half, d, half, n, d, half) %}
    {% if is_f16 %}
    score{{ n }} = mma_f16({{ operands }}, score{{ n }});
    {% elif half == ".lo" %}
    const float4 part{{ n }}_{{ d }} = mma_f32({{ operands }}, 0);
    {% else %}
    score{{ n }} += mma_f32({{ operands }}, part{{ n }}_{{ d }});
    {% endif %}
    {% endfor %}
    {% endfor %}
    {% endfor %}
    {% for n in (0, 1) %}
    score{{ n }} = score{{ n }} * {{ writer.format_number(op.scale) }}{{ " + bias[%d]" % n if mask }};
    {% if count % 16 != 0 %}
    score{{ n }} = (int4)(0, 1, 0, 1) + first + {{ 8 * n }} + 2 * t < {{ writer.format_size(count) }} ? score{{ n }} : (float4)(-INFINITY);
    {% endif %}
    {% endfor %}
    {% if loads_early %}
    if (next < {{ writer.format_size(count) }}) {
        {{ load_keys("next") }}
    }
    {% else %}
    {{ load_values("first") }}
    {% endif %}
    float2 new_max = fmax(running_max, fmax(fmax(score0.even, score0.odd), fmax(score1.even, score1.odd)));
    {% for bit in (1, 2) %}
    new_max = fmax(new_max, (float2)(shuffle_xor(new_max.x, {{ bit }}), shuffle_xor(new_max.y, {{ bit }})));
    {% endfor %}
    const float2 rescale = {{ "approximate_exp_x2" if is_f16 else "exp" }}(running_max - new_max);
    running_max = new_max;
    {% for n in (0, 1) %}
    score{{ n }} = {{ "approximate_exp_x4" if is_f16 else "exp" }}(score{{ n }} - new_max.xxyy){{ " * 32768" if is_f16 }};
    {% endfor %}
    total = total * rescale + score0.even + score0.odd + score1.even + score1.odd;
    {% if is_f16 %}
    // Two f16 terms hold a weight to 22 bits. The factor above, which cancels, keeps small weights from underflowing.
    {% for name, half in (("upper", "lo"), ("lower", "hi")) %}
    const uint2 {{ name }} = (uint2)(pack_f16x2(score0.{{ half }}), pack_f16x2(score1.{{ half }}));
    const uint2 {{ name }}_residual = (uint2)(pack_f16x2(score0.{{ half }} - unpack_f16x2({{ name }}.x)), pack_f16x2(score1.{{ half }} - unpack_f16x2({{ name }}.y)));
    {% endfor %}
    {% endif %}
    {% for quad in range(W // 4) %}
    {
        float4 sums[4] = {0};
        {% for term in (0, 1) %}
        {% for w in range(4 * quad, 4 * quad + 4) %}
        {% set v, lane = w // value_vector, w % value_vector %}
        {% if is_f16 %}
        {% if not term %}
        const uint2 column{{ w }} = select_halves(value[0][{{ v }}].s{{ lane // 2 }}, value[1][{{ v }}].s{{ lane // 2 }}, value[2][{{ v }}].s{{ lane // 2 }}, value[3][{{ v }}].s{{ lane // 2 }}, {{ lane % 2 }});
        {% endif %}
        sums[{{ w % 4 }}] = mma_f16({{ "upper, lower" if term else "upper_residual, lower_residual" }}, column{{ w }}, sums[{{ w % 4 }}]);
        {% else %}
        sums[{{ w % 4 }}] = mma_f32(as_uint2(score{{ term }}.lo), as_uint2(score{{ term }}.hi), (uint2)(value[{{ 2 * term }}][{{ v }}].s{{ lane }}, value[{{ 2 * term + 1 }}][{{ v }}].s{{ lane }}), sums[{{ w % 4 }}]);
        {% endif %}
        {% endfor %}
        {% endfor %}
        {% for w in range(4 * quad, 4 * quad + 4) %}
        result[{{ w }}] = result[{{ w }}] * rescale.xxyy + sums[{{ w % 4 }}];
        {% endfor %}
    }
    {% endfor %}
    {% if loads_early %}
    if (next < {{ writer.format_size(count) }}) {
        {{ load_values("next") }}
    }
    {% endif %}
}
{% if chunk %}
barrier(CLK_LOCAL_MEM_FENCE);
}
{% endif %}
{% if segment %}
const float2 stored_scale = exp(stored_max - running_max);
{% endif %}
{% set quads = value_vector // 4 %}
{% for w in range(W // 4) %}
{% for lane in range(4) %}
{
    local float4* slot = scratch_tile + (warp * 16 + g + {{ lane // 2 * 8 }}) * {{ pitch // 4 }} + {{ w // quads * 8 * quads + lane % 2 * quads + w % quads }} + {{ 2 * quads }} * t;
    const float4 sum = (float4)({% for j in range(4) %}result[{{ 4 * w + j }}].s{{ lane }}{{ ", " if j < 3 }}{% endfor %});
    *slot = {{ "segment_start ? *slot * stored_scale.s%d + sum : " % (lane // 2) if segment }}sum;
}
{% endfor %}
{% endfor %}
{% if segment %}
stored_max = running_max, stored_total = stored_total * stored_scale + total, total = 0;
{% for w in range(W) %}result[{{ w }}] = {% endfor %}0;
segment_start = segment_end;
} while (segment_start < {{ writer.format_size(count) }});
total = stored_total;
{% endif %}
{% for bit in (1, 2) %}
total += (float2)(shuffle_xor(total.x, {{ bit }}), shuffle_xor(total.y, {{ bit }}));
{% endfor %}
if (t == 0) {
    partial[warp * 16 + g] = (float2)(running_max.x, total.x);
    partial[warp * 16 + g + 8] = (float2)(running_max.y, total.y);
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int cell = local_id; cell < {{ query_count * width // 4 }} && first_row + cell / {{ width // 4 }} < {{ writer.format_size(rows) }}; cell += {{ 32 * tile.warp_count }}) {
    const int r = cell / {{ width // 4 }}, d = cell % {{ width // 4 }} * 4;
    float new_max = -FLT_MAX, weight_sum = 0;
    float4 value = 0;
    {% if tile.key_warp_count == 1 %}
    weight_sum = partial[r].y, value = scratch_tile[r * {{ pitch // 4 }} + d / 4];
    {% else %}
    for (int w = 0; w < {{ tile.key_warp_count }}; w++) {
        new_max = fmax(new_max, partial[w * {{ query_count }} + r].x);
    }
    for (int w = 0; w < {{ tile.key_warp_count }}; w++) {
        const float weight = {{ "approximate_exp" if is_f16 else "exp" }}(partial[w * {{ query_count }} + r].x - new_max);
        weight_sum += weight * partial[w * {{ query_count }} + r].y;
        value += weight * scratch_tile[(w * {{ query_count }} + r) * {{ pitch // 4 }} + d / 4];
    }
    {% endif %}
    // Tensor cores turn an infinity into NaN, so such a row is computed again directly.
    if (weight_sum != 0 && any(!isfinite(value))) {
        const int row = first_row + r;
        new_max = -FLT_MAX, weight_sum = 0, value = 0;
        #pragma unroll 1
        for (int key = 0; key < {{ writer.format_size(count) }} && weight_sum == weight_sum; key++) {
            float score = 0;
            #pragma unroll 1
            for (int c = 0; c < {{ depth }}; c++) {
                score += {{ queries.emit_element(head + ["row", "c"]) }} * {{ keys.emit_element(head + ["c", "key"]) }};
            }
            score = score * {{ writer.format_number(op.scale) }}{{ " + " ~ mask.emit_element(head + ["row", "key"]) if mask }};
            const float next_max = fmax(new_max, score), rescale = exp(new_max - next_max), weight = exp(score - next_max);
            {{ values.emit_read("value_vector", head + ["key", "d"], Lanes(4, last)) }}
            new_max = next_max, weight_sum = weight_sum * rescale + weight, value = value * rescale + weight * value_vector;
        }
    }
    value = {{ "weight_sum > 0" if op.guarded else writer.format_size(count) }} ? value * (1 / weight_sum) : (float4)0;
    {{ writer.emit_store("value", head + ["(first_row + r)", "d"], Lanes(4, last)) }}
}
