{# Computes fused attention for a single query, as in decoding, on a CPU. A work-item takes one head through blocks
   of 64 keys. One query would fill only one lane, so vectors run along the head. Requires head sizes that are
   multiples of the vector width. #}
{% set w, BLOCK = writer.target.lanes, 64 %}
{% from "summation.cl" import rescale_and_add %}
{% set is_long = is_long_dot_product(count) %}
{% set head, last = writer.unravel_index("head", batch), batch | length + 1 %}
{% macro sum_lanes(name) %}
{% for half in (8, 4, 2, 1) if half < w %}
const float{{ half if half > 1 }} {{ name }}{{ half }} = {{ name }}{{ 2 * half }}.lo + {{ name }}{{ 2 * half }}.hi;
{% endfor %}
{% endmacro %}
{{ writer.set_grid(product(batch)) }}
// The variant for a single query.
const int head = get_global_id(0);
float{{ w }} query[{{ depth // w }}], result[{{ width // w }}] = {0}, totals{{ w }} = 0;
{% if is_long %}
float{{ w }} result_error[{{ width // w }}] = {0}, total_error = 0;
{% endif %}
float score[{{ BLOCK }}], running_max = -FLT_MAX;
for (int c = 0; c < {{ depth // w }}; c++) {
    {{ queries.emit_read("q", head + ["0", "c * %d" % w], Lanes(w, last)) }}
    query[c] = q * {{ writer.format_number(op.scale) }};
}
for (int first = 0; first < {{ writer.format_size(count) }}; first += {{ BLOCK }}) {
    const int length = min({{ BLOCK }}, {{ writer.format_size(count) }} - first);
    float new_max = running_max;
    #pragma nounroll
    for (int j = 0; j < length; j++) {
        float{{ w }} sum{{ w }} = 0;
        for (int c = 0; c < {{ depth // w }}; c++) {
            {{ keys.emit_read("key", head + ["c * %d" % w, "first + j"], Lanes(w, last - 1)) }}
            sum{{ w }} += query[c] * key;
        }
        {{ sum_lanes("sum") }}
        score[j] = sum1{{ " + " ~ mask.emit_element(head + ["0", "first + j"]) if mask }};
        new_max = score[j] > new_max ? score[j] : new_max;
    }
    for (int j = length; j < {{ BLOCK }}; j++) {
        score[j] = -INFINITY;
    }
    const float{{ w }} rescale = flushed_exp_float{{ w }}((float{{ w }})(running_max - new_max));
    running_max = new_max;
    float{{ w }} block_total = 0, block_result[{{ width // w }}] = {0};
    #pragma nounroll
    for (int v = 0; v < {{ BLOCK // w }}; v++) {
        const float{{ w }} weights = flushed_exp_float{{ w }}(vload{{ w }}(v, score) - new_max);
        vstore{{ w }}(weights, v, score);
        block_total += weights;
    }
    {{ rescale_and_add(is_long, "float%d" % w, "totals%d" % w, "total_error", "rescale", "block_total") }}
    #pragma nounroll
    for (int j = 0; j < length; j++) {
        for (int c = 0; c < {{ width // w }}; c++) {
            {{ values.emit_read("value_vector", head + ["first + j", "c * %d" % w], Lanes(w, last)) }}
            block_result[c] += score[j] * value_vector;
        }
    }
    for (int c = 0; c < {{ width // w }}; c++) {
        {{ rescale_and_add(is_long, "float%d" % w, "result[c]", "result_error[c]", "rescale", "block_result[c]") }}
    }
}
{{ sum_lanes("totals") }}
#pragma nounroll
for (int c = 0; c < {{ width // w }}; c++) {
    const float{{ w }} value = {{ "totals1 > 0" if op.guarded else writer.format_size(count) }} ? result[c] / totals1 : (float{{ w }})0;
    {{ writer.emit_store("value", head + ["0", "c * %d" % w], Lanes(w, last)) }}
}
