{# Selects the CPU attention variant for the query count. #}
{% include "attention_cpu_one.cl" if is_single_query else "attention_cpu_many.cl" %}
