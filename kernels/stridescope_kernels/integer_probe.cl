{# Computes one vector of dot products, to check that the compiler and the processor accept the instructions. #}
{% from "integer_dot.cl" import define_dot_product %}
{{ define_dot_product(instructions, w) }}
kernel __attribute__((min_vector_width({{ 32 * w }}))) void probe(global const uint* words, global uint* out) {
    const uint{{ w }} unsigned_bytes = vload{{ w }}(0, words), signed_bytes = vload{{ w }}(1, words);
    uint{{ w }} sum = vload{{ w }}(0, out);
    ADD_DOT_PRODUCTS(sum, unsigned_bytes, signed_bytes);
    vstore{{ w }}(sum, 0, out);
}
