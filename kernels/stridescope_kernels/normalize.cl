{# Computes layer or RMS normalization over rows, with the macros of reduction.cl. The variance is summed around the
   mean, because the one-pass formula cancels badly when the mean is large. #}
{% import "reduction.cl" as rows with context %}
{% set count = "(%s)%s" % (x.get_type(), writer.format_size(length)) %}
{{ rows.start() }}
{% if op.centres %}
{{ rows.emit_reduction("mean", "sum", "x") }}
mean /= {{ count }};
{% else %}
const {{ rows.type }} mean = 0;
{% endif %}
{% if op.scales %}
{{ rows.emit_reduction("squares", "sum", "(x - mean) * (x - mean)") }}
const {{ rows.type }} scale = 1 / sqrt(squares / {{ count }} + {{ writer.format_number(op.epsilon, x.tensor.dtype) }});
{% endif %}
{{ rows.store_each("(x - mean) * scale" if op.scales else "x - mean") }}
