{# Computes a matmul or an implicit-GEMM convolution on any GPU. A work-group stages tiles of both operands in local
   memory, and fetches the next tiles while it multiplies. The depth is split among slices of the work-group, so
   that a small output still occupies the device. Requires work-groups of 256. #}
{% set R, C, D = tile.rows, tile.columns, tile.depth %}
{% set thread_count = (R // tile.thread_rows) * (C // tile.thread_columns) %}
{% set group_threads = thread_count * tile.slice_count %}
{% set lhs_load_count, rhs_load_count = ceil_divide(R * D, group_threads), ceil_divide(C * D, group_threads) %}
{% set pitch, T = R + 4, gemm.term_type %}
{% set term_count = gemm.depth * gemm.tap_count %}
{% set tap, d = ("(step / %s)" % writer.format_size(gemm.depth), "(step %% %s)" % writer.format_size(gemm.depth)) if gemm.tap_count > 1 else ("0", "step") %}
{{ writer.set_grid(ceil_divide(gemm.row_count, R), ceil_divide(gemm.column_count, C), gemm.group_count, group_size=group_threads) }}
{{ writer.declare_local(T ~ "4", scratch_tile=[D * (pitch + C), tile.slice_count * R * C] | max // 4) }}
local {{ T }}* lhs_tile = (local {{ T }}*)scratch_tile;
local {{ T }}* rhs_tile = lhs_tile + {{ D * pitch }};
const int local_id = get_local_id(0), group = get_group_id(2);
const int first_row = get_group_id(0) * {{ R }}, first_column = get_group_id(1) * {{ C }};
const int slice = local_id / {{ thread_count }}, thread_row = local_id % {{ thread_count }} / {{ C // tile.thread_columns }}, thread_column = local_id % {{ C // tile.thread_columns }};
{{ T }} lhs_next[{{ lhs_load_count }}], rhs_next[{{ rhs_load_count }}];
{{ T }}4 sums[{{ tile.thread_rows }}];
#pragma unroll
for (int r = 0; r < {{ tile.thread_rows }}; r++) {
    sums[r] = 0;
}
{% set is_long = T == "float" and is_long_dot_product(term_count) %}
{% if is_long %}
{{ T }}4 totals[{{ tile.thread_rows }}] = {0}, errors[{{ tile.thread_rows }}] = {0};
{% endif %}
{% macro fetch(first) %}
#pragma unroll
for (int j = 0; j < {{ lhs_load_count }}; j++) {
    const int step = {{ first }} + local_id % {{ D }};
    const int row = min(first_row + local_id / {{ D }} + j * {{ group_threads // D }}, {{ writer.format_size(gemm.row_count - 1) }});
    {% set coordinates, is_inside = gemm.get_lhs_index("group", gemm.emit_lhs_row("row"), tap, d) %}
    lhs_next[j] = {{ "step < %s" % writer.format_size(term_count) if term_count % D != 0 else "true" }} && {{ is_inside or "true" }} ? {{ gemm.emit_lhs_element(coordinates, "group", "row") }} : 0;
}
#pragma unroll
for (int j = 0; j < {{ rhs_load_count }}; j++) {
    const int step = {{ first }} + local_id / {{ C }} + j * {{ group_threads // C }};
    const int column = min(first_column + local_id % {{ C }}, {{ writer.format_size(gemm.column_count - 1) }});
    rhs_next[j] = {{ "step < %s" % writer.format_size(term_count) if term_count % D != 0 else "true" }} ? {{ gemm.emit_rhs_element("group", "step", tap, d, "column") }} : 0;
}
{% endmacro %}
{{ fetch("0") }}
for (int first = 0; first < {{ writer.format_size(term_count) }}; first += {{ D }}) {
    #pragma unroll
    for (int j = 0; j < {{ lhs_load_count }}; j++) {
        lhs_tile[local_id % {{ D }} * {{ pitch }} + local_id / {{ D }} + j * {{ group_threads // D }}] = lhs_next[j];
    }
    #pragma unroll
    for (int j = 0; j < {{ rhs_load_count }}; j++) {
        rhs_tile[local_id + j * {{ group_threads }}] = rhs_next[j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (first + {{ D }} < {{ writer.format_size(term_count) }}) {
        {{ fetch("first + %d" % D) }}
    }
    #pragma unroll
    for (int j = 0; j < {{ D // tile.slice_count }}; j++) {
        const int step = j * {{ tile.slice_count }} + slice;
        const {{ T }}4 right = scratch_tile[{{ D * pitch // 4 }} + step * {{ C // 4 }} + thread_column];
        {% for q in range(tile.thread_rows // 4) %}
        const {{ T }}4 left{{ q }} = scratch_tile[step * {{ pitch // 4 }} + thread_row * {{ tile.thread_rows // 4 }} + {{ q }}];
        {% for lane in "xyzw" %}
        sums[{{ 4 * q + loop.index0 }}] += left{{ q }}.{{ lane }} * right;
        {% endfor %}
        {% endfor %}
    }
    {% if is_long %}
    if (first % {{ 16 * D }} == {{ 15 * D }}) {
        #pragma unroll
        for (int r = 0; r < {{ tile.thread_rows }}; r++) {
            COMPENSATED_ADD({{ T }}4, totals[r], errors[r], sums[r])
            sums[r] = 0;
        }
    }
    {% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);
}
#pragma unroll
for (int r = 0; r < {{ tile.thread_rows }}; r++) {
    scratch_tile[(slice * {{ R }} + thread_row * {{ tile.thread_rows }} + r) * {{ C // 4 }} + thread_column] = {{ "totals[r] + " if is_long }}sums[r];
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int cell = local_id; cell < {{ R * C }}; cell += {{ group_threads }}) {
    const int row = first_row + cell / {{ C }}, column = first_column + cell % {{ C }};
    if (row < {{ writer.format_size(gemm.row_count) }} && column < {{ writer.format_size(gemm.column_count) }}) {
        {{ T }} sum = 0;
        #pragma unroll
        for (int s = 0; s < {{ tile.slice_count }}; s++) {
            sum += lhs_tile[s * {{ R * C }} + cell];
        }
        {{ writer.emit_store("sum", gemm.get_result_index("group", "row", "column")) }}
    }
}
