{# One accumulator that is compensated if `is_compensated`. The caller declares `name` itself. #}
{% macro declare_error(is_compensated, type, name) %}
{{ "%s %s_error = 0;" % (type, name) if is_compensated }}
{% endmacro %}

{% macro add_term(is_compensated, type, name, term) %}
{% if is_compensated %}
COMPENSATED_ADD({{ type }}, {{ name }}, {{ name }}_error, {{ term }})
{% else %}
{{ name }} += {{ term }};
{% endif %}
{% endmacro %}

{# The step of an online softmax: multiplies `total` by `scale`, and adds the sum of one block. #}
{% macro rescale_and_add(is_compensated, type, total, error, scale, block_sum) %}
{% if is_compensated %}
{{ total }} *= {{ scale }}, {{ error }} *= {{ scale }};
COMPENSATED_ADD({{ type }}, {{ total }}, {{ error }}, {{ block_sum }})
{% else %}
{{ total }} = {{ total }} * {{ scale }} + {{ block_sum }};
{% endif %}
{% endmacro %}
