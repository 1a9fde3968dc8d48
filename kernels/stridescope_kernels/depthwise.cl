{# Computes a depthwise convolution on the pointwise loop, with vectors along the channels. Only the load is
   conditional, so a GPU can have all of a window's loads in flight together. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "window.cl" import for_each_tap %}
{% from "summation.cl" import declare_error, add_term %}
{% set is_compensated = out.tensor.dtype[0] == "f" and is_long_dot_product(product(op.window)) %}
{{ out.get_type(lanes) }} value = 0;
{{ declare_error(is_compensated, out.get_type(lanes), "value") }}
{% call(coordinates, taps, is_inside) for_each_tap(writer, index, emit_window_indices) %}
{{ out.get_type(lanes) }} tap_value = 0;
if ({{ is_inside }}) {
    {{ writer.operands[0].emit_read("x", coordinates, lanes) }}
    tap_value = x;
}
{{ writer.operands[1].emit_read("weight", [index[1], "0", "0"] + taps, lanes.with_axis(0)) }}
{{ add_term(is_compensated, out.get_type(lanes), "value", "tap_value * weight") }}
{% endcall %}
{% endblock %}
