{# Computes log-softmax over rows, with the macros of reduction.cl. The maxima are counted separately, so that log1p
   keeps the logarithm of a probability near 1. #}
{% import "reduction.cl" as rows with context %}
{% set type = x.get_type(lanes) %}
{{ rows.start() }}
{{ rows.emit_reduction("row_max", "max", "x") }}
{{ rows.emit_reduction("other_sum", "sum", "x - row_max == 0 ? (%s)0 : nonpositive_exp_%s(x - row_max)" % (type, type)) }}
{{ rows.emit_reduction("max_count", "sum", "x - row_max == 0 ? (%s)1 : (%s)0" % (type, type)) }}
const {{ type }} log_sum = log1p(other_sum + (max_count - 1));
{{ rows.store_each("x - row_max - log_sum") }}
