{# Computes one 8-bit matmul with unsigned rows and one with signed rows, to check that the driver accepts the inline
   PTX and that the fragment layout is as expected. Requires one warp. #}
{% include "integer_mma.cl" %}

kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void probe(
    global const uint2* words, global int2* out
) {
    const int local_id = get_local_id(0);
    {% for dtype in ("u8", "i8") %}
    const int4 {{ dtype }}_sums = mma_{{ dtype }}(words[local_id], words[32 + local_id], words[64 + local_id], 0);
    out[{{ 64 * loop.index0 }} + local_id] = {{ dtype }}_sums.lo, out[{{ 64 * loop.index0 + 32 }} + local_id] = {{ dtype }}_sums.hi;
    {% endfor %}
}
