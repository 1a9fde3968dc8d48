{# Assigns one line of `shape` to each work-item: declares i0, i1, ... for every axis except `axis`, which may be
   none. #}
{% macro start(writer, shape, axis, group_size) %}
{% set other_axes = range(shape | length) | reject("eq", axis) | list %}
{% set count = product(other_axes | select_axes(shape)) %}
{{ writer.set_grid(ceil_divide(count, group_size), group_size=group_size) }}
const int line = get_global_id(0);
if (line >= {{ writer.format_size(count) }}) {
    return;
}
{% for other, text in zip(other_axes, writer.unravel_index("line", other_axes | select_axes(shape))) %}
const int i{{ other }} = {{ text }};
{% endfor %}
{% endmacro %}
