{# Stores sizes that the host computed in a tensor that kernels can read. #}
{% extends "pointwise.cl" %}
{% block element %}
const long values[] = { {% for value in op.type.values %}{{ writer.format_size(value) }}, {% endfor %}0 };
const {{ out.get_type() }} value = values[{{ writer.ravel_index(index, out.shape) }}];
{% endblock %}
