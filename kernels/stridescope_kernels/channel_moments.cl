{# Computes the mean and the variance of each channel over each part of the positions. #}
{% import "channel_blocks.cl" as blocks with context %}
{% from "cross_thread.cl" import reduce_across_threads %}
{% from "summation.cl" import declare_error, add_term %}
{% set is_compensated = is_long_sum(blocks.iteration_count) %}
{{ blocks.start() }}
const float reciprocal = 1.0f / max(count, 1);
{% for name in ("mean", "variance") %}
{{ blocks.type }} {{ name }} = 0;
{{ declare_error(is_compensated, blocks.type, name) }}
{% call(value, index) blocks.for_each_position() %}
{{ add_term(is_compensated, blocks.type, name, value if name == "mean" else "(%s - mean) * (%s - mean)" % (value, value)) }}
{% endcall %}
{{ reduce_across_threads(writer, name, blocks.type, "sum", thread_count, stride, group_size) }}
{{ name }} *= reciprocal;
{% endfor %}
if (thread_index == 0 && requested_channel == channel) {
    {{ out.emit_write("mean", ["image", "0", "part", "channel"], lanes.with_axis(3)) }}
    {{ out.emit_write("variance", ["image", "1", "part", "channel"], lanes.with_axis(3)) }}
}
