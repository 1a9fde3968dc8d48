{# Macros for indices that come from the user's data. `emit_checked_index` declares `name`, counting a negative index
   from the end, and clears `is_inside` if it is out of range. #}
{% macro emit_checked_index(writer, name, element, size) %}
const long {{ name }}_raw = {{ element }};
is_inside = is_inside && {{ name }}_raw >= -{{ writer.format_size(size) }} && {{ name }}_raw < {{ writer.format_size(size) }};
const int {{ name }} = {{ name }}_raw < 0 ? {{ name }}_raw + {{ writer.format_size(size) }} : {{ name }}_raw;
{% endmacro %}

{% macro emit_lookup(writer, index, lanes, fills_zeros=False) %}
{{ writer.output.get_type(lanes) }} value = 0;
if (is_inside) {
    {{ writer.operands[0].emit_read("x", index, lanes) }}
    value = x;
}
{% if not fills_zeros %}
else {
    {{ writer.emit_fault() }}
}
{% endif %}
{% endmacro %}
