{# Computes max, average or sum pooling, on the pointwise loop. Taps outside the input are skipped. The
   average of 8-bit levels is that of their differences from the zero point, in f32. #}
{% extends "pointwise.cl" %}
{% block element %}
{% from "window.cl" import for_each_tap, for_each_valid_tap %}
{% from "summation.cl" import declare_error, add_term %}
{% set x, type = writer.operands[0], "float%s" % (lanes.width if lanes.width > 1 else "") if op.is_quantized else out.get_type(lanes) %}
{% set is_compensated = op.kind != "max" and not op.is_quantized and out.tensor.dtype[0] == "f" and is_long_sum(product(op.window)) %}
{{ type }} value = {{ writer.format_identity(op.kind, out.tensor.dtype) }};
{{ declare_error(is_compensated, type, "value") }}
int tap_count = 0;
{% macro add_tap() %}
{% if op.kind == "max" %}
value = x > value{{ " || x != x" if out.tensor.dtype[0] == "f" }} ? x : value;
{% else %}
{{ add_term(is_compensated, type, "value", "convert_%s(x) - in1[0]" % type if op.is_quantized else "x") }}
{% endif %}
tap_count++;
{% endmacro %}
{% if writer.target.is_gpu and product(x.shape[2:]) is integer and product(x.shape[2:]) %}
{# The loads are unconditional, with clamped indices, so that they are in flight together. #}
{% call(coordinates, taps, is_inside) for_each_tap(writer, index, emit_window_indices) %}
{% set clamped = number_names("clamped", taps | length) %}
{% for name in clamped %}
const int {{ name }} = clamp({{ coordinates[loop.index0 + 2] }}, 0, {{ x.shape[loop.index0 + 2] - 1 }});
{% endfor %}
{{ x.emit_read("x", coordinates if is_inside == "true" else coordinates[:2] + clamped, lanes) }}
if ({{ is_inside | replace("&&", "&") }}) {
    {{ add_tap() }}
}
{% endcall %}
{% else %}
{% call(coordinates, taps) for_each_valid_tap(writer, index, emit_window_indices) %}
{{ x.emit_read("x", coordinates, lanes) }}
{{ add_tap() }}
{% endcall %}
{% endif %}
{% if op.kind == "average" %}
{% if op.counts_padding %}
// The padding counts, but not the part of a last window that reaches past it.
tap_count = 1;
{% for size in op.window %}
{% set a = loop.index0 %}
tap_count *= min({{ size }}, ({{ writer.format_size(op.lower[a] + x.shape[a + 2] + op.upper[a] + op.dilations[a] - 1) }} - {{ index[a + 2] }} * {{ op.strides[a] }}) / {{ op.dilations[a] }});
{% endfor %}
{% endif %}
value /= ({{ "float" if op.is_quantized else out.get_type() }})tap_count;
{% endif %}
{% endblock %}
