{# Copies a strided view into the output's layout and dtype, on the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
{{ writer.operands[0].broadcast_to(out.shape).emit_read("x", index, lanes) }}
const {{ out.get_type(lanes) }} value = x{{ " != 0" if out.tensor.dtype == "bool" }};
{% endblock %}
