{# Gathers slices by tuples of indices, on the pointwise loop. An index that is out of range sets the fault flag. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "lookup.cl" import emit_checked_index, emit_lookup %}
{% set x, indices = writer.operands %}
{% set selected = number_names("selected", indices.shape[-1]) %}
bool is_inside = true;
{% for name in selected %}
{{ emit_checked_index(writer, name, indices.emit_element(index[:indices.rank - 1] + [loop.index0 | string]), x.shape[op.batch_axes + loop.index0]) }}
{% endfor %}
{{ emit_lookup(writer, index[:op.batch_axes] + selected + index[indices.rank - 1:], Lanes()) }}
{% endblock %}
