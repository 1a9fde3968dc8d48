{# Computes a sum, mean, product, minimum or maximum over rows, with the macros of reduction.cl. #}
{% import "reduction.cl" as rows with context %}
{{ rows.start() }}
{{ rows.emit_reduction("value", op.kind, "x") }}
{% if op.kind == "mean" %}
value /= {{ "(%s)%s" % (x.get_type(), writer.format_size(length)) if x.tensor.dtype[0] == "f" else "max(%s, 1)" % writer.format_size(length) }};
{% endif %}
if (requested_row == row && thread_index == 0) {
    {% for axis in reduced_axes %}
    const int i{{ axis }} = 0;
    {% endfor %}
    {{ writer.emit_store("value.s0", index) if is_along_row and lanes.width > 1 else writer.emit_store("value", index, lanes) }}
}
