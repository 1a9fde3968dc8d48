{# Computes fused attention on any GPU with an online softmax. A work-group takes up to 8 queries, with up to 16
   work-items each, and stages one block of keys, then of values, in local memory. Requires f32 or f16, and static head
   sizes. #}
{% set max_head_size = [depth, width] | max %}
{% set ROWS, THREADS_PER_ROW, BLOCK = portable_tile %}
{% set group_threads, pitch, columns_per_thread = ROWS * THREADS_PER_ROW, max_head_size + 1, ceil_divide(width, THREADS_PER_ROW) %}
{% from "summation.cl" import rescale_and_add %}
{% set is_long = is_long_dot_product(count) %}
{% set head = writer.unravel_index("head", batch) %}
{% macro stage(source, length, is_transposed) %}
for (int cell = local_id; cell < {{ BLOCK * length }}; cell += {{ group_threads }}) {
    const int j = cell / {{ length }}, d = cell % {{ length }};
    staged[j * {{ pitch }} + d] = j < length ? {{ source.emit_element(head + (["d", "first + j"] if is_transposed else ["first + j", "d"])) }} : 0;
}
{% endmacro %}
{{ writer.set_grid(ceil_divide(rows, ROWS), product(batch), group_size=group_threads) }}
{{ writer.declare_local("float", query=ROWS * (depth + 1), staged=BLOCK * pitch, weights=ROWS * (BLOCK + 1), thread_maxima=group_threads) }}
const int local_id = get_local_id(0), head = get_group_id(1), thread_row = local_id / {{ THREADS_PER_ROW }}, thread_index = local_id % {{ THREADS_PER_ROW }};
const int requested_row = get_group_id(0) * {{ ROWS }} + thread_row, row = min(requested_row, {{ writer.format_size(rows - 1) }});
for (int d = thread_index; d < {{ depth }}; d += {{ THREADS_PER_ROW }}) {
    query[thread_row * {{ depth + 1 }} + d] = {{ queries.emit_element(head + ["row", "d"]) }} * {{ writer.format_number(op.scale) }};
}
float running_max = -FLT_MAX, total = 0, result[{{ columns_per_thread }}] = {0};
{% if is_long %}
float total_error = 0, result_error[{{ columns_per_thread }}] = {0};
{% endif %}
for (int first = 0; first < {{ writer.format_size(count) }}; first += {{ BLOCK }}) {
    const int length = min({{ BLOCK }}, {{ writer.format_size(count) }} - first);
    {{ stage(keys, depth, true) }}
    barrier(CLK_LOCAL_MEM_FENCE);
    float score[{{ BLOCK // THREADS_PER_ROW }}] = {0}, new_max = running_max;
    for (int d = 0; d < {{ depth }}; d++) {
        #pragma unroll
        for (int u = 0; u < {{ BLOCK // THREADS_PER_ROW }}; u++) {
            score[u] += query[thread_row * {{ depth + 1 }} + d] * staged[(u * {{ THREADS_PER_ROW }} + thread_index) * {{ pitch }} + d];
        }
    }
    #pragma unroll
    for (int u = 0; u < {{ BLOCK // THREADS_PER_ROW }}; u++) {
        const int j = u * {{ THREADS_PER_ROW }} + thread_index;
        score[u] = j < length ? score[u]{{ " + " ~ mask.emit_element(head + ["row", "first + j"]) if mask }} : -INFINITY;
        new_max = fmax(new_max, score[u]);
    }
    thread_maxima[local_id] = new_max;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < {{ THREADS_PER_ROW }}; other++) {
        new_max = fmax(new_max, thread_maxima[thread_row * {{ THREADS_PER_ROW }} + other]);
    }
    #pragma unroll
    for (int u = 0; u < {{ BLOCK // THREADS_PER_ROW }}; u++) {
        weights[thread_row * {{ BLOCK + 1 }} + u * {{ THREADS_PER_ROW }} + thread_index] = exp(score[u] - new_max);
    }
    {{ stage(values, width, false) }}
    barrier(CLK_LOCAL_MEM_FENCE);
    const float rescale = exp(running_max - new_max);
    running_max = new_max;
    float block_total = 0, block_result[{{ columns_per_thread }}] = {0};
    for (int j = 0; j < {{ BLOCK }}; j++) {
        const float weight = weights[thread_row * {{ BLOCK + 1 }} + j];
        block_total += weight;
        #pragma unroll
        for (int u = 0; u < {{ columns_per_thread }}; u++) {
            block_result[u] += weight * staged[j * {{ pitch }} + min(u * {{ THREADS_PER_ROW }} + thread_index, {{ width - 1 }})];
        }
    }
    {{ rescale_and_add(is_long, "float", "total", "total_error", "rescale", "block_total") }}
    #pragma unroll
    for (int u = 0; u < {{ columns_per_thread }}; u++) {
        {{ rescale_and_add(is_long, "float", "result[u]", "result_error[u]", "rescale", "block_result[u]") }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
#pragma unroll
for (int u = 0; u < {{ columns_per_thread }}; u++) {
    const int d = u * {{ THREADS_PER_ROW }} + thread_index;
    if (requested_row == row && d < {{ width }}) {
        const float value = {{ "total > 0" if op.guarded else writer.format_size(count) }} ? result[u] / total : 0;
        {{ writer.emit_store("value", head + ["row", "d"]) }}
    }
}
