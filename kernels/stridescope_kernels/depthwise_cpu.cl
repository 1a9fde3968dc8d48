{# Computes a depthwise convolution on a CPU. A work-item computes a block of columns, one vector of channels at a time,
   and reuses each loaded input for all columns whose window has it. Requires channels innermost. #}
{% from "work_partition.cl" import for_each_assigned_item %}
{% set x, weights = writer.operands[:2] %}
{% set type, last_axis = "float%d" % lanes.width, op.window | length - 1 %}
{% set width, channel_count = writer.format_argument("width", out.shape[-1]), writer.format_argument("channel_count", out.shape[1]) %}
{% set row_shape = (out.shape[0],) + out.shape[2:-1] %}
{% set block_count, part_count = ceil_divide(out.shape[-1], block_width), ceil_divide(out.shape[1], channels_per_item) %}
{% set coordinates, outer_taps = writer.unravel_index("row", row_shape, "row_count"), writer.unravel_index("tap", op.window[:-1]) %}
{% set index = [coordinates[0], "channel"] + coordinates[1:] + ["column"] %}
{# Declares `name`. An 8-bit operand is converted, and its zero point is subtracted. #}
{% macro emit_factor(operand_index, name, element_index, factor_lanes) %}
{{ writer.operands[operand_index].emit_read("stored_" * op.is_quantized ~ name, element_index, factor_lanes) }}
{% if op.is_quantized %}
const {{ type }} {{ name }} = convert_{{ type }}(stored_{{ name }}){{ " - convert_%s(zero_point%d)" % (type, operand_index) if writer.operands[2 + operand_index:] }};
{% endif %}
{% endmacro %}
{% call for_each_assigned_item(writer, product(row_shape) * block_count * part_count, partition_count) %}
const int row_block = {{ writer.emit_quotient("item", "part_count", part_count) }}, row = {{ writer.emit_quotient("row_block", "block_count", block_count) }};
const int first_channel = (item - row_block * part_count) * {{ channels_per_item }};
const int first = min((row_block - row * block_count) * {{ block_width }}, {{ width }} - {{ block_width if has_full_blocks else 1 }});
#pragma nounroll
for (int channel = first_channel; channel < min(first_channel + {{ channels_per_item }}, {{ channel_count }}); channel += {{ lanes.width }}) {
    const int count = {{ channel_count }} - channel;
    {% for zero_points in writer.operands[2:] %}
    {{ zero_points.broadcast_to(out.shape).emit_read("zero_point%d" % loop.index0, ["0", "channel"] + ["0"] * (out.rank - 2), lanes) }}
    {% endfor %}
    {{ type }} {{ number_names("sum", block_width) | join(" = 0, ") }} = 0;
    #pragma nounroll
    for (int tap = 0; tap < {{ product(op.window[:-1]) }}; tap++) {
        if (!({{ emit_window_indices(coordinates[1:] + ["0"], outer_taps + ["0"], range(last_axis))[1] or "true" }})) {
            continue;
        }
        {% for inner_tap in range(op.window[-1]) %}
        {{ emit_factor(1, "weight%d" % inner_tap, ["channel", "0", "0"] + outer_taps + [inner_tap | string], lanes.with_axis(0)) }}
        {% endfor %}
        {% for pairs, is_edge in tap_uses %}
        {% set column = "(first + %d)" % pairs[0][0] %}
        {% set input_index, is_inside = emit_window_indices(coordinates[1:] + [column], outer_taps + [pairs[0][1] | string], [last_axis] if is_edge or not has_full_blocks else []) %}
        if ({{ "%s < %s && " % (column, width) if not has_full_blocks }}{{ is_inside or "true" }}) {
            {{ emit_factor(0, "x", index[:2] + input_index, lanes) }}
            {% for block_column, inner_tap in pairs %}
            sum{{ block_column }} += x * weight{{ inner_tap }};
            {% endfor %}
        }
        {% endfor %}
    }
    const {{ type }} sums[] = { {{ number_names("sum", block_width) | join(", ") }} };
    #pragma {{ "unroll" if writer.has_short_epilogue and has_full_blocks else "nounroll" }}
    for (int offset = 0; offset < {{ block_width if has_full_blocks else "min(%d, %s - first)" % (block_width, width) }}; offset++) {
        const int column = first + offset;
        {{ writer.emit_store("convert_int%d(sums[offset])" % lanes.width if op.is_quantized else "sums[offset]", index, lanes) }}
    }
}
{% endcall %}
