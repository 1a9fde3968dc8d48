{# Computes a matmul or an implicit-GEMM convolution on a CPU. A work-item accumulates a tile of the output in vector
   registers. Vectors run along the columns, and each lhs element is loaded as a scalar, so the lhs may have any
   strides. Requires f32 or f16; constant weights are packed in panels. Items are ordered by group, band of panels,
   row tile and panel, so that a band's weights and a tile's rows are both reused from the cache. #}
{% from "prefetch.cl" import prefetch_result %}
{% from "work_partition.cl" import for_each_assigned_item %}
{% set w, panel = tile.width, tile.width * tile.vectors %}
{% set row_tile_count = ceil_divide(gemm.row_count, tile.rows) %}
{% set lhs_type, rhs_type = gemm.lhs.storage_type, gemm.rhs.storage_type %}
{% set is_long, BLOCK = is_long_dot_product(gemm.depth * gemm.tap_count), 512 %}
{% set is_prefetching = is_packed and not is_small %}
{% set row_count, column_count = writer.format_argument("row_count", gemm.row_count), writer.format_argument("column_count", gemm.column_count) %}
{% set depth = writer.format_size(gemm.depth) if is_shallow else writer.format_argument("depth_size", gemm.depth) %}
{% macro declare_sums() %}
const float{{ w }} sums[{{ tile.rows }}][{{ tile.vectors }}] = {
    {% for r in range(tile.rows) %}
    { {% for v in range(tile.vectors) %}sum{{ r }}_{{ v }}, {% endfor %}},
    {% endfor %}
};
{% endmacro %}
{% macro declare_row_start(name, row) %}
{% set start, is_inside = gemm.emit_row_start("group", row, "tap") %}
{% if is_inside %}
global const {{ lhs_type }}* {{ name }} = {{ is_inside }} ? in0 + ({{ start }}) : (global const {{ lhs_type }}*){{ writer.request_zeros(gemm.max_depth_offset + w) }};
{% else %}
global const {{ lhs_type }}* {{ name }} = in0 + ({{ start }});
{% endif %}
{% endmacro %}
{% macro multiply_depth() %}
{% if is_long %}
#pragma nounroll
for (int block_start = 0; block_start < {{ depth }}; block_start += {{ BLOCK }}) {
    if (pending_count >= {{ BLOCK }}) {
        {{ declare_sums() }}
        #pragma nounroll
        for (int r = 0; r < {{ tile.rows }}; r++) {
            for (int v = 0; v < {{ tile.vectors }}; v++) {
                COMPENSATED_ADD(float{{ w }}, totals[r][v], errors[r][v], sums[r][v])
            }
        }
        {% for r in range(tile.rows) %}
        {% for v in range(tile.vectors) %}sum{{ r }}_{{ v }} = {% endfor %}0;
        {% endfor %}
        pending_count = 0;
    }
    const int block_end = min(block_start + {{ BLOCK }}, {{ depth }});
    pending_count += block_end - block_start;
    {{ multiply_range("block_start", "block_end") }}
}
{% else %}
{{ multiply_range("0", depth) }}
{% endif %}
{% endmacro %}
{% macro multiply_range(start, end, step=none) %}
#pragma nounroll
for (int d = {{ start }}; d < {{ end }}; d++) {
    {% if is_packed %}
    {% for v in range(tile.vectors) %}
    const float{{ w }} right{{ v }} = vload{{ "a_half" if rhs_type == "half" }}{{ w }}({{ v }}, right);
    {% endfor %}
    right += {{ panel }};
    {% else %}
    {% for v in range(tile.vectors) %}
    {% set column = "(first_column + %d)" % (v * w) %}
    {% set count = "%s - %s" % (column_count, column) if gemm.column_count % panel != 0 else "" %}
    {% set column = "min(%s, (%s - 1) / %d * %d)" % (column, column_count, w, w) if count else column %}
    {{ gemm.rhs.emit_read("right%d" % v, gemm.get_rhs_index("group", "tap", "d", column), Lanes(w, gemm.column_axis, count)) }}
    {% endfor %}
    {% endif %}
    {% if is_prefetching %}
    PREFETCH(prefetched);
    prefetched += prefetch_stride;
    {% endif %}
    {% if step is not none %}
    global const {{ lhs_type }}* left = window + term_offsets[d];
    {% elif not staged_pitch %}
    const int depth_offset = {{ gemm.emit_depth_offset("group", "d") }};
    {% endif %}
    {% for r in range(tile.rows) %}
    {% if staged_pitch %}
    const float x{{ r }} = left[{{ r * staged_pitch }} + d];
    {% else %}
    const float x{{ r }} = {{ gemm.lhs.emit_load("depth_offset", "left%d" % r) if step is none else gemm.lhs.emit_load(writer.format_size(r * step), "left") }};
    {% endif %}
    {% for v in range(tile.vectors) %}
    sum{{ r }}_{{ v }} += x{{ r }} * right{{ v }};
    {% endfor %}
    {% endfor %}
}
{% endmacro %}
{% if staged_pitch %}
// A tile's rows are converted to f32 once, for all panels of a band.
float{{ w }} staged_rows[{{ tile.rows * staged_pitch // w }}];
int staged_tile = -1;
{% endif %}
{% set contiguous_rows = gemm.find_contiguous_rows("group", "first_row", tile.rows) if is_shallow and is_packed and not is_long and not gemm.lhs.tensor.layout.format.blocks %}
{% if contiguous_rows %}
// The distance of each term's input from the start of its window.
int term_offsets[{{ gemm.tap_count * gemm.depth + 1 }}];
#pragma nounroll
for (int tap = 0; tap < {{ gemm.tap_count }}; tap++) {
    for (int d = 0; d < {{ depth }}; d++) {
        term_offsets[tap * {{ depth }} + d] = ({{ gemm.emit_row_start("0", "0", "tap")[0] }}) - ({{ gemm.emit_row_start("0", "0", "0")[0] }}) + ({{ gemm.emit_depth_offset("0", "d") }});
    }
}
{% endif %}
{% call for_each_assigned_item(writer, gemm.group_count * band_count * row_tile_count * band_width, partition_count) %}
FREE_REGISTERS();
const int band_tile = {{ writer.emit_quotient("item", "band_width", band_width) }}, band_panel = item - band_tile * band_width;
{% if is_small and gemm.group_count == 1 %}
const int group = 0, band = 0, row_tile = band_tile;
{% else %}
const int group_band = {{ writer.emit_quotient("band_tile", "row_tile_count", row_tile_count) }}, row_tile = band_tile - group_band * row_tile_count;
{% if gemm.group_count == 1 %}
const int group = 0, band = group_band;
{% else %}
const int group = {{ writer.emit_quotient("group_band", "band_count", band_count) }}, band = group_band - group * band_count;
{% endif %}
{% endif %}
const int first_row = row_tile * {{ tile.rows }}, first_column = (band * band_width + band_panel) * {{ panel }};
{% if is_packed %}
{% set panel_size = writer.format_argument("panel_size", gemm.depth * gemm.tap_count * panel) %}
global const {{ rhs_type }}* right = in1 + ({{ gemm.rhs.emit_address(gemm.get_rhs_index("group", "0", "0", "0")) }}) + (band * band_width + band_panel) * {{ panel_size }};
{% endif %}
{% set row_axis, row_step = (gemm.lhs.rank - 1, op.strides[-1]) if op.category == "convolution" else (gemm.depth_axis - 1, 1) %}
{% set is_row_contiguous = gemm.lhs.get_lane_stride(Lanes(2, gemm.depth_axis, is_aligned=False)) == 1 %}
{% set row_stride = (gemm.lhs.get_lane_stride(Lanes(2, row_axis, is_aligned=False)) or 0) if is_row_contiguous else 0 %}
{% set row_bytes = tile.rows * row_step * row_stride * (2 if lhs_type == "half" else 4) %}
{% set next_rows = gemm.emit_row_start("group", gemm.emit_lhs_row("min(first_row + %d, %s - 1)" % (tile.rows * 2, row_count)), (gemm.tap_count - 1) | string)[0] %}
{% if is_prefetching %}
// Each tile prefetches a part of its panel in the next band. With one band, it prefetches a part of the next rows.
{% set prefetch_stride = ceil_divide(panel * (2 if rhs_type == "half" else 4), row_tile_count) if band_count > 1 else ceil_divide(row_bytes, band_width * gemm.depth * gemm.tap_count or 1) %}
{% set prefetch_stride = writer.format_argument("prefetch_stride", minimum(prefetch_stride, 64)) %}
global const uchar* prefetched = {{ writer.format_argument("band_count", band_count) }} > 1
    ? (global const uchar*)(right + band_width * {{ panel_size }}) + row_tile * {{ depth }} * {{ gemm.tap_count }} * {{ prefetch_stride }}
    : (global const uchar*)(in0 + ({{ next_rows }})) + band_panel * {{ depth }} * {{ gemm.tap_count }} * {{ prefetch_stride }};
{% elif is_packed and gemm.tap_count == 1 %}
#pragma nounroll
for (int line = band_panel; line < {{ writer.format_argument("row_line_count", minimum(row_bytes // 64, 64)) }}; line += band_width) {
    PREFETCH((global const uchar*)(in0 + ({{ next_rows }})) + 64 * line);
}
{% endif %}
{% for r in range(tile.rows) %}
const int row{{ r }} = min(first_row + {{ r }}, {{ row_count }} - 1);
{% for v in range(0, panel, 16) %}
{{ prefetch_result(writer, gemm.get_result_index("group", "row%d" % r, "(first_column + %d)" % v)) }}
{% endfor %}
float{{ w }} {% for v in range(tile.vectors) %}sum{{ r }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% if is_long %}
// The registers sum one block of terms at a time, and the blocks are added with compensation.
float{{ w }} totals[{{ tile.rows }}][{{ tile.vectors }}] = {0}, errors[{{ tile.rows }}][{{ tile.vectors }}] = {0};
int pending_count = 0;
{% endif %}
{% if staged_pitch %}
#pragma nounroll
for (int r = 0; r < {{ tile.rows }} && staged_tile != band_tile; r++) {
    const int row = {{ gemm.emit_lhs_row("min(first_row + r, %s - 1)" % row_count) }};
    #pragma nounroll
    for (int tap = 0; tap < {{ gemm.tap_count }}; tap++) {
        {{ declare_row_start("source", "row") }}
        float* destination = (float*)staged_rows + r * {{ staged_pitch }} + tap * {{ depth }};
        #pragma nounroll
        for (int d = 0; d < {{ depth }}; d += {{ w }}) {
            vstore{{ w }}(load_half{{ w }}(source + ({{ gemm.emit_depth_offset("group", "d") }}), {{ w if gemm.depth % w == 0 else depth ~ " - d" }}), 0, destination + d);
        }
    }
}
staged_tile = band_tile;
{% endif %}
{% if contiguous_rows %}
// At this small depth, computing each row's window would cost more than the sums. Within one image row, the windows
// are evenly spaced.
if ({{ contiguous_rows.condition }}) {
    global const {{ lhs_type }}* window = in0 + ({{ gemm.emit_row_start("group", "first_row", "0")[0] }}) + ({{ gemm.emit_depth_offset("group", "0") }});
    {{ multiply_range("0", gemm.tap_count * gemm.depth, contiguous_rows.stride) }}
} else
{% endif %}
#pragma nounroll
for (int tap = 0; tap < {{ gemm.tap_count }}; tap++) {
    {% if staged_pitch %}
    const float* left = (const float*)staged_rows + tap * {{ depth }};
    {% else %}
    {% for r in range(tile.rows) %}
    const int lhs_row{{ r }} = {{ gemm.emit_lhs_row("row%d" % r) }};
    {{ declare_row_start("left%d" % r, "lhs_row%d" % r) }}
    {% endfor %}
    {% endif %}
    {{ multiply_depth() }}
}
{% set lanes = Lanes(w, gemm.result_axis, "count" if gemm.column_count % w != 0 else "", gemm.has_aligned_columns) %}
{% set is_unrolled = is_small and writer.has_short_epilogue and not lanes.count and not is_long and out.get_lane_stride(lanes) == 1 %}
{% if is_unrolled %}
// The rows past the end repeat the last one.
{% for v in range(tile.vectors) %}
if ({{ "first_column + %d < %s" % (v * w, column_count) if v else "true" }}) {
    const int column = first_column + {{ v * w }};
    {% for r in range(tile.rows) %}
    {
        {{ writer.emit_store("sum%d_%d" % (r, v), gemm.get_result_index("group", "row%d" % r, "column"), lanes) }}
    }
    {% endfor %}
}
{% endfor %}
{% else %}
// With the sums in an array, the epilogue is compiled once, not once per register.
{{ declare_sums() }}
FREE_REGISTERS();
#pragma nounroll
for (int v = 0; v < {{ tile.vectors }} && first_column + v * {{ w }} < {{ column_count }}; v++) {
    const int column = first_column + v * {{ w }}, count = {{ column_count }} - column;
    #pragma nounroll
    for (int r = 0; r < min({{ tile.rows }}, {{ row_count }} - first_row); r++) {
        const int row = first_row + r;
        {{ writer.emit_store("(totals[r][v] + sums[r][v])" if is_long else "sums[r][v]", gemm.get_result_index("group", "row", "column"), lanes) }}
    }
}
{% endif %}
{% endcall %}
