{# Pads with a constant, or by repeating, reflecting or wrapping the edges, on the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
{% set x = writer.operands[0] %}
bool is_inside = true;
{% for axis in range(x.rank) %}
{% set j, size = "j%d" % axis, writer.format_size(x.shape[axis]) %}
int {{ j }} = {{ index[axis] }} - {{ writer.format_size(op.lower[axis]) }};
{% if op.lower[axis] == 0 and op.upper[axis] == 0 %}
{% elif op.mode == "constant" %}
is_inside = is_inside && {{ j }} >= 0 && {{ j }} < {{ size }};
{% elif op.mode == "edge" %}
{{ j }} = clamp({{ j }}, 0, {{ size }} - 1);
{% elif op.mode == "wrap" %}
{{ j }} = ({{ j }} % {{ size }} + {{ size }}) % {{ size }};
{% else %}
{{ j }} = (int)abs({{ j }}) % max(2 * {{ size }} - 2, 1);
{{ j }} = min({{ j }}, 2 * {{ size }} - 2 - {{ j }});
{% endif %}
{% endfor %}
{{ out.get_type(lanes) }} value = {{ writer.operands[1].emit_element([]) }};
if (is_inside) {
    {{ x.emit_read("x", number_names("j", x.rank), lanes) }}
    value = x;
}
{% endblock %}
