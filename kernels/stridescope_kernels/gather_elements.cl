{# Gathers one element per index along one axis, on the pointwise loop. An index that is out of range sets the fault
   flag, unless the op fills zeros. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "lookup.cl" import emit_checked_index, emit_lookup %}
{% set x, indices = writer.operands %}
bool is_inside = true;
{{ emit_checked_index(writer, "selected", indices.emit_element(index), x.shape[op.axis]) }}
{{ emit_lookup(writer, index[:op.axis] + ["selected"] + index[op.axis + 1:], Lanes(), op.fills_zeros) }}
{% endblock %}
