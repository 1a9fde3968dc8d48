{# Computes an arithmetic sequence in 64-bit integers, on the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
const {{ out.get_type() }} value = {{ writer.format_size(op.start) }} + (long){{ index[0] }} * {{ writer.format_size(op.step) }};
{% endblock %}
