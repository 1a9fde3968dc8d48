{# Macros for the kernels of group normalization. A work-group takes a block of channels in one part of an image's
   positions. A work-item keeps one vector of channels, and `thread_count` work-items share its positions. #}
{% set type = x.get_type(lanes) %}
{% set iteration_count = ceil_divide(part_size, thread_count) %}
{% set is_unrolled = iteration_count is integer and iteration_count <= 8 %}

{% macro start() %}
{{ writer.set_grid(ceil_divide(x.shape[1], block_size), part_count, x.shape[0], group_size=group_size) }}
const int local_id = get_local_id(0), part = get_group_id(1), image = get_group_id(2), first_channel = get_group_id(0) * {{ block_size }};
const int thread_index = local_id / {{ stride }} % {{ thread_count }}, requested_channel = first_channel + local_id {{ "% " ~ stride if stride > 1 else "/ " ~ thread_count }} * {{ lanes.width }};
// Excess work-items repeat the last channel, because all must reach each barrier.
const int channel = min(requested_channel, {{ x.shape[1] - lanes.width }});
const int first_position = part * {{ writer.format_size(part_size) }}, count = {{ emit_part_length("part") }};
{% if is_unrolled %}
{% for iteration in range(iteration_count) %}
const int position{{ iteration }} = min(first_position + thread_index + {{ iteration * thread_count }}, {{ writer.format_size(position_count - 1) }});
{{ x.emit_read("x%d" % iteration, ["image", "channel"] + writer.unravel_index("position%d" % iteration, x.shape[2:]), lanes) }}
{% endfor %}
{% endif %}
{% endmacro %}

{% macro emit_part_length(part) %}
clamp({{ writer.format_size(position_count) }} - {{ part }} * {{ writer.format_size(part_size) }}, 0, {{ writer.format_size(part_size) }})
{%- endmacro %}

{# The caller receives the variable that holds each vector of the work-item, and its index. #}
{% macro for_each_position() %}
{% if is_unrolled %}
{% for iteration in range(iteration_count) %}
if (thread_index + {{ iteration * thread_count }} < count) {
    {{ caller("x%d" % iteration, ["image", "channel"] + writer.unravel_index("position%d" % iteration, x.shape[2:])) }}
}
{% endfor %}
{% else %}
{% set index = ["image", "channel"] + writer.unravel_index("position", x.shape[2:]) %}
#pragma unroll 4
for (int position = first_position + thread_index; position < first_position + count; position += {{ thread_count }}) {
    {{ x.emit_read("x", index, lanes) }}
    {{ caller("x", index) }}
}
{% endif %}
{% endmacro %}
