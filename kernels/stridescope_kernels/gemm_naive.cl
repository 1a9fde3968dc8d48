{# Computes a matmul or a convolution of any dtype and layout, one dot product per element, on the pointwise loop. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "dot_product.cl" import emit_dot_product %}
{% set group, row, column = gemm.split_result_index(index) %}
const int group = {{ group }}, row = {{ row }}, column = {{ column }};
{{ gemm.term_type }} value = 0;
{{ emit_dot_product(writer, gemm, "value", "group", "row", "column") }}
{% endblock %}
