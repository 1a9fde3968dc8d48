{# Gathers columns of a matrix as rows, on the pointwise loop. An index that is out of range sets the fault flag. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "lookup.cl" import emit_checked_index, emit_lookup %}
bool is_inside = true;
{{ emit_checked_index(writer, "selected", writer.operands[1].emit_element(index[:-1]), writer.operands[0].shape[1]) }}
{{ emit_lookup(writer, [index[-1], "selected"], lanes, op.fills_zeros) }}
{% endblock %}
