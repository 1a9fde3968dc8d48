{# Stores a tile of a tensor-core matmul from `scratch_tile`, which holds one array of sums for each slice of the
   depth. A work-item keeps one vector of columns, and takes a line, which is a row, in each pass. If the result is
   contiguous along the rows instead, the roles are swapped. The caller imports this file with R, C, pitch,
   group_threads, stored_slice_count, max_batch, has_spare_registers and is_f32 in its context. #}
{% from "dot_product.cl" import emit_dot_product %}
{% set has_column_vectors = out.is_aligned(gemm.result_axis, 4) and gemm.column_count % 4 == 0 %}
{% set row_axis = out.rank - (2 if gemm.result_axis == out.rank - 1 else 1) %}
{% set is_transposed = not has_column_vectors and not is_normalized and not op.is_quantized and R >= 16 and group_threads >= 2 * R and out.shape[row_axis] % 4 == 0 and out.is_aligned(row_axis, 4) %}
{% set lanes = Lanes(4, row_axis) if is_transposed else Lanes(4 if has_column_vectors else 1, gemm.result_axis) %}
{% set line_count, line_length = (C, R) if is_transposed else (R, C) %}
{% set first_line, first_position = ("first_column", "first_row") if is_transposed else ("first_row", "first_column") %}
{% set line_total, position_total = (gemm.column_count, gemm.row_count) if is_transposed else (gemm.row_count, gemm.column_count) %}
{% set sum_type = gemm.term_type ~ (4 if lanes.width > 1 else "") %}
{% set vectors_per_line = line_length // lanes.width %}
{% set lines_per_pass = [group_threads // vectors_per_line, line_count] | min %}
{% set pass_count = ceil_divide(line_count, lines_per_pass) %}
{% set batch = ceil_divide(pass_count, ceil_divide(pass_count, max_batch)) %}
{% set is_early = has_spare_registers and batch == pass_count and batch * (writer.inputs | length - writer.operands | length) <= 2 * max_batch %}

{# The caller receives the row and the column. #}
{% macro with_coordinates(line, position) %}
{{ caller(position, line) if is_transposed else caller(line, position) }}
{% endmacro %}

{% macro declare_position() %}
{% if is_transposed %}
{# A warp takes 16 rows of 8 columns, which limits the bank conflicts. #}
const int tile_vector = local_id / 32 % {{ R // 16 }} * 4 + local_id % 4, tile_line = local_id / {{ 2 * R }} * 8 + local_id / 4 % 8;
{% else %}
const int tile_vector = local_id % {{ vectors_per_line }}, tile_line = local_id / {{ vectors_per_line }};
{% endif %}
const int out_position = min({{ first_position }} + tile_vector * {{ lanes.width }}, {{ writer.format_size(position_total - lanes.width) }});
{% endmacro %}

{% macro read_batch(first_pass) %}
{% for pass in range(batch) %}
const int out_line{{ pass }} = min({{ first_line }} + tile_line + ({{ first_pass }} + {{ pass }}) * {{ lines_per_pass }}, {{ writer.format_size(line_total - 1) }});
{% call(row, column) with_coordinates("out_line%d" % pass, "out_position") %}
{{ writer.emit_epilogue_reads(gemm.get_result_index("group", row, column), lanes, "_%d" % pass) }}
{% endcall %}
{% endfor %}
{% endmacro %}

{# Reads the epilogue's operands before the main loop, which hides their latency, if they need few registers. #}
{% macro start() %}
{% if is_early %}
{{ declare_position() }}
{{ read_batch(0) }}
{% endif %}
{% endmacro %}

{# Prefetches the constants that the epilogue reads. #}
{% macro prefetch_constants() %}
if (local_id < {{ C // 8 }}) {
    const int row = first_row, column = min(first_column + 8 * local_id, {{ writer.format_size(gemm.column_count - 1) }});
    {{ writer.emit_constant_prefetch(gemm.get_result_index("group", "row", "column")) }}
}
{% endmacro %}

{% macro declare_sum(line) %}
{{ sum_type }} sum = 0;
#pragma unroll
for (int s = 0; s < {{ stored_slice_count }}; s++) {
    {% if is_transposed %}
    local const {{ gemm.term_type }}* first = (local {{ gemm.term_type }}*)scratch_tile + (s * {{ R }} + 4 * tile_vector) * {{ pitch }} + {{ line }};
    sum += ({{ sum_type }})(first[0], first[{{ pitch }}], first[{{ 2 * pitch }}], first[{{ 3 * pitch }}]);
    {% else %}
    sum += ((local {{ sum_type }}*)scratch_tile)[(s * {{ R }} + {{ line }}) * {{ pitch // lanes.width }} + tile_vector];
    {% endif %}
}
{% if is_normalized %}
const float row_scale = row_scales[{{ line }}];
sum *= row_scale;
{% endif %}
{% endmacro %}

{% macro store_tile() %}
{{ declare_position() if not is_early }}
const int stored_line_count = min({{ line_count }}, {{ writer.format_size(line_total) }} - {{ first_line }});
if (tile_line < {{ lines_per_pass }} && {{ first_position }} + tile_vector * {{ lanes.width }} < {{ writer.format_size(position_total) }}) {
    bool is_finite = true;
    #pragma unroll 1
    for (int first_pass = 0; first_pass < {{ pass_count }}; first_pass += {{ batch }}) {
        {{ read_batch("first_pass") if not is_early }}
        {% for pass in range(batch) %}
        {% set line = "tile_line + (first_pass + %d) * %d" % (pass, lines_per_pass) %}
        {
            {{ declare_sum("min(%s, %d)" % (line, line_count - 1)) }}
            if ({{ line }} < stored_line_count) {
                {% if is_f32 %}
                is_finite &= {{ "all(isfinite(sum))" if lanes.width > 1 else "isfinite(sum)" }};
                {% endif %}
                {% call(row, column) with_coordinates("out_line%d" % pass, "out_position") %}
                {{ writer.emit_store("sum", gemm.get_result_index("group", row, column), lanes, "_%d" % pass) }}
                {% endcall %}
            }
        }
        {% endfor %}
    }
    {% if is_f32 %}
    // The correction term of an infinite operand is NaN, so such an element is computed again directly.
    #pragma unroll 1
    for (int line = {{ first_line }} + tile_line; !is_finite && line < {{ first_line }} + stored_line_count; line += {{ lines_per_pass }}) {
        {{ declare_sum("line - " ~ first_line) }}
        #pragma unroll 1
        for (int position = out_position; position < out_position + {{ lanes.width }}; position++{{ ", sum = sum.yzwx" if lanes.width > 1 }}) {
            if (!isfinite(sum{{ ".x" if lanes.width > 1 }})) {
                float direct_sum = 0;
                {% call(row, column) with_coordinates("line", "position") %}
                {{ emit_dot_product(writer, gemm, "direct_sum", "group", row, column) }}
                {{ writer.emit_store("direct_sum * row_scale" if is_normalized else "direct_sum", gemm.get_result_index("group", row, column)) }}
                {% endcall %}
            }
        }
    }
    {% endif %}
}
{% endmacro %}
