{# Computes a matmul or a convolution of one row, which is bound by reading the weights. They are packed as for the
   tensor cores: a warp loads 16 bytes per work-item from each panel of 8 columns, and the warps take slices of the
   depth. As many weights as the registers hold are loaded before the input is awaited. #}
{% set R, C, pitch, group_threads, stored_slice_count = 1, tile.columns, tile.columns, 32 * tile.slice_count, tile.slice_count %}
{% set max_batch, has_spare_registers, is_f32 = 1, true, false %}
{% set chunk_count = ceil_divide(gemm.depth, chunk) %}
{% set step_count, stride = chunk_count * gemm.tap_count, tile.prefetch_depth * tile.slice_count %}
{% import "gemm_epilogue.cl" as epilogue with context %}
{% import "gemm_row_scales.cl" as scales with context %}
{{ writer.set_grid(ceil_divide(gemm.column_count, C), gemm.group_count, group_size=group_threads) }}
{{ writer.declare_local("float4", scratch_tile=tile.slice_count * C // 4) }}
const int local_id = get_local_id(0), t = local_id % 4, slice = local_id / 32, group = get_group_id(1);
const int first_row = 0, first_column = get_group_id(0) * {{ C }};
{% for n in range(tile.panel_count) %}
const int column{{ n }} = min(first_column + {{ 8 * n }}, {{ writer.format_size((gemm.column_count - 1) // 8 * 8) }});
global const uint4* panel{{ n }} = (global const uint4*)(in1 + ({{ gemm.rhs.emit_address(gemm.get_rhs_index("group", "0", "0", "column%d" % n)) }})) + local_id % 32;
{% endfor %}
uint4 left[{{ tile.prefetch_depth }}], right[{{ tile.prefetch_depth }}][{{ tile.panel_count }}];
float4 sums[{{ tile.panel_count }}] = {0};
{{ scales.declare_squares(1, tile.slice_count) }}
{% macro fetch_rhs(stage, step) %}
{% for n in range(tile.panel_count) %}
right[{{ stage }}][{{ n }}] = 0;
if ({{ step }} < {{ writer.format_size(step_count) }}) {
    right[{{ stage }}][{{ n }}] = panel{{ n }}[({{ step }}) * 32];
}
{% endfor %}
{% endmacro %}
{% macro fetch_lhs(stage, step) %}
{
    const int step = {{ step }}, tap = {{ "step / %s" % writer.format_size(chunk_count) if gemm.tap_count > 1 else 0 }}, d = (step - tap * {{ writer.format_size(chunk_count) }}) * {{ chunk }} + t * {{ chunk // 4 }};
    {% set index, is_inside = gemm.get_lhs_index("group", "row", "tap", "d") %}
    left[{{ stage }}] = 0;
    if (step < {{ writer.format_size(step_count) }} & {{ "d < %s" % writer.format_size(gemm.depth) if gemm.depth % chunk != 0 else "true" }} & {{ is_inside | replace("&&", "&") or "true" }}) {
        left[{{ stage }}] = *(global const uint4*)(in0 + ({{ gemm.lhs.emit_address(index) }}));
    }
}
{% endmacro %}
{% for stage in range(tile.prefetch_depth) %}
{{ fetch_rhs(stage, "slice + %d" % (stage * tile.slice_count)) }}
{% endfor %}
{{ epilogue.prefetch_constants() }}
{{ writer.emit_input_wait() }}
const int row = {{ gemm.emit_lhs_row("0") }};
{% for stage in range(tile.prefetch_depth) %}
{{ fetch_lhs(stage, "slice + %d" % (stage * tile.slice_count)) }}
{% endfor %}
{{ epilogue.start() }}
#pragma unroll 1
for (int first = 0; first < {{ writer.format_size(step_count) }}; first += {{ stride }}) {
    {% for stage in range(tile.prefetch_depth) %}
    {% for n in range(tile.panel_count) %}
    {% if chunk == 16 %}
    sums[{{ n }}] += as_float4(left[{{ stage }}]) * as_float4(right[{{ stage }}][{{ n }}]);
    {% else %}
    {% for half in ("lo", "hi") %}
    sums[{{ n }}] += unpack_f16x4(left[{{ stage }}].{{ half }}) * unpack_f16x4(right[{{ stage }}][{{ n }}].{{ half }});
    {% endfor %}
    {% endif %}
    {% endfor %}
    {{ scales.add_unit(0, "left[%d]" % stage) }}
    {% if step_count is not integer or step_count > stride %}
    {{ fetch_rhs(stage, "first + slice + %d" % (stride + stage * tile.slice_count)) }}
    {{ fetch_lhs(stage, "first + slice + %d" % (stride + stage * tile.slice_count)) }}
    {% endif %}
    {% endfor %}
}
{% for n in range(tile.panel_count) %}
float sum{{ n }} = sums[{{ n }}].x + sums[{{ n }}].y + (sums[{{ n }}].z + sums[{{ n }}].w);
{% endfor %}
{% for bit in (1, 2) %}
{% for n in range(tile.panel_count) %}
sum{{ n }} += shuffle_xor(sum{{ n }}, {{ bit }});
{% endfor %}
{% endfor %}
{{ scales.store_slice_squares([0], "local_id % 32 == 0") }}
if (t == 0) {
    {% for n in range(tile.panel_count) %}
    ((local float*)scratch_tile)[slice * {{ C }} + {{ 8 * n }} + local_id % 32 / 4] = sum{{ n }};
    {% endfor %}
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ scales.merge_slices(group_threads) }}
{{ epilogue.store_tile() }}
