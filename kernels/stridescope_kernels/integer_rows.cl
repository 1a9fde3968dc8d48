{# The functions that prepare a block of 8-bit rows for integer_panel.cl. They depend on the device only. #}
{% from "integer_dot.cl" import define_dot_product %}
{{ define_dot_product(instructions, w) }}
#ifndef INTEGER_FUNCTION
#ifdef __clang__
#define INTEGER_FUNCTION static FULL_VECTOR_WIDTH __attribute__((noinline))
#else
#define INTEGER_FUNCTION static
#endif
// How many products are summed in 16 bits. WIDEN converts the bytes first, and so cannot saturate.
enum { ADD_PAIRS, ADD_QUADS, WIDEN };
// Four bytes that were taken out of a row, as two pairs of 16-bit values.
typedef struct {
    ushort row, word;
    uint even_values, odd_values;
} Outlier;
// Rows of unsigned bytes, `pitch` words apart, each padded with its zero point. Sums are unsigned, so that they wrap.
typedef struct {
    uint* words;
    Outlier* outliers;
    int row_count, word_count, pitch, outlier_count, is_signed, method;
    uint zero_points[{{ max_row_count }}], offsets[{{ max_row_count }}], totals[{{ max_row_count }}];
} IntegerRows;
// Sets `totals` to the sum of each row's differences from its zero point.
INTEGER_FUNCTION void sum_rows(IntegerRows* rows) {
    for (int r = 0; r < rows->row_count; r++) {
        uint{{ w }} sum = 0;
        for (int k = 0; k < rows->pitch; k += {{ w }}) {
            const uint{{ w }} bytes = vload{{ w }}(0, rows->words + r * rows->pitch + k), ones = 0x01010101;
            ADD_DOT_PRODUCTS(sum, bytes, ones);
        }
        rows->totals[r] = {% for lane in "0123456789abcdef"[:w] %}sum.s{{ lane }} {{ "-" if loop.last else "+" }} {% endfor %}4 * rows->pitch * rows->zero_points[r];
    }
}
{% if instructions == "vpmaddubsw" %}
typedef uchar uchar32 __attribute__((ext_vector_type(32)));
// Returns the sums of adjacent bytes of `minuend - subtrahend`, where that is positive.
INLINE short16 sum_positive_pairs(const uint8 minuend, const uint8 subtrahend) {
    short16 sums;
    __asm__("vpsubusb %2, %1, %0; vpmaddubsw %3, %0, %0" : "=&x"(sums) : "x"(minuend), "x"(subtrahend), "x"((uint8)0x01010101));
    return sums;
}
// Lists each vector of eight words in which a sum of two or four products could saturate, with some weights.
// Unsigned bytes multiply weights from -128 to 127, so their sum may reach 256. Signed bytes are centered on the
// zero point here, and multiply weights from 0 to 255, so their sum may reach 127 in each direction.
INLINE int find_outliers(IntegerRows* rows, uint2* hits, const bool is_signed) {
    const int row_count = rows->row_count, word_count = rows->word_count, pitch = rows->pitch;
    const short16 limit = is_signed ? 127 : 256;
    uint* words = rows->words;
    int hit_count = 0;
    for (int r = 0; r < row_count; r++) {
        const uint8 center = is_signed ? rows->zero_points[r] * 0x01010101 : 0;
        int8 total = 0;
        #pragma nounroll
        for (int k = 0; k < word_count; k += 8) {
            const uint8 bytes = vload8(0, words + r * pitch + k);
            short16 sums = sum_positive_pairs(bytes, center);
            if (is_signed) {
                const short16 negative_sums = sum_positive_pairs(center, bytes);
                total += __builtin_ia32_pmaddwd256(sums - negative_sums, (short16)1);
                sums = sums > negative_sums ? sums : negative_sums;
                vstore8(as_uint8(__builtin_astype(bytes, uchar32) - __builtin_astype(center, uchar32)), 0, words + r * pitch + k);
            }
            // Of two words that are too large together, only the larger is an outlier.
            const short16 others = as_short16(as_uint8(sums).s10325476);
            const short16 flags = ((sums > limit) & (short)0xff) | ((sums + (others > sums ? (short16)0 : others) > limit) << 8);
            uint mask;
            __asm__("vpmovmskb %1, %0" : "=r"(mask) : "x"(flags));
            hits[hit_count] = (uint2)(r << 16 | k, mask);
            hit_count += mask != 0;
        }
        if (is_signed) {
            const int4 half_total = total.lo + total.hi;
            rows->offsets[r] = -128 * (uint)(half_total.x + half_total.y + half_total.z + half_total.w);
        }
    }
    return hit_count;
}
// Selects the cheapest exact method for these rows. Unless that widens them, moves each word that could saturate to
// `outliers`, which makes vpmaddubsw exact on the rest. `hits` is scratch.
INTEGER_FUNCTION void remove_outliers(IntegerRows* rows, uint2* hits, const int panel_count) {
    rows->method = WIDEN;
    if (panel_count * rows->word_count <= {{ max_unscanned_words }}) {
        return;
    }
    const bool is_signed = rows->zero_points[0] >= {{ min_centered_zero_point }};
    const int hit_count = is_signed ? find_outliers(rows, hits, true) : find_outliers(rows, hits, false);
    long pair_count = 0, quad_count = 0;
    for (int hit = 0; hit < hit_count; hit++) {
        pair_count += __builtin_popcount(hits[hit].y & 0x55555555), quad_count += __builtin_popcount(hits[hit].y & 0xaaaaaaaa);
    }
    // In tenths of a cycle, for two vectors of columns, as measured on Zen 3.
    const long product_count = (long)panel_count * rows->row_count * rows->word_count, outlier_cost = 45 * panel_count + 200;
    const long pair_cost = 21 * product_count + outlier_cost * pair_count;
    const long quad_cost = rows->word_count % 2 ? LONG_MAX : 18 * product_count + outlier_cost * quad_count;
    if (31 * product_count < min(pair_cost, quad_cost)) {
        for (int r = 0; r < rows->row_count && is_signed; r++) {
            rows->offsets[r] = 0;
            for (int k = 0; k < rows->word_count; k += 8) {
                *(uchar32*)(rows->words + r * rows->pitch + k) += (uchar)rows->zero_points[r];
            }
        }
        return;
    }
    const bool adds_two_words = quad_cost < pair_cost;
    Outlier* outlier = rows->outliers;
    for (int hit = 0; hit < hit_count; hit++) {
        const uint r = hits[hit].x >> 16, flags = hits[hit].y >> adds_two_words, center = is_signed ? rows->zero_points[r] : 0;
        for (uint mask = (flags | flags >> 2) & 0x11111111; mask; mask &= mask - 1) {
            const int k = (hits[hit].x & 0xffff) + __builtin_ctz(mask) / 4;
            uint* word = rows->words + r * rows->pitch + k;
            const short4 values = __builtin_convertvector(as_uchar4(*word) + (uchar)center, short4) - (short)center;
            *outlier = (Outlier){r, k, as_uint(values.even), as_uint(values.odd)};
            outlier += k < rows->word_count;
            rows->offsets[r] += is_signed ? 128 * (values.x + values.y + values.z + values.w) : 0;
            *word = 0;
        }
    }
    for (int r = 0; r < rows->row_count && is_signed; r++) {
        rows->zero_points[r] = 0;
    }
    rows->is_signed = is_signed, rows->method = adds_two_words ? ADD_QUADS : ADD_PAIRS, rows->outlier_count = outlier - rows->outliers;
}
{% endif %}
#endif
