{# The dot product of four unsigned and four signed bytes in each 32-bit lane, with the device's `instructions`. #}
{% macro define_dot_product(instructions, w) %}
#ifndef ADD_DOT_PRODUCTS
{% if instructions == "vpdpbusd" %}
{# AVX-VNNI's encoding reaches only the first 16 registers. #}
{% set register = "x" if w == 8 else "v" %}
#define ADD_DOT_PRODUCTS(sum, unsigned_bytes, signed_bytes) \
__asm__ volatile("{{ '%{vex%} ' if w == 8 }}vpdpbusd %2, %1, %0" : "+{{ register }}"(sum) : "{{ register }}"(unsigned_bytes), "{{ register }}"(signed_bytes))
{% elif instructions == "vpmaddubsw" %}
// vpmaddubsw saturates the sum of each two products to 16 bits, so the caller must bound the bytes.
#define ADD_DOT_PRODUCTS(sum, unsigned_bytes, signed_bytes) { uint{{ w }} pairs; \
__asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0" \
: "+v"(sum), "=&v"(pairs) : "v"(unsigned_bytes), "v"(signed_bytes), "v"((uint{{ w }})0x10001)); }
// The same for two words, whose pairs are added in 16 bits. `ones` is in memory, as no register is left for it.
#define ADD_TWO_DOT_PRODUCTS(sum, unsigned0, signed0, unsigned1, signed1) { uint{{ w }} pairs0, pairs1; \
__asm__ volatile("vpmaddubsw %4, %3, %1; vpmaddubsw %6, %5, %2; vpaddw %2, %1, %1; vpmaddwd %7, %1, %1; vpaddd %1, %0, %0" \
: "+v"(sum), "=&v"(pairs0), "=&v"(pairs1) : "v"(unsigned0), "v"(signed0), "v"(unsigned1), "v"(signed1), "m"(ones)); }
// Adds the pairs to 16-bit sums, which wrap.
#define ADD_NARROW_PRODUCTS(sums, unsigned_bytes, signed_bytes) { uint{{ w }} pairs; \
__asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(unsigned_bytes), "v"(signed_bytes)); }
// The product of bytes that were widened to pairs of 16-bit values.
#define ADD_PAIR_PRODUCTS(sum, left, right) { uint{{ w }} products; \
__asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(left), "v"(right)); }
// Widens the signed bytes of `odd`: its even ones to `even`, and its odd ones in place.
#define WIDEN_SIGNED_BYTES(even, odd) __asm__("vpsllw $8, %1, %0; vpsraw $8, %0, %0; vpsraw $8, %1, %1" : "=&v"(even), "+v"(odd))
{% else %}
#define ADD_DOT_PRODUCTS(sum, unsigned_bytes, signed_bytes) sum += \
{% for shift in (0, 8, 16, 24) %}
((unsigned_bytes) >> {{ shift }} & 255) * as_uint{{ w }}(as_int{{ w }}((signed_bytes) << {{ 24 - shift }}) >> 24){{ " + \\" if not loop.last }}
{% endfor %}
{% endif %}
#endif
{% endmacro %}
