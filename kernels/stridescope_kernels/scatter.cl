{# Computes a scatter in two launches: a copy of the data, then the updates. Where updates can collide, one work-item
   applies all those of a line in order. An index that is out of range sets the fault flag. #}
{% if op.copying %}
{% include "copy.cl" %}
{% else %}
{% from "scan.cl" import start %}
{% from "lookup.cl" import emit_checked_index %}
{% set indices, updates = writer.operands[1:] %}
{% set update_index = number_names("i", out.rank) %}
{% set coordinates = update_index[:op.axis] + ["selected"] + update_index[op.axis + 1:] %}
{{ start(writer, updates.shape, op.axis if is_sequential else none, group_size) }}
{% if is_sequential %}
for (int i{{ op.axis }} = 0; i{{ op.axis }} < {{ writer.format_size(updates.shape[op.axis]) }}; i{{ op.axis }}++) {
{% else %}
{
{% endif %}
    bool is_inside = true;
    {{ emit_checked_index(writer, "selected", indices.emit_element(update_index), out.shape[op.axis]) }}
    if (is_inside) {
        {{ updates.emit_read("update", update_index) }}
        {% if op.function %}
        {{ out.emit_read("previous", coordinates) }}
        {% endif %}
        {{ out.emit_write(emit_function(op.function, "previous", "update") if op.function else "update", coordinates) }}
    } else {
        {{ writer.emit_fault() }}
    }
}
{% endif %}
