{# Math functions for every floating-point type, named FUNCTION_TYPE. A result depends on its own lane only, and
   subnormal results are kept. CPU vectors use polynomial fits, which are several times as fast as PoCL's built-ins. #}
{% for type in ["float"] + vector_types + ["double"] %}
{% set is_vector, suffix = type in vector_types, "" if type == "double" else "f" %}
{% set mask_type, bits_type = type | replace("float", "int"), type | replace("float", "uint") %}
{{ "#ifdef cl_khr_fp64" if type == "double" }}
{% if is_vector and not is_gpu %}
// exp(x) within 3e-7, as a polynomial times 2^(n + bias), which must be a normal number. `scale` is 2^-bias. Adding
// 1.5 * 2^23 leaves the rounded exponent in the low bits.
INLINE {{ type }} biased_exp_{{ type }}(const {{ type }} x, const int bias, const float scale) {
    const {{ type }} shifted = x * M_LOG2E_F + (12583039.0f + bias), n = shifted - (12583039.0f + bias);
    const {{ type }} r = x - n * 0.693359375f + n * 2.12194440e-4f;
    {{ type }} p = 0.008290228f * scale;
    {% for coefficient in ("0.0418983944f", "0.166676401f", "0.499991461f", "0.999999705f", "1") %}
    p = p * r + ({{ type }})({{ coefficient }} * scale);
    {% endfor %}
    return p * as_{{ type }}(as_{{ bits_type }}(shifted) << 23);
}
// Requires x <= 0 or NaN. exp(-104) rounds to 0.
INLINE {{ type }} nonpositive_exp_{{ type }}(const {{ type }} x) {
    return biased_exp_{{ type }}(x < -104 ? ({{ type }})-104 : x, 64, 0x1p-64f);
}
// For attention weights, which have a maximum of 1. Subnormal weights are negligible, and slow to multiply on x86.
INLINE {{ type }} flushed_exp_{{ type }}(const {{ type }} x) {
    return x < -87.3f ? ({{ type }})0 : biased_exp_{{ type }}(x, 0, 1);
}
INLINE {{ type }} exp_{{ type }}(const {{ type }} x) {
    return x < 0 ? nonpositive_exp_{{ type }}(x) : x <= 88.72283f ? biased_exp_{{ type }}(x, -1, 2) : x + INFINITY;
}
// A rational fit, within 4e-7.
INLINE {{ type }} erf_{{ type }}(const {{ type }} x) {
    const {{ type }} z = x * x, magnitude = fabs(x);
    const {{ type }} p = ((((2.05008402e-6f * z + 2.84883737e-4f) * z + 3.765652e-3f) * z + 0.0527488313f) * z + 0.190407253f) * z + 1.12837915f;
    const {{ type }} q = ((((3.80917345e-5f * z + 1.16254444e-3f) * z + 0.0149692863f) * z + 0.114109441f) * z + 0.502076775f) * z + 1;
    const {{ type }} fit = magnitude * p / q;
    return copysign(magnitude > 3.92f ? ({{ type }})1 : fit > 1 ? ({{ type }})1 : fit, x);
}
{% else %}
#define nonpositive_exp_{{ type }} exp
#define exp_{{ type }} exp
#define erf_{{ type }} erf
{% endif %}
{% for name in ("sin", "cos", "tan") %}
{% if is_vector %}
// In PoCL, one lane above 2^23 corrupts the smaller lanes, so the two ranges are evaluated separately.
INLINE {{ type }} {{ name }}_{{ type }}(const {{ type }} x) {
    const {{ mask_type }} is_small = fabs(x) < 0x1p23f;
    const {{ type }} small = {{ name }}(is_small ? x : ({{ type }})0);
    return all(is_small) ? small : is_small ? small : {{ name }}(x);
}
{% else %}
#define {{ name }}_{{ type }} {{ name }}
{% endif %}
{% endfor %}
// Beyond the threshold the exact result rounds to 1, which a built-in may miss by an ulp.
INLINE {{ type }} tanh_{{ type }}(const {{ type }} x) {
    return fabs(x) > {{ "19.062" if type == "double" else "9.011f" }} ? copysign(({{ type }})1, x) : tanh(x);
}
// exp(-x) would overflow while the result is still representable.
INLINE {{ type }} sigmoid_{{ type }}(const {{ type }} x) {
    const {{ type }} power = nonpositive_exp_{{ type }}(-fabs(x));
    return (x < 0 ? power : ({{ type }})1) / (1 + power);
}
INLINE {{ type }} gelu_{{ type }}(const {{ type }} x) {
    return 0.5f * x * (1 + erf_{{ type }}(x * 0.7071067811865476{{ suffix }}));
}
// 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which costs one exp.
INLINE {{ type }} gelu_tanh_{{ type }}(const {{ type }} x) {
    return x * sigmoid_{{ type }}(x * (1.5957691216057308{{ suffix }} + 0.07135481627260025{{ suffix }} * x * x));
}
{{ "#endif" if type == "double" }}
{% endfor %}
// Rounds to even and saturates. Adding 1.5 * 2^23 leaves the rounded value in the low bits. NaN gives the lowest value.
{% for w in [""] + widths %}
{% for type, low, high in (("uchar", 0, 255), ("char", -128, 127)) %}
INLINE {{ type }}{{ w }} quantize_{{ type }}{{ w }}(float{{ w }} x, const float{{ w }} zero_point) {
    const float{{ w }} low = {{ low }} - zero_point, high = {{ high }} - zero_point;
    x = x > low ? x : low;
    return convert_{{ type }}{{ w }}(as_int{{ w }}((x < high ? x : high) + 0x1.8p23f) + (convert_int{{ w }}(zero_point) - 0x4b400000));
}
{% endfor %}
{% endfor %}
// Wraps on overflow. A negative exponent gives the truncated reciprocal.
INLINE long integer_power(const long base, long exponent) {
    if (exponent < 0) {
        return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    }
    ulong result = 1;
    for (ulong factor = base; exponent; exponent >>= 1, factor *= factor) {
        result *= exponent & 1 ? factor : 1;
    }
    return result;
}
// The square root of a 128-bit integer, rounded down.
INLINE ulong wide_sqrt(const ulong low, const ulong high) {
    ulong root = 0;
    for (ulong bit = 1UL << 63; bit; bit >>= 1) {
        const ulong candidate = root | bit, square_high = mul_hi(candidate, candidate);
        root = square_high < high || (square_high == high && candidate * candidate <= low) ? candidate : root;
    }
    return root;
}
// Kahan's compensated sum: `error` holds the excess of `sum` over the exact sum. It is 0 if `sum` is not finite.
#define COMPENSATED_ADD(type, sum, error, term) { \
const type corrected_term = (term) - error, next_sum = sum + corrected_term, next_error = (next_sum - sum) - corrected_term; \
sum = next_sum, error = next_error - next_error == 0 ? next_error : (type)0; }
// The same for a product. fma gives the exact rounding error of each multiplication.
#define COMPENSATED_MULTIPLY(type, product, error, factor) { \
const type rounded_product = product * (factor), correction = fma(product, factor, -rounded_product) - error * (factor); \
const type next_product = correction - correction == 0 && correction != 0 ? rounded_product + correction : rounded_product; \
const type next_error = (next_product - rounded_product) - correction; \
product = next_product, error = next_error - next_error == 0 ? next_error : (type)0; }
