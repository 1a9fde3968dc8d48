{# Computes the indices of the top k elements along one axis. One work-item takes each line. The output holds a heap
   of the best indices so far, with the worst at the root, and is sorted at the end. #}
{% from "scan.cl" import start %}
{% set x, index, count = writer.operands[0], number_names("i", out.rank), writer.format_size(op.count) %}
{% macro element(at) %}{{ x.emit_element(index[:op.axis] + [at] + index[op.axis + 1:]) }}{% endmacro %}
{% macro slot(at) %}{{ out.emit_element(index[:op.axis] + [at] + index[op.axis + 1:]) }}{% endmacro %}
{% macro is_better(a, b) -%}
{% set high, low = (a, b) if op.largest else (b, a) -%}
{% set nan = "%s_x != %s_x ? %s_x == %s_x || %s < %s : " % (high, high, low, low, a, b) if x.tensor.dtype[0] == "f" else "" -%}
({{ high }}_x > {{ low }}_x || ({{ nan }}{{ a }}_x == {{ b }}_x && {{ a }} < {{ b }}))
{%- endmacro %}
{% macro fetch(name, at) %}
int {{ name }} = {{ at }};
{{ x.get_type() }} {{ name }}_x = {{ element(name) }};
{% endmacro %}
{# Inserts `entry` at or below index `vacant`, in a heap of `size` entries. #}
{% macro sift_down(size) %}
for (int child = 2 * vacant + 1; child < {{ size }}; child = 2 * vacant + 1) {
    {{ fetch("worse", slot("child")) }}
    {{ fetch("other", slot("min(child + 1, %s - 1)" % size)) }}
    if ({{ is_better("worse", "other") }}) {
        worse = other, worse_x = other_x, child++;
    }
    if (!{{ is_better("entry", "worse") }}) {
        break;
    }
    {{ slot("vacant") }} = worse;
    vacant = child;
}
{{ slot("vacant") }} = entry;
{% endmacro %}
{{ start(writer, out.shape, op.axis, group_size) }}
for (int step = {{ count }} - 1; step >= 0; step--) {
    int vacant = step;
    {{ fetch("entry", "step") }}
    {{ sift_down(count) }}
}
{{ fetch("root", slot("0")) }}
for (int step = {{ count }}; step < {{ writer.format_size(x.shape[op.axis]) }}; step++) {
    {{ fetch("entry", "step") }}
    if ({{ is_better("entry", "root") }}) {
        int vacant = 0;
        {{ sift_down(count) }}
        root = {{ slot("0") }};
        root_x = {{ element("root") }};
    }
}
for (int last = {{ count }} - 1; last > 0; last--) {
    int vacant = 0;
    {{ fetch("entry", slot("last")) }}
    {{ slot("last") }} = {{ slot("0") }};
    {{ sift_down("last") }}
}
