{# Copies a crop, reshape or broadcast that no strides describe, by computing the source index of each element, on
   the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
{% set x = writer.operands[0] %}
{% set source = number_names("j", x.rank) %}
{% for name in source %}
int {{ name }} = 0;
{% endfor %}
{% if op.title == "Crop" %}
{% for axis in range(x.rank) %}
j{{ axis }} = {{ writer.format_size(op.starts[axis]) }} + {{ index[axis] }} * {{ writer.format_size(op.steps[axis]) }};
{% endfor %}
{% elif op.title == "Broadcast" %}
{% for axis in range(x.rank) if x.shape[axis] not in (0, 1) %}
j{{ axis }} = {{ index[axis + out.rank - x.rank] }} % {{ writer.format_size(x.shape[axis]) }};
{% endfor %}
{% else %}
int flat;
{% for sources, targets in reshape_groups(x.shape, out.shape) %}
flat = {{ writer.ravel_index(targets | select_axes(index), targets | select_axes(out.shape)) }};
{% for axis, text in zip(sources, writer.unravel_index("flat", sources | select_axes(x.shape))) %}
j{{ axis }} = {{ text }};
{% endfor %}
{% endfor %}
{% endif %}
{{ x.emit_read("x", source, lanes.with_axis(x.rank - 1)) }}
const {{ out.get_type(lanes) }} value = x{{ " != 0" if out.tensor.dtype == "bool" }};
{% endblock %}
