{# Computes a cumulative sum or product along one axis. One work-item scans each line. Supports any dtype and layout. #}
{% from "scan.cl" import start %}
{% set x, index, length = writer.operands[0], number_names("i", out.rank), writer.format_size(out.shape[op.axis]) %}
{{ start(writer, out.shape, op.axis, group_size) }}
{{ out.get_type() }} total = {{ 1 if op.function == "mul" else 0 }};
{% set is_compensated = out.tensor.dtype[0] == "f" and is_long_sum(out.shape[op.axis]) %}
{{ "%s error = 0;" % out.get_type() if is_compensated }}
for (int step = 0; step < {{ length }}; step++) {
    const int i{{ op.axis }} = {{ "%s - 1 - step" % length if op.backwards else "step" }};
    const {{ out.get_type() }} previous_total = total;
    {{ x.emit_read("x", index) }}
    {% if is_compensated %}
    COMPENSATED_{{ "ADD" if op.function == "add" else "MULTIPLY" }}({{ out.get_type() }}, total, error, x)
    {% else %}
    total = {{ emit_function(op.function, "total", "x") }};
    {% endif %}
    {{ writer.emit_store("previous_total" if op.exclusive else "total", index) }}
}
