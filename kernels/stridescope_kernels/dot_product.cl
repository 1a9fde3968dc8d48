{# Adds one element of a matmul or convolution to `name`, term by term. The loop ends at a NaN, which no later term
   can change. #}
{% from "summation.cl" import declare_error, add_term %}
{% macro emit_dot_product(writer, gemm, name, group, row, column) %}
{% set coordinates, is_inside = gemm.get_lhs_index(group, gemm.emit_lhs_row(row), "tap", "d") %}
{% set is_compensated = writer.result_dtype[0] == "f" and is_long_dot_product(gemm.depth * gemm.tap_count) %}
{{ declare_error(is_compensated, gemm.term_type, name) }}
#pragma unroll 1
for (int tap = 0; tap < {{ gemm.tap_count }}; tap++) {
    #pragma unroll 1
    for (int d = 0; d < {{ writer.format_size(gemm.depth) }} && {{ name }} == {{ name }} && {{ is_inside or "true" }}; d++) {
        {{ add_term(is_compensated, gemm.term_type, name, gemm.emit_lhs_element(coordinates, group, row) ~ " * " ~ gemm.emit_rhs_element(group, "(tap * %s + d)" % writer.format_size(gemm.depth) if gemm.tap_count > 1 else "d", "tap", "d", column)) }}
    }
}
{% endmacro %}
