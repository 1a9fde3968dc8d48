{# Computes an 8-bit matmul or convolution on a CPU, exactly in 32 bits. A work-item copies a block of rows, with the
   zero point in place of the padding, and multiplies it by a range of weight panels. The lhs may have any strides. #}
{% from "prefetch.cl" import prefetch_result %}
{% from "work_partition.cl" import declare_block_ranges with context %}
{% set w, panel, tap_bytes = tile.width, tile.width * tile.vectors, 4 * tap_word_count %}
{% set size = writer.format_argument %}
{% set lhs_flip = " ^ (uchar)128" if gemm.lhs.tensor.dtype == "i8" else "" %}
{% set is_rhs_unsigned = gemm.rhs.tensor.dtype == "u8" %}
{% set has_rhs_zero_point = is_rhs_unsigned or writer.operands | length > 3 %}
{# Inside the image, one row of the window is copied at once. With up to four channels, a pixel is one word. #}
{% macro copy_pixels() %}
{% set n = pixel_copy.width %}
{% set outer_taps = writer.unravel_index("(int)outer_tap", op.window[:-1]) %}
{% set position = gemm.get_result_index("0", "row", "0") %}
{% set spatial_index, is_inside = emit_window_indices(position[2:], outer_taps + ["0"]) %}
if ({{ is_inside or "true" }} && {{ spatial_index[-1] }} + {{ pixel_copy.read_count }} <= {{ size("image_width", gemm.lhs.shape[-1]) }}) {
    global const uchar* source = (global const uchar*)in0 + ({{ gemm.lhs.emit_address([position[0], none] + spatial_index) }});
    {% set flip = " ^ 0x80808080" if lhs_flip else "" %}
    {% set mask = "%du" % (256 ** ([gemm.depth, 4] | min) - 1) %}
    {% if gemm.depth > 4 %}
    #pragma nounroll
    for (int d = 0; d < {{ size("tap_bytes", tap_bytes) }}; d += {{ n }}) {
        {% for tap in range(inner_tap_count) %}
        {% for offset in range(0, n, 16) %}
        vstore16(vload16(0, source + {{ tap }} * (long){{ size("pixel_stride", pixel_copy.stride) }} + d + {{ offset }}){{ lhs_flip }}, 0, bytes + {{ tap }} * (long){{ size("tap_bytes", tap_bytes) }} + d + {{ offset }});
        {% endfor %}
        {% endfor %}
    }
    {% elif pixel_copy.stride == 1 %}
    const uint{{ n }} pixels = ({% for d in range(gemm.depth) %}convert_uint{{ n }}(vload{{ n }}(0, source + ({{ gemm.emit_depth_offset("0", d | string) }}))) << {{ 8 * d }}{{ " | " if not loop.last }}{% endfor %}){{ flip }};
    const uint{{ n }} mask = (uint{{ n }})({% for lane in range(n) %}{{ mask if lane < inner_tap_count else 0 }}{{ ", " if not loop.last }}{% endfor %});
    vstore{{ n }}(pixels & mask | padding & ~mask, 0, (uint*)bytes);
    {% else %}
    {% for tap in range(inner_tap_count) %}
    ((uint*)bytes)[{{ tap }}] = (as_uint(vload4(0, source + {{ tap * pixel_copy.stride }})){{ flip }}) & {{ mask }} | padding & ~{{ mask }};
    {% endfor %}
    {% endif %}
    bytes += {{ inner_tap_count }} * {{ size("tap_bytes", tap_bytes, 5) }};
    continue;
}
{% endmacro %}
{{ writer.set_grid(part_count, block_count, gemm.group_count) }}
const int group = get_global_id(2);
{{ declare_block_ranges("row") }}
if (first_row == end_row) {
    return;
}
uint{{ w }} storage[{{ (word_capacity + 16) // w }}], sums[{{ max_row_count * tile.vectors }}];
IntegerRows rows;
rows.words = (uint*)storage, rows.word_count = {{ size("word_count", word_count) }}, rows.pitch = {{ size("pitch", pitch) }};
rows.row_count = min(end_row, {{ size("total_row_count", gemm.row_count) }}) - first_row;
rows.is_signed = rows.outlier_count = 0, rows.method = ADD_PAIRS;
uint zero_point_bits = 0;
#pragma nounroll
for (int r = 0; r < end_row - first_row; r++) {
    const int row = min(first_row + r, {{ size("total_row_count", gemm.row_count) }} - 1);
    const uint zero_point = (uchar){{ gemm.emit_zero_point(0, "group", "row", "0") }}{{ lhs_flip }}, padding = zero_point * 0x01010101;
    uchar* bytes = (uchar*)(rows.words + r * rows.pitch);
    rows.zero_points[r] = zero_point, rows.offsets[r] = 0;
    zero_point_bits |= zero_point;
    ((uint{{ w }}*)bytes)[(rows.word_count - 1) / {{ w }}] = padding;
    #pragma nounroll
    for (uint outer_tap = 0; outer_tap < {{ gemm.tap_count // inner_tap_count }}; outer_tap++) {
        {% if pixel_copy %}
        {{ copy_pixels() }}
        {% endif %}
        #pragma nounroll
        for (uint inner_tap = 0; inner_tap < {{ inner_tap_count }}; inner_tap++, bytes += {{ size("tap_bytes", tap_bytes, 5) }}) {
            const int tap = outer_tap * {{ inner_tap_count }} + inner_tap;
            {% set start, is_inside = gemm.emit_row_start("group", "row", "tap") %}
            if (!({{ is_inside or "true" }})) {
                #pragma nounroll
                for (int k = 0; k < {{ size("tap_bytes", tap_bytes, 5) }} / 4; k++) {
                    ((uint*)bytes)[k] = padding;
                }
                continue;
            }
            global const uchar* source = (global const uchar*)in0 + ({{ start }});
            {% if copy_width > 1 %}
            #pragma nounroll
            for (int d = 0; d < {{ size("copied_depth", copied_depth, 1) }}; d += {{ copy_width }}) {
                {% set width = [copy_width, 16] | min %}
                {% for n in range(0, copy_width, 16) %}
                vstore{{ width }}(vload{{ width }}(0, source + ({{ gemm.emit_depth_offset("group", "(d + %d)" % n) }})){{ lhs_flip }}, 0, bytes + d + {{ n }});
                {% endfor %}
            }
            {% endif %}
            {% if copied_depth < gemm.depth %}
            #pragma nounroll
            for (int d = {{ size("copied_depth", copied_depth, 1) }}; d < {{ size("tap_bytes", tap_bytes, 5) }}; d += 4) {
                *(uint*)(bytes + d) = {% for n in range(4) %}({{ "d + %d >= %s ? zero_point : " % (n, size("depth_size", gemm.depth, 5)) if n >= (gemm.depth % 4 or 4) }}(uint)source[{{ gemm.emit_depth_offset("group", "(d + %d)" % n) }}]{{ lhs_flip }}) << {{ 8 * n }}{{ ";" if loop.last else " | " }}{% endfor %}

            }
            {% endif %}
        }
    }
}
{% if has_rhs_zero_point %}
sum_rows(&rows);
{% endif %}
{% if instructions == "vpmaddubsw" %}
Outlier outliers[{{ word_capacity + 1 }}];
uint2 hits[{{ word_capacity // 8 + 1 }}];
rows.outliers = outliers;
remove_outliers(&rows, hits, end_panel - first_panel);
{% endif %}
{% macro emit_panel(column) %}(global const uint*)(in1 + ({{ gemm.rhs.emit_address(gemm.get_rhs_index("group", "0", "0", column)) }})){% endmacro %}
{% if has_chunks %}
Chunks chunks;
const bool has_chunks = measure_row_chunks(&chunks, &rows, {{ tile.rows }}, {{ emit_panel("(first_panel * %d)" % panel) }}, {{ panel // 8 }}, end_panel - first_panel);
{% endif %}
#pragma nounroll
for (int first_column = first_panel * {{ panel }}; first_column < end_panel * {{ panel }}; first_column += {{ panel }}) {
    {% if is_packed %}
    global const uint* weights = {{ emit_panel("first_column") }};
    {% else %}
    uint weights[{{ word_count * panel }}];
    #pragma nounroll
    for (int k = 0; k < {{ word_count }}; k++) {
        const int tap = k / {{ tap_word_count }}, d = k % {{ tap_word_count }} * 4;
        for (int c = 0; c < {{ panel }}; c++) {
            const int column = min(first_column + c, {{ writer.format_size(gemm.column_count - 1) }});
            weights[k * {{ panel }} + c] = {% for n in range(4) %}(d + {{ n }} < {{ gemm.depth }} ? (uint)(uchar){{ gemm.rhs.emit_element(gemm.get_rhs_index("group", "tap", "(d + %d)" % n, "column")) }}{{ " ^ 128" if is_rhs_unsigned }} : 0) << {{ 8 * n }}{{ ";" if loop.last else " | " }}{% endfor %}

        }
    }
    {% endif %}
    {{ panel_function }}(&rows, {{ "has_chunks ? &chunks : 0, " if has_chunks }}weights, sums, zero_point_bits && !rows.is_signed);
    {% set lanes = Lanes(w, gemm.result_axis, "count" if gemm.column_count % w != 0 else "", gemm.has_aligned_columns) %}
    {% set index = gemm.get_result_index("group", "row", "column") %}
    const int row_count = rows.row_count;
    #pragma nounroll
    for (int v = 0; v < {{ tile.vectors }} && first_column + v * {{ w }} < {{ size("column_count", gemm.column_count) }}; v++) {
        const int column = first_column + v * {{ w }}, count = {{ size("column_count", gemm.column_count) }} - column;
        #pragma nounroll
        for (int r = 0; r < row_count; r++) {
            const int row = first_row + r;
            {# The hardware's prefetcher does not follow a walk down a narrow range of columns. #}
            {{ prefetch_result(writer, gemm.get_result_index("group", "row", "(column + %d)" % (64 if out.tensor.dtype[1] == "8" else 16))) }}
            uint{{ w }} sum = sums[r * {{ tile.vectors }} + v];
            {% if writer.operands | length > 3 %}
            {{ writer.operands[3].broadcast_to(out.shape).emit_read("rhs_zero_point", index, lanes) }}
            sum -= convert_uint{{ w }}(rhs_zero_point) * rows.totals[r];
            {% endif %}
            {% if is_rhs_unsigned %}
            sum += 128 * rows.totals[r];
            {% endif %}
            {{ writer.emit_store("as_int%d(sum)" % w, index, lanes) }}
        }
    }
}
