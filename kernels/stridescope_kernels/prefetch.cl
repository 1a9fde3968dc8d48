{# Prefetches the result at `index`, and the epilogue's operands that earlier kernels wrote. #}
{% macro prefetch_result(writer, index) %}
{% for accessor in writer.inputs[writer.operands | length :] + [writer.output] if not accessor.tensor.is_constant %}
PREFETCH({{ accessor.name }} + ({{ accessor.broadcast_to(writer.output.shape).emit_address(index) }}));
{% endfor %}
{% endmacro %}
