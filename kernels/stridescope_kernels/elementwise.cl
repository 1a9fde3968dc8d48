{# Evaluates a formula on broadcast operands, on the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
{% set names = number_names("x", writer.operands | length) %}
{% for name, operand in zip(names, writer.operands) %}
{{ operand.broadcast_to(out.shape).emit_read(name, index, lanes) }}
{% endfor %}
{% set steps, result = writer.emit_formula(op.formula, names, "t", lanes) %}
{{ steps }}
const {{ out.get_type(lanes) }} value = {{ result }};
{% endblock %}
