{# Computes fused attention on a CPU with an online softmax. A work-item takes several tiles, each two vectors of
   queries, through blocks of 64 keys. Vectors run across queries, so the softmax needs no reduction across lanes. Keys
   and values may have any strides. Requires f32 or f16, and static head sizes. #}
{% set w, V, BLOCK = writer.target.lanes, 2, 64 %}
{% set U = 8 if w == 16 else 4 %}
{% from "summation.cl" import rescale_and_add %}
{% set is_long = is_long_dot_product(count) %}
{% set padded_width, key_pitch, value_pitch = ceil_divide(width, U) * U, ceil_divide(depth, w) * w, ceil_divide(width, w) * w %}
{# G tiles share each copied block, unless that would leave cores idle. #}
{% set min_part_count = ceil_divide(4 * writer.target.units, [product(batch | select("integer") | list), 1] | max) %}
{% set G = [[1024 // (depth + width + 1), 8] | min, 1] | max %}
{% set tile_count = ceil_divide(rows, V * w) %}
{% set part_count = minimum(tile_count, ceil_divide(tile_count, G * min_part_count) * min_part_count) %}
{% set head = writer.unravel_index("head", batch) %}
{% set lanes = Lanes(w, batch | length, "count") %}
{% macro for_each_sum() %}
#pragma unroll
for (int u = 0; u < {{ U }}; u++) {
    #pragma unroll
    for (int v = 0; v < {{ V }}; v++) {
        {{ caller() }}
    }
}
{% endmacro %}
{% macro declare_rows() %}
const int first_row = (first_tile + g) * {{ V * w }};
const int count = {{ writer.format_size(rows) }} - (first_row + v * {{ w }}), row = first_row + (count > 0 ? v * {{ w }} : 0);
{% endmacro %}
{# Rows of the model's keys and values are often a multiple of 1 KiB apart, so they would share few cache sets. #}
{% macro copy_block(name, size, get_index, axis) %}
#pragma nounroll
for (int d = 0; d < {{ size }}; d += {{ w }}) {
    const int count = {{ size }} - d;
    {{ (keys if name == "key" else values).emit_read("x", head + get_index, Lanes(w, (batch | length) + axis, "count" if size % w else "")) }}
    {{ name }}_vectors[j][d / {{ w }}] = x;
}
{% endmacro %}
{{ writer.set_grid(part_count, product(batch)) }}
const int part = get_global_id(0), head = get_global_id(1), tile_count = {{ writer.format_size(ceil_divide(rows, V * w)) }};
const int first_tile = (long)part * tile_count / {{ writer.format_size(part_count) }};
const int end_tile = (part + 1L) * tile_count / {{ writer.format_size(part_count) }};
float{{ w }} query[{{ G }}][{{ depth }}][{{ V }}], result[{{ G }}][{{ padded_width }}][{{ V }}], score[{{ BLOCK }}][{{ V }}];
float{{ w }} running_max[{{ G }}][{{ V }}], total[{{ G }}][{{ V }}], rescale[{{ V }}], sum[{{ U }}][{{ V }}];
float{{ w }} key_vectors[{{ BLOCK }}][{{ key_pitch // w }}], value_vectors[{{ BLOCK }}][{{ value_pitch // w }}];
const float* key_block = (const float*)key_vectors;
const float* value_block = (const float*)value_vectors;
{% if is_long %}
float{{ w }} result_error[{{ G }}][{{ padded_width }}][{{ V }}] = {0}, total_error[{{ G }}][{{ V }}] = {0};
{% endif %}
#pragma nounroll
for (int g = 0; g < end_tile - first_tile; g++) {
    #pragma nounroll
    for (int v = 0; v < {{ V }}; v++) {
        {{ declare_rows() }}
        #pragma nounroll
        for (int d = 0; d < {{ depth }}; d++) {
            {{ queries.emit_read("q", head + ["row", "d"], lanes) }}
            query[g][d][v] = q * {{ writer.format_number(op.scale) }};
        }
        for (int d = 0; d < {{ padded_width }}; d++) {
            result[g][d][v] = 0;
        }
        running_max[g][v] = -FLT_MAX;
        total[g][v] = 0;
    }
}
#pragma nounroll
for (int first = 0; first < {{ writer.format_size(count) }}; first += {{ BLOCK }}) {
    const int length = min({{ BLOCK }}, {{ writer.format_size(count) }} - first);
    #pragma nounroll
    for (int j = 0; j < (length + {{ U - 1 }}) / {{ U }} * {{ U }}; j++) {
        const int key = first + min(j, length - 1);
        {{ copy_block("key", depth, ["d", "key"], 0) }}
        {{ copy_block("value", width, ["key", "d"], 1) }}
    }
    #pragma nounroll
    for (int g = 0; g < end_tile - first_tile; g++) {
        #pragma nounroll
        for (int j = 0; j < length; j += {{ U }}) {
            {% call for_each_sum() %}sum[u][v] = 0;{% endcall %}
            #pragma unroll 2
            for (int d = 0; d < {{ depth }}; d++) {
                {% call for_each_sum() %}sum[u][v] += query[g][d][v] * key_block[(size_t)(j + u) * {{ key_pitch }} + d];{% endcall %}
            }
            {% call for_each_sum() %}score[j + u][v] = sum[u][v];{% endcall %}
        }
        #pragma nounroll
        for (int v = 0; v < {{ V }}; v++) {
            {{ declare_rows() }}
            float{{ w }} new_max = running_max[g][v];
            for (int j = 0; j < length; j++) {
                {% if mask %}
                {{ mask.emit_read("bias", head + ["row", "first + j"], lanes) }}
                score[j][v] += bias;
                {% endif %}
                new_max = score[j][v] > new_max ? score[j][v] : new_max;
            }
            rescale[v] = flushed_exp_float{{ w }}(running_max[g][v] - new_max);
            running_max[g][v] = new_max;
            float{{ w }} block_total = 0;
            #pragma nounroll
            for (int j = 0; j < length; j++) {
                score[j][v] = flushed_exp_float{{ w }}(score[j][v] - new_max);
                block_total += score[j][v];
            }
            {{ rescale_and_add(is_long, "float%d" % w, "total[g][v]", "total_error[g][v]", "rescale[v]", "block_total") }}
        }
        #pragma nounroll
        for (int d = 0; d < {{ width }}; d += {{ U }}) {
            {% call for_each_sum() %}sum[u][v] = 0;{% endcall %}
            #pragma nounroll
            for (int j = 0; j < length; j++) {
                {% call for_each_sum() %}sum[u][v] += score[j][v] * value_block[(size_t)j * {{ value_pitch }} + d + u];{% endcall %}
            }
            {% call for_each_sum() %}{{ rescale_and_add(is_long, "float%d" % w, "result[g][d + u][v]", "result_error[g][d + u][v]", "rescale[v]", "sum[u][v]") }}{% endcall %}
        }
    }
}
#pragma nounroll
for (int g = 0; g < end_tile - first_tile; g++) {
    #pragma nounroll
    for (int v = 0; v < {{ V }}; v++) {
        {{ declare_rows() }}
        #pragma nounroll
        for (int d = 0; d < {{ width }} && count > 0; d++) {
            const float{{ w }} value = {{ "total[g][v] > 0" if op.guarded else writer.format_size(count) }} ? result[g][d][v] / total[g][v] : (float{{ w }})0;
            {{ writer.emit_store("value", head + ["row", "d"], lanes) }}
        }
    }
}
