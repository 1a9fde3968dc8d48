{# Computes a matmul or an implicit-GEMM convolution on NVIDIA tensor cores. Each warp loads its operands directly
   from global memory, 16 bytes per work-item, as fragments; the order of the depth does not affect the sum. The
   main loop therefore has no barrier, and the slices of the depth are added at the end. Requires packed constant
   weights. An lhs that is not aligned along the depth is gathered, in units of four elements. #}
{% set R, C, pitch = tile.rows, tile.columns, tile.columns + 8 %}
{% set M, N, group_threads = tile.warp_rows // 8, tile.warp_columns // 8, 32 * tile.warp_count %}
{% set chunk_count = ceil_divide(gemm.depth, chunk) %}
{% set step_count = units.step_count if units.is_gathered else writer.format_size(chunk_count * gemm.tap_count) %}
{% set has_f16_lhs, has_f16_rhs = gemm.lhs.tensor.dtype == "f16", gemm.rhs.tensor.dtype == "f16" %}
{% set rhs_type = "uint2" if units.is_gathered and has_f16_rhs else "uint4" %}
{% set T = gemm.term_type %}
{% set is_f32, stored_slice_count, max_batch = chunk == 16 and not (has_f16_lhs and has_f16_rhs), tile.resident_slice_count, 4 %}
{% set has_spare_registers = tile.estimate_registers("f32" if is_f32 else "f16") <= 200 and R * C <= 8 * group_threads %}
{% import "gemm_epilogue.cl" as epilogue with context %}
{% import "gemm_row_scales.cl" as scales with context %}
{{ writer.set_grid(ceil_divide(bounded_rows, R) * ceil_divide(gemm.column_count, C), gemm.group_count, group_size=group_threads, is_standalone=is_standalone) }}
{{ writer.declare_local(T ~ "4", scratch_tile=tile.resident_slice_count * R * pitch // 4) }}
const int local_id = get_local_id(0), g = local_id % 32 / 4, t = local_id % 4, warp = local_id / 32, group = get_group_id(1);
{% set coordinates = writer.unravel_index("(int)get_group_id(0)", [ceil_divide(gemm.column_count, C), ceil_divide(gemm.row_count, R)]) %}
const int first_column = {{ coordinates[0] }} * {{ C }}, first_row = {{ coordinates[1] }} * {{ R }};
const int slice = warp / {{ tile.row_warp_count * tile.column_warp_count }};
const int warp_row = warp % {{ tile.row_warp_count }} * {{ tile.warp_rows }}, warp_column = warp / {{ tile.row_warp_count }} % {{ tile.column_warp_count }} * {{ tile.warp_columns }};
{% for m in range(M) %}
const int row{{ m }} = {{ gemm.emit_lhs_row("min(first_row + warp_row + %d + g, %s)" % (8 * m, writer.format_size(gemm.row_count - 1))) }};
{% endfor %}
{% for n in range(N) %}
const int column{{ n }} = min(first_column + warp_column + {{ 8 * n }}, {{ writer.format_size((gemm.column_count - 1) // 8 * 8) }});
global const {{ rhs_type }}* panel{{ n }} = (global const {{ rhs_type }}*)(in1 + ({{ gemm.rhs.emit_address(gemm.get_rhs_index("group", "0", "0", "column%d" % n)) }})) + {{ "8 * t + g" if units.is_gathered else "local_id % 32" }};
{% endfor %}
uint4 left[{{ prefetch_depth }}][{{ M }}];
{{ rhs_type }} right[{{ prefetch_depth }}][{{ N }}];
{{ T }}4 sums[{{ M // 2 }}][{{ N }}] = {0};
{{ scales.declare_squares(M, tile.slice_count) }}
{% macro gather(stage, has_rhs, has_lhs) %}
const int unit = 4 * step + t;
{% for n in range(N) if has_rhs %}
right[{{ stage }}][{{ n }}] = 0;
if ({{ units.emit_is_stored("unit") }}) {
    right[{{ stage }}][{{ n }}] = panel{{ n }}[step * 32];
}
{% endfor %}
{% for m in range(M) if has_lhs %}
{% for lane in range(1 if units.has_vector_loads else 4) %}
{% set index, is_inside = units.get_lhs_index("row%d" % m, "unit", lane) %}
{% set source, condition = "in0 + (%s)" % gemm.lhs.emit_address(index), is_inside | replace("&&", "&") %}
{% if units.has_vector_loads %}
left[{{ stage }}][{{ m }}] = 0;
if ({{ condition }}) {
    left[{{ stage }}][{{ m }}] = *(global const uint4*)({{ source }});
}
{% else %}
left[{{ stage }}][{{ m }}].s{{ lane }} = load_{{ gemm.lhs.storage_type }}_if({{ source }}, {{ condition }});
{% endif %}
{% endfor %}
{% endfor %}
{% endmacro %}
{% macro fetch(stage, step, has_rhs=true, has_lhs=true) %}
if ({{ step }} < {{ step_count }}) {
    const uint step = {{ step }};
    {% if units.is_gathered %}
    {{ gather(stage, has_rhs, has_lhs) }}
    {% else %}
    const int tap = {{ "step / %s" % writer.format_size(chunk_count) if gemm.tap_count > 1 else 0 }}, d = (step - tap * {{ writer.format_size(chunk_count) }}) * {{ chunk }} + t * {{ chunk // 4 }};
    {% for n in range(N) if has_rhs %}
    right[{{ stage }}][{{ n }}] = panel{{ n }}[step * 32];
    {% endfor %}
    {% for m in range(M) if has_lhs %}
    {% set index, is_inside = gemm.get_lhs_index("group", "row%d" % m, "tap", "d") %}
    left[{{ stage }}][{{ m }}] = {{ "padding.x" if T == "int" else 0 }};
    if ({{ "d < %s" % writer.format_size(gemm.depth) if gemm.depth % chunk != 0 else "true" }} & {{ is_inside | replace("&&", "&") or "true" }}) {
        {% if T == "int" %}
        global const uint2* halves = (global const uint2*)(in0 + ({{ gemm.lhs.emit_address(index) }}));
        left[{{ stage }}][{{ m }}] = (uint4)(halves[0], halves[1]);
        {% else %}
        left[{{ stage }}][{{ m }}] = *(global const uint4*)(in0 + ({{ gemm.lhs.emit_address(index) }}));
        {% endif %}
    }
    {% endfor %}
    {% endif %}
}
{% endmacro %}
{% for stage in range(prefetch_depth) %}
{{ fetch(stage, "slice + %d" % (stage * tile.slice_count), has_lhs=false) }}
{% endfor %}
{{ epilogue.prefetch_constants() }}
{{ writer.emit_input_wait() }}
{% if T == "int" %}
// The padding is the zero point, and the product of rows of zero points is subtracted from every sum.
const uint2 padding = (uchar){{ gemm.emit_zero_point(0, "0", "0", "0") }} * 0x01010101u;
int4 corrections[{{ N }}] = {0};
{% endif %}
{% for stage in range(prefetch_depth) %}
{{ fetch(stage, "slice + %d" % (stage * tile.slice_count), has_rhs=false) }}
{% endfor %}
{{ epilogue.start() }}
#pragma unroll 1
for (int first = slice; first < {{ step_count }}; first += {{ prefetch_depth * tile.slice_count }}) {
    {% for stage in range(prefetch_depth) %}
    if (first + {{ stage * tile.slice_count }} < {{ step_count }}) {
        #pragma unroll
        for (int m = 0; m < {{ M // 2 }}; m++) {
            #pragma unroll
            for (int n = 0; n < {{ N }}; n++) {
                const uint4 upper = left[{{ stage }}][2 * m], lower = left[{{ stage }}][2 * m + 1];
                const {{ rhs_type }} columns = right[{{ stage }}][n];
                {% if units.is_gathered and has_f16_lhs and has_f16_rhs %}
                sums[m][n] = mma_f16(upper.even | upper.odd << 16, lower.even | lower.odd << 16, columns, sums[m][n]);
                {% elif units.is_gathered and has_f16_rhs %}
                // f16 weights are exact in TF32, so only the lhs needs a correction term.
                const uint4 weights = as_uint4(unpack_f16x4(columns));
                {% for half in ("lo", "hi") %}
                {% for part in ("get_tf32_residual", "round_to_tf32") %}
                sums[m][n] = mma_tf32({{ part }}(upper.{{ half }}), {{ part }}(lower.{{ half }}), weights.{{ half }}, sums[m][n]);
                {% endfor %}
                {% endfor %}
                {% elif has_f16_lhs and is_f32 %}
                const uint4 wide_upper = widen_f16x4(upper), wide_lower = widen_f16x4(lower);
                sums[m][n] += mma_f32(wide_upper.hi, wide_lower.hi, columns.hi, mma_f32(wide_upper.lo, wide_lower.lo, columns.lo, 0));
                {% elif is_f32 %}
                // Tensor cores round their sums toward zero, so the long sum is accumulated outside them.
                sums[m][n] += mma_f32(upper.hi, lower.hi, columns.hi, mma_f32(upper.lo, lower.lo, columns.lo, 0));
                {% else %}
                {% set mma = "mma_" ~ gemm.lhs.tensor.dtype %}
                sums[m][n] = {{ mma }}(upper.hi, lower.hi, columns.hi, {{ mma }}(upper.lo, lower.lo, columns.lo, sums[m][n]));
                {% if T == "int" %}
                if (m == 0 && padding.x) {
                    corrections[n] = {{ mma }}(padding, padding, columns.hi, {{ mma }}(padding, padding, columns.lo, corrections[n]));
                }
                {% endif %}
                {% endif %}
            }
        }
        {% for m in range(M) %}
        {{ scales.add_unit(m, "left[%d][%d]" % (stage, m)) }}
        {% endfor %}
    }
    {{ fetch(stage, "first + %d" % ((stage + prefetch_depth) * tile.slice_count)) }}
    {% endfor %}
}
{{ scales.store_slice_squares(number_names("warp_row + g + 8 * ", M), "t == 0 && warp_column == 0") }}
local {{ T }}2* thread_sums = (local {{ T }}2*)scratch_tile + ((slice % {{ tile.resident_slice_count }} * {{ R }} + warp_row + g) * {{ pitch }} + warp_column) / 2 + t;
{% for iteration in range(ceil_divide(tile.slice_count, tile.resident_slice_count)) %}
if (slice / {{ tile.resident_slice_count }} == {{ iteration }}) {
    #pragma unroll
    for (int m = 0; m < {{ M // 2 }}; m++) {
        #pragma unroll
        for (int n = 0; n < {{ N }}; n++) {
            thread_sums[m * {{ 8 * pitch }} + 4 * n] {{ "+=" if iteration else "=" }} sums[m][n].lo{{ " - corrections[n].lo" if T == "int" }};
            thread_sums[m * {{ 8 * pitch }} + {{ 4 * pitch }} + 4 * n] {{ "+=" if iteration else "=" }} sums[m][n].hi{{ " - corrections[n].hi" if T == "int" }};
        }
    }
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endfor %}
{{ scales.merge_slices(group_threads) }}
{{ epilogue.store_tile() }}
