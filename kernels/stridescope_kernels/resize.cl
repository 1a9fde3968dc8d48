{# Computes nearest or linear resizing, on the pointwise loop, with vectors along an axis that is not resized. #}
{% extends "pointwise.cl" %}
{% block element %}
{% set x = writer.operands[0] %}
{% set resized_axes = op.find_resized_axes(x.shape) %}
{% for axis in range(x.rank) %}
{% set last = writer.format_size(x.shape[axis] - 1) %}
{% if axis in resized_axes %}
{% set input_size, output_size = "(float)" ~ writer.format_size(x.shape[axis]), "(float)" ~ writer.format_size(out.shape[axis]) %}
{% set scale = writer.format_number(op.scales[axis]) if op.scales else "(%s / %s)" % (output_size, input_size) %}
const float coordinate{{ axis }} = {{ COORDINATES[op.coordinates].format(x="(float)" ~ index[axis], scale=scale, input_size=input_size, output_size=output_size) }};
{% if op.mode == "nearest" %}
const int j{{ axis }} = clamp((int){{ ROUNDINGS[op.rounding].format(x="coordinate%d" % axis) }}, 0, {{ last }});
{% else %}
const float clamped{{ axis }} = clamp(coordinate{{ axis }}, 0.0f, (float){{ last }});
{% endif %}
{% else %}
const int j{{ axis }} = {{ index[axis] }};
{% endif %}
{% endfor %}
{% if op.mode == "nearest" %}
{{ x.emit_read("value", number_names("j", x.rank), lanes) }}
{% else %}
{% set sum_type = out.get_type(lanes) if out.tensor.dtype[0] == "f" else "float" %}
{{ sum_type }} value = 0;
for (int corner = 0; corner < {{ 2 ** (resized_axes | length) }}; corner++) {
    float weight = 1;
    {% for axis in resized_axes %}
    const int is_upper{{ axis }} = corner >> {{ loop.index0 }} & 1;
    const int j{{ axis }} = min((int)clamped{{ axis }} + is_upper{{ axis }}, {{ writer.format_size(x.shape[axis] - 1) }});
    weight *= is_upper{{ axis }} ? clamped{{ axis }} - (int)clamped{{ axis }} : 1 - (clamped{{ axis }} - (int)clamped{{ axis }});
    {% endfor %}
    {{ x.emit_read("x", number_names("j", x.rank), lanes) }}
    value += weight * x;
}
{% endif %}
{% endblock %}
