{# Computes a matmul or an implicit-GEMM convolution with Hopper's warpgroup instructions, which read both operands
   from local memory. A stage holds eight 16-byte units of the depth for each row and column of the tile, in the
   128-byte swizzle. Two warpgroups take 64 rows each, or else half of each stage's depth. f16 operands are copied
   asynchronously into a ring of stages. f32 operands pass through registers, where they are split into a TF32
   part and a correction term. Requires packed constant weights. #}
{% import "warpgroup.cl" as warpgroup %}
{% set R, C, pitch, group_threads, stored_slice_count, max_batch = tile.rows, tile.columns, tile.pitch, 256, tile.slice_count, 8 %}
{% set has_spare_registers = C <= (64 if is_standalone or units.vector == 4 else 96) %}
{% set is_f32, stage_total, stage_size = units.vector == 4, units.stage_count, 8 * (R + C) %}
{% set lhs_pass_count, rhs_pass_count, product_count = R // 32, ceil_divide(C, 32), 4 // tile.slice_count %}
{% import "gemm_epilogue.cl" as epilogue with context %}
{% import "gemm_row_scales.cl" as scales with context %}
{{ writer.set_grid(ceil_divide(bounded_rows, R) * ceil_divide(gemm.column_count, C), gemm.group_count, group_size=256, is_standalone=is_standalone) }}
{{ writer.declare_local("float4", scratch_tile=tile.count_local_bytes(is_f32) // 16) }}
{% if is_standalone %}
asm volatile("{{ OCCUPANCY_MARKER }}{{ tile.count_resident_groups(is_f32) }}");
{% endif %}
local uint4* stages = (local uint4*)scratch_tile + (-get_local_address(scratch_tile) & 1023) / 16;
const int local_id = get_local_id(0), group = get_group_id(1);
{% set tile_counts = [ceil_divide(gemm.row_count, R), ceil_divide(gemm.column_count, C)] %}
{# The smaller operand is the one that is read repeatedly. #}
{% set coordinates = writer.unravel_index("(int)get_group_id(0)", tile_counts) if is_tall else writer.unravel_index("(int)get_group_id(0)", tile_counts[::-1])[::-1] %}
const int first_row = {{ coordinates[0] }} * {{ R }}, first_column = {{ coordinates[1] }} * {{ C }};
const int stage_unit = local_id % 8, stage_row = local_id / 8, slot = 8 * stage_row + (stage_unit ^ stage_row % 8);
{% for pass in range(rhs_pass_count) %}
const int column{{ pass }} = min(first_column + stage_row + {{ 32 * pass }}, {{ writer.format_size(gemm.column_count - 1) }});
const int panel{{ pass }} = {{ gemm.rhs.emit_address(gemm.get_rhs_index("group", "0", "0", "column%d" % pass)) }} + {{ units.emit_weight_offset("stage_unit") }};
{% endfor %}
{% for pass in range(lhs_pass_count) %}
const int row{{ pass }} = {{ gemm.emit_lhs_row("min(first_row + stage_row + %d, %s)" % (32 * pass, writer.format_size(gemm.row_count - 1))) }};
{% endfor %}
const ulong lhs_descriptor = create_descriptor(stages + local_id / 128 * {{ 512 if R == 128 else 4 }});
const ulong rhs_descriptor = create_descriptor(stages + {{ 8 * R }}{{ " + local_id / 128 * 4" if R == 64 }});
float sums[{{ C // 2 }}] = {0};
{{ scales.declare_squares(lhs_pass_count) }}
{{ epilogue.prefetch_constants() }}

{# Asynchronous copies bypass the cache, so rows beyond the end would all wait for the last row's memory. #}
{% macro emit_bound(first, pass, count, tile_size) %}
{{ " && %s + stage_row + %d < %s" % (first, 32 * pass, writer.format_size(count)) if count % tile_size != 0 }}
{%- endmacro %}
{# The caller receives the pass, the source pointer and the condition under which the unit is not zero. #}
{% macro for_each_rhs_unit(stage) %}
{% for pass in range(rhs_pass_count) %}
if ({{ "stage_row < %d" % (C % 32) if loop.last and C % 32 else "true" }}) {
    {{ caller(pass, "in1 + (panel%d + (%s) * %d)" % (pass, stage, 64 * units.vector), units.emit_is_stored("8 * (%s) + stage_unit" % stage) ~ emit_bound("first_column", pass, gemm.column_count, C)) }}
}
{% endfor %}
{% endmacro %}
{% macro for_each_lhs_unit(stage) %}
{
    const int unit = 8 * ({{ stage }}) + stage_unit;
    {% for pass in range(lhs_pass_count) %}
    {% set index, is_inside = units.get_lhs_index("row%d" % pass, "unit") %}
    {{ caller(pass, "in0 + (%s)" % gemm.lhs.emit_address(index), is_inside ~ emit_bound("first_row", pass, gemm.row_count, R)) }}
    {% endfor %}
}
{% endmacro %}

{% if not is_f32 %}
{% set pending_count = 1 if tile.stage_count > 3 else 0 %}
{% set distance = stage_total if stage_total <= tile.stage_count else tile.stage_count - 1 - pending_count %}
{% macro copy_rhs(stage, target) %}
{% call(pass, source, is_inside) for_each_rhs_unit(stage) %}
copy_async(stages + {{ target }} * {{ stage_size }} + {{ 8 * R + 256 * pass }} + slot, {{ source }}, {{ is_inside }});
{% endcall %}
{% endmacro %}
{% macro copy_lhs(stage, target) %}
{% call(pass, source, is_inside) for_each_lhs_unit(stage) %}
copy_async(stages + {{ target }} * {{ stage_size }} + {{ 256 * pass }} + slot, {{ source }}, {{ is_inside }});
{% endcall %}
{% endmacro %}
#pragma unroll 1
for (int stage = 0; stage < {{ distance }}; stage++) {
    {{ copy_rhs("stage", "stage") }}
{% if not is_standalone %}
}
{{ writer.emit_input_wait() }}
#pragma unroll 1
for (int stage = 0; stage < {{ distance }}; stage++) {
{% endif %}
    {{ copy_lhs("stage", "stage") }}
    COMMIT_COPIES();
}
{{ epilogue.start() }}
#pragma unroll 1
for (uint stage = 0; stage < {{ stage_total }}; stage++) {
    WAIT_FOR_COPIES({{ distance - 1 }});
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint offset = stage % {{ tile.stage_count }} * {{ stage_size }};
    {{ warpgroup.start_products() }}
    {% for product in range(product_count) %}
    {{ warpgroup.emit_product("f16", C, "lhs_descriptor + (offset + %d)" % (2 * product), "rhs_descriptor + (offset + %d)" % (2 * product)) }}
    {% endfor %}
    {{ warpgroup.commit_products() }}
    {% if distance < stage_total %}
    if (stage < {{ stage_total - distance }}) {
        const int next = stage + {{ distance }}, target = (stage + {{ distance }}) % {{ tile.stage_count }};
        {{ copy_lhs("next", "target") }}
        {{ copy_rhs("next", "target") }}
    }
    {% endif %}
    COMMIT_COPIES();
    {% for pass in range(lhs_pass_count) %}
    {{ scales.add_unit(pass, "stages[offset + %d + slot]" % (256 * pass)) }}
    {% endfor %}
    {{ warpgroup.wait_for_products(pending_count, C) }}
}
{{ warpgroup.wait_for_products(0, C) if pending_count }}
{% else %}
{% set depth = tile.stage_count %}
float4 left[{{ depth }}][{{ lhs_pass_count }}], right[{{ depth }}][{{ rhs_pass_count }}];
float totals[{{ C // 2 }}] = {0};
{% macro load_rhs(stage, target) %}
{% call(pass, source, is_inside) for_each_rhs_unit(stage) %}
right[{{ target }}][{{ pass }}] = 0;
if ({{ stage }} < {{ stage_total }} && {{ is_inside }}) {
    right[{{ target }}][{{ pass }}] = *(global const float4*)({{ source }});
}
{% endcall %}
{% endmacro %}
{% macro load_lhs(stage, target) %}
{% call(pass, source, is_inside) for_each_lhs_unit(stage) %}
left[{{ target }}][{{ pass }}] = 0;
if ({{ stage }} < {{ stage_total }} & {{ is_inside | replace("&&", "&") }}) {
    left[{{ target }}][{{ pass }}] = *(global const float4*)({{ source }});
}
{% endcall %}
{% endmacro %}
{# Moves a stage from registers to one of two buffers, and loads a later stage into those registers. #}
{% macro advance(stage, source) %}
{
    local uint4* buffer = stages + ({{ stage }}) % 2 * {{ 2 * stage_size }};
    {% for pass in range(lhs_pass_count) %}
    store_split(buffer + {{ 256 * pass }} + slot, {{ stage_size }}, left[{{ source }}][{{ pass }}], true);
    {% if is_normalized %}
    if ({{ stage }} < {{ stage_total }}) {
        {{ scales.add_unit(pass, "left[%d][%d]" % (source, pass)) }}
    }
    {% endif %}
    {% endfor %}
    {% call(pass, unused_source, unused_condition) for_each_rhs_unit(stage) %}
    store_split(buffer + {{ 8 * R + 256 * pass }} + slot, {{ stage_size }}, right[{{ source }}][{{ pass }}], false);
    {% endcall %}
    PUBLISH_STAGE();
    {% if depth < stage_total %}
    {{ load_lhs("%s + %d" % (stage, depth), source) }}
    {{ load_rhs("%s + %d" % (stage, depth), source) }}
    {% endif %}
}
{% endmacro %}
{% for stage in range(depth) %}
{{ load_rhs(stage, stage) }}
{% endfor %}
{{ writer.emit_input_wait() }}
{% for stage in range(depth) %}
{{ load_lhs(stage, stage) }}
{% endfor %}
{{ epilogue.start() }}
{{ advance(0, 0) }}
#pragma unroll 1
for (int first = 0; first < {{ stage_total }}; first += {{ depth }}) {
    {% for phase in range(depth) %}
    if ({{ "first + %d < %d" % (phase, stage_total) if stage_total % depth else "true" }}) {
        const uint offset = (first + {{ phase }}) % 2 * {{ 2 * stage_size }};
        barrier(CLK_LOCAL_MEM_FENCE);
        {{ warpgroup.start_products() }}
        {% for type, part in (("bf16", stage_size), ("tf32", 0)) %}
        {% for product in range(product_count) %}
        {{ warpgroup.emit_product(type, C, "lhs_descriptor + (offset + %d)" % (part + 2 * product), "rhs_descriptor + (offset + %d)" % (part + 2 * product), type == "tf32" or product > 0) }}
        {% endfor %}
        {% endfor %}
        {{ warpgroup.commit_products() }}
        {{ advance("first + %d" % (phase + 1), (phase + 1) % depth) }}
        {{ warpgroup.wait_for_products(0, C) }}
        // Tensor cores round their sums toward zero, so the long sum is accumulated outside them.
        #pragma unroll
        for (int index = 0; index < {{ C // 2 }}; index++) {
            totals[index] += sums[index];
        }
    }
    {% endfor %}
}
{% endif %}
{% if is_normalized %}
{% for pass in range(lhs_pass_count) %}
{{ scales.combine_squares(pass, 8) }}
{% endfor %}
if (stage_unit < {{ lhs_pass_count }}) {
    const float row_total = {% for pass in range(1, lhs_pass_count) %}stage_unit == {{ pass }} ? squares[{{ pass }}] : {% endfor %}squares[0];
    {{ scales.store_scale("stage_row + 32 * stage_unit", "row_total") }}
}
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
local float2* thread_sums = (local float2*)scratch_tile + (local_id / 32 * 16 + local_id % 32 / 4) * {{ pitch // 2 }} + local_id % 4;
#pragma unroll
for (int pair = 0; pair < {{ C // 4 }}; pair++) {
    {% set result = "totals" if is_f32 else "sums" %}
    thread_sums[pair % 2 * {{ 4 * pitch }} + pair / 2 * 4] = (float2)({{ result }}[2 * pair], {{ result }}[2 * pair + 1]);
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ epilogue.store_tile() }}
