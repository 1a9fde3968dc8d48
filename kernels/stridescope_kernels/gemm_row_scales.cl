{# Macros with which a tensor-core matmul applies RMS normalization to its lhs. It sums each row's squares as it loads
   the row, and the epilogue multiplies the products by `row_scales`. The macros emit nothing for another matmul. #}
{% macro declare_squares(count, slice_count=0) %}
{% if is_normalized %}
{{ writer.declare_local("float", row_scales=tile.rows) }}
{{ writer.declare_local("float", slice_squares=slice_count * tile.rows) if slice_count }}
float squares[{{ count }}] = {0};
{% endif %}
{% endmacro %}

{# Adds 16 bytes of a row to `squares[index]`. #}
{% macro add_unit(index, unit) %}
{% if is_normalized %}
{
    const uint4 bits = as_uint4({{ unit }});
    {% for vector in (["unpack_f16x4(bits.lo)", "unpack_f16x4(bits.hi)"] if gemm.lhs.tensor.dtype == "f16" else ["as_float4(bits)"]) %}
    squares[{{ index }}] += dot({{ vector }}, {{ vector }});
    {% endfor %}
}
{% endif %}
{% endmacro %}

{# Sums `squares[index]` over `count` adjacent work-items. #}
{% macro combine_squares(index, count) %}
{% for bit in (1, 2, 4) if bit < count %}
squares[{{ index }}] += shuffle_xor(squares[{{ index }}], {{ bit }});
{% endfor %}
{% endmacro %}

{% macro store_scale(tile_row, total) %}
row_scales[{{ tile_row }}] = rsqrt({{ total }} * {{ writer.format_number(1 / gemm.depth) }} + {{ writer.format_number(op.epsilon) }});
{% endmacro %}

{# For a tile whose warps take slices of the depth. Four work-items hold each of `rows`. A barrier must follow, and
   then `merge_slices`. #}
{% macro store_slice_squares(rows, is_writer) %}
{% for row in rows if is_normalized %}
{{ combine_squares(loop.index0, 4) }}
if ({{ is_writer }}) {
    slice_squares[slice * {{ tile.rows }} + {{ row }}] = squares[{{ loop.index0 }}];
}
{% endfor %}
{% endmacro %}

{% macro merge_slices(thread_count) %}
{% if is_normalized %}
for (int tile_row = local_id; tile_row < {{ tile.rows }}; tile_row += {{ thread_count }}) {
    float total = 0;
    #pragma unroll
    for (int s = 0; s < {{ tile.slice_count }}; s++) {
        total += slice_squares[s * {{ tile.rows }} + tile_row];
    }
    {{ store_scale("tile_row", "total") }}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
{% endmacro %}
