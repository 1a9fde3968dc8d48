{# Computes softmax over rows in three passes, with the macros of reduction.cl. #}
{% import "reduction.cl" as rows with context %}
{% set power = "nonpositive_exp_%s(x - row_max)" % rows.type %}
{{ rows.start() }}
{{ rows.emit_reduction("row_max", "max", "x") }}
{{ rows.emit_reduction("total", "sum", power) }}
{{ rows.store_each(power ~ " / total") }}
