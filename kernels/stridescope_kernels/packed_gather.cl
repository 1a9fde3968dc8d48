{# Gathers rows of a packed matrix and dequantizes them, on the pointwise loop. An index that is out of range sets the
   fault flag, unless the op fills zeros. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "lookup.cl" import emit_checked_index %}
bool is_inside = true;
{{ emit_checked_index(writer, "selected", writer.operands[0].emit_element(index[:-1]), writer.operands[1].shape[0]) }}
float value = 0;
if (is_inside) {
    value = {{ emit_weight("selected", index[-1]) }};
}
{% if not op.fills_zeros %}
else {
    {{ writer.emit_fault() }}
}
{% endif %}
{% endblock %}
