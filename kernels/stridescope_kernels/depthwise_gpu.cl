{# Computes a 2-D depthwise convolution on a GPU. A work-item computes a vector of channels for a block of adjacent
   columns, and reuses each loaded input and weight for all of them. Nothing is conditional, so that all
   loads are in flight together: indices are clamped, and the last block overlaps the one before it. Requires channels
   innermost, and no halo. #}
{% set x, weights = writer.operands %}
{% set shape = [out.shape[0], out.shape[2], ceil_divide(out.shape[3], block_width), out.shape[1] // lanes.width] %}
{% set coordinates = writer.unravel_index("item", shape) %}
{{ writer.set_grid(ceil_divide(product(shape), group_size), group_size=group_size) }}
const int item = get_global_id(0);
if (item < {{ writer.format_size(product(shape)) }}) {
    const int image = {{ coordinates[0] }}, row = {{ coordinates[1] }}, first = min({{ coordinates[2] }} * {{ block_width }}, {{ writer.format_size(out.shape[3] - block_width) }}), channel = {{ coordinates[3] }} * {{ lanes.width }};
    {% for column in range(block_width) %}
    {{ out.get_type(lanes) }} sum{{ column }} = 0;
    {% endfor %}
    #pragma unroll
    for (int tap = 0; tap < {{ op.window[0] }}; tap++) {
        {% for inner_tap in range(op.window[1]) %}
        {{ weights.emit_read("weight%d" % inner_tap, ["channel", "0", "0", "tap", inner_tap | string], lanes.with_axis(0)) }}
        {% endfor %}
        {% for pairs in tap_uses %}
        {% set column = "(first + %d)" % pairs[0][0] %}
        {% set input_index, is_inside = emit_window_indices(["row", column], ["tap", pairs[0][1] | string]) %}
        {
            const int y_index = max(min({{ input_index[0] }}, {{ writer.format_size(x.shape[2] - 1) }}), 0), x_index = max(min({{ input_index[1] }}, {{ writer.format_size(x.shape[3] - 1) }}), 0);
            {{ x.emit_read("x", ["image", "channel", "y_index", "x_index"], lanes) }}
            const {{ out.get_type(lanes) }} input = ({{ is_inside | replace("&&", "&") or "true" }}) ? x : ({{ out.get_type(lanes) }})0;
            {% for block_column, inner_tap in pairs %}
            sum{{ block_column }} += input * weight{{ inner_tap }};
            {% endfor %}
        }
        {% endfor %}
    }
    {% for column in range(block_width) %}
    {
        {{ writer.emit_store("sum%d" % column, ["image", "channel", "row", "(first + %d)" % column], lanes) }}
    }
    {% endfor %}
}
