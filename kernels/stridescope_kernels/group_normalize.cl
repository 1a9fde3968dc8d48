{# Normalizes groups of channels. Each work-group first merges the moments of the groups that its channels are in: the
   variance of a group is the mean of its parts' variances, plus the variance of their means. #}
{% import "channel_blocks.cl" as blocks with context %}
{% from "cross_thread.cl" import reduce_across_threads %}
{% from "summation.cl" import declare_error, add_term %}
{% set moments, group_channel_count = writer.operands[1], x.shape[1] // op.group_count %}
{% set entry_count = group_channel_count * part_count %}
{# If the block is within one group, all work-items merge its moments together. #}
{% set is_shared = op.group_count == 1 or group_channel_count % block_size == 0 %}
{% set merge_count, merge_stride = (group_size, 1) if is_shared else (thread_count, stride) %}
{% set width = 1 if is_shared or group_channel_count % lanes.width == 0 else lanes.width %}
{% set type, round_count = "float%s" % (width if width > 1 else ""), ceil_divide(entry_count, merge_count) %}
{% set is_compensated = is_long_sum(round_count) %}
{% macro emit_moment(kind) %}
({{ type }})({% for lane in range(width) %}{{ moments.emit_element(["image", kind, "entry_part", "((channel + %d) / %d * %d + entry_channel)" % (lane, group_channel_count, group_channel_count)]) }}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}
{{ blocks.start() }}
{{ writer.emit_constant_prefetch(["image", "channel"] + ["0"] * (x.rank - 2)) }}
{{ type }} mean = 0, variance = 0;
{
    const int thread_index = local_id / {{ merge_stride }} % {{ merge_count }};
    const float reciprocal = 1.0f / {{ writer.format_size(position_count) }} * {{ writer.format_number(1 / group_channel_count) }};
    {% for name in ("mean", "variance") %}
    {{ declare_error(is_compensated, type, name) }}
    #pragma unroll {{ round_count if round_count <= 16 else 4 }}
    for (int round = 0; round < {{ round_count }}; round++) {
        const int requested_entry = round * {{ merge_count }} + thread_index, entry = min(requested_entry, {{ entry_count - 1 }});
        const int entry_part = entry / {{ group_channel_count }}, entry_channel = entry % {{ group_channel_count }};
        const float weight = requested_entry == entry ? {{ blocks.emit_part_length("entry_part") }} * reciprocal : 0;
        const {{ type }} part_mean = {{ emit_moment("0") }};
        {% if name == "mean" %}
        {{ add_term(is_compensated, type, name, "weight * part_mean") }}
        variance += weight * {{ emit_moment("1") }};
        {% else %}
        {{ add_term(is_compensated, type, name, "weight * (part_mean - mean) * (part_mean - mean)") }}
        {% endif %}
    }
    {{ reduce_across_threads(writer, name, type, "sum", merge_count, merge_stride, group_size) }}
    {% endfor %}
}
const {{ type }} scale = rsqrt(variance + {{ writer.format_number(op.epsilon) }});
if (requested_channel == channel) {
    {% call(value, index) blocks.for_each_position() %}
    const {{ blocks.type }} value = ({{ value }} - mean) * scale;
    {{ writer.emit_store("value", index, lanes) }}
    {% endcall %}
}
