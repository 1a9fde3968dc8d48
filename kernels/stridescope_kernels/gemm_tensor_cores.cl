{# Computes a matmul or a convolution on NVIDIA tensor cores, with the template that the selected tile belongs to. #}
{% if writer.spec.variant_row_counts %}
// The variant for {{ "many rows" if is_largest_variant else "one row" if tile.rows == 1 else "up to %d rows" % writer.spec.variant_row_counts[-1] }}.
{% endif %}
{% include tile.template %}
