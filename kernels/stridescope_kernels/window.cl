{# Loops over the taps of a sliding window. The caller receives the input index, the tap index and the bounds
   condition. #}
{% macro for_each_tap(writer, index, emit_window_indices) %}
{% set taps = number_names("tap", writer.op.window | length) %}
{% set spatial_indices, is_inside = emit_window_indices(index[2:], taps) %}
{% for tap, size in zip(taps, writer.op.window) %}
{{ "#pragma unroll" if size <= (7 if writer.target.is_gpu and taps | length < 3 else 3) }}
for (int {{ tap }} = 0; {{ tap }} < {{ size }}; {{ tap }}++) {
{% endfor %}
{{ caller(index[:2] + spatial_indices, taps, is_inside or "true") }}
{% for tap in taps %}
}
{% endfor %}
{% endmacro %}

{# Loops over the taps that are inside the input. #}
{% macro for_each_valid_tap(writer, index, emit_window_indices) %}
{% set visit = caller %}
{% call(coordinates, taps, is_inside) for_each_tap(writer, index, emit_window_indices) %}
if ({{ is_inside }}) {
    {{ visit(coordinates, taps) }}
}
{% endcall %}
{% endmacro %}
