{# Combining one value from each of `thread_count` work-items, whose local ids are `stride` apart. The calling kernel
   declares `thread_index`, a work-item's index among them. #}
{% macro combine(kind, a, b, is_float) %}
{% if kind == "max" or kind == "min" %}
{{ b }} {{ ">" if kind == "max" else "<" }} {{ a }}{{ " || %s != %s" % (b, b) if is_float }} ? {{ b }} : {{ a }}
{%- else %}
{{ a }} {{ "*" if kind == "prod" else "+" }} {{ b }}
{%- endif %}
{% endmacro %}

{# Combines the values of `name`: first within groups of `fan_in`, by shuffles if available, then across groups. #}
{% macro reduce_across_threads(writer, name, type, kind, thread_count, stride, group_size) %}
{% set is_float = type.startswith(("float", "double")) %}
{% set has_shuffles = writer.target.has_tensor_cores and type.startswith("float") %}
{% set fan_in = [thread_count, [32 // stride, 1] | max if has_shuffles else 16] | min %}
{% macro reduce_local_array(first, end, distance) %}
{{ name }}s[get_local_id(0)] = {{ name }};
barrier(CLK_LOCAL_MEM_FENCE);
{{ name }} = {{ name }}s[{{ first }}];
for (int other = {{ distance * stride }}; other < {{ end * stride }}; other += {{ distance * stride }}) {
    {{ name }} = {{ combine(kind, name, "%ss[%s + other]" % (name, first), is_float) }};
}
{% endmacro %}
{{ writer.declare_local(type, **{name ~ "s": group_size}) if thread_count > fan_in or not has_shuffles }}
{% if has_shuffles %}
{% for bit in (16, 8, 4, 2, 1) if bit < fan_in %}
{
    const {{ type }} other = ({{ type }})({% for lane in ([".x", ".y", ".z", ".w"] if type == "float4" else [""]) %}shuffle_xor({{ name }}{{ lane }}, {{ bit * stride }}){{ ", " if not loop.last }}{% endfor %});
    {{ name }} = {{ combine(kind, name, "other", true) }};
}
{% endfor %}
{% else %}
{{ reduce_local_array("get_local_id(0) - thread_index %% %d * %d" % (fan_in, stride), fan_in, 1) }}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
{% if thread_count > fan_in %}
{{ reduce_local_array("get_local_id(0) - thread_index * %d" % stride, thread_count, fan_in) }}
{% endif %}
{% endmacro %}
