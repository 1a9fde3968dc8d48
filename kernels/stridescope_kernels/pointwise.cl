{# The loop of every kernel that computes each output element independently, in the output's storage order. A work-
   item takes `chunk` spans of the innermost axis. The `element` block declares `value`. #}
{% set shape = outer | select_axes(out.shape) %}
{% set items = product(shape) * spans %}
{% set coordinates = writer.unravel_index("item", shape + [spans], "item_count") %}
{{ writer.set_grid(ceil_divide(items, chunk * group_size), group_size=group_size) }}
const int first_item = get_global_id(0) * {{ writer.format_argument("items_per_chunk", chunk) }};
for (int item = first_item; item < min(first_item + {{ writer.format_argument("items_per_chunk", chunk) }}, (int){{ writer.format_argument("item_count", items) }}); item++) {
    {% for axis in outer %}
    const int i{{ axis }} = {{ coordinates[loop.index0] }};
    {% endfor %}
    {% if lanes.axis is none %}
    {
    {% elif span == 1 %}
    {
        const int i{{ lanes.axis }} = {{ coordinates[-1] }} * {{ lanes.width }};
    {% else %}
    const int start = {{ coordinates[-1] }} * {{ span }}, end = min(start + {{ span }}, (int){{ writer.format_argument("inner_size", length, 17) }});
    for (int i{{ lanes.axis }} = start; i{{ lanes.axis }} < end; i{{ lanes.axis }} += {{ lanes.width }}) {
    {% endif %}
        {% if lanes.count %}
        const int count = end - i{{ lanes.axis }};
        {% endif %}
        {% block element scoped %}{% endblock %}

        {{ writer.emit_store("value", index, lanes) }}
    }
}
