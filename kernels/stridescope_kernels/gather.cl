{# Gathers slices along one axis, on the pointwise loop. An index that is out of range sets the fault flag, unless
   the op fills zeros. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "lookup.cl" import emit_checked_index, emit_lookup %}
{% set x, indices = writer.operands %}
{% set axis_end = op.axis + indices.rank %}
{% set lane_axis = lanes.axis if lanes.axis is none or lanes.axis < axis_end else lanes.axis - indices.rank + 1 %}
{% if op.title == "GatherRows" %}
const int selected = {{ indices.emit_element(index[:-1]) }};
{{ x.emit_read("value", ["selected", index[-1]], lanes.with_axis(lane_axis)) }}
{% else %}
bool is_inside = true;
{{ emit_checked_index(writer, "selected", indices.emit_element(index[op.axis:axis_end]), x.shape[op.axis]) }}
{{ emit_lookup(writer, index[:op.axis] + ["selected"] + index[axis_end:], lanes.with_axis(lane_axis), op.fills_zeros) }}
{% endif %}
{% endblock %}
