{# Winograd's F(2x2, 3x3) in integers. The weights' transform is doubled along each axis, so every value is an integer of
   at most 12 bits, and the result is exactly four times the convolution. A word holds two channels. #}
{% set R, V, w = tile.rows, tile.vectors, tile.width %}
#ifndef INTEGER_WINOGRAD
#define INTEGER_WINOGRAD
{% for type in ("uchar", "char") %}
// Transforms a tile of 4x4 `pixels` into 16 rows of `depth` values.
INLINE void transform_{{ type }}_tile(const {{ type }}* const* pixels, short16* restrict rows, const int depth, const short zero_point) {
    #pragma nounroll
    for (size_t d = 0; d < depth / 16; d++) {
        short16 sums[4][4];
        #pragma unroll
        for (int y = 0; y < 4; y++) {
            {% for x in range(4) %}
            const short16 pixel{{ x }} = __builtin_convertvector(vload16(d, pixels[4 * y + {{ x }}]), short16);
            {% endfor %}
            sums[y][0] = pixel0 - pixel2, sums[y][1] = pixel1 + pixel2, sums[y][2] = pixel2 - pixel1, sums[y][3] = pixel1 - pixel3;
        }
        short16* row = rows + d;
        {% for y in range(4) %}
        {% for x in range(4) %}
        {# The zero point cancels in every difference. #}
        *row = {{ ("sums[0][x] - sums[2][x]", "sums[1][x] + sums[2][x]", "sums[2][x] - sums[1][x]", "sums[1][x] - sums[3][x]")[y] | replace("x", x | string) }}{{ " - (short)(4 * zero_point)" if x == y == 1 }}, row += depth / 16;
        {% endfor %}
        {% endfor %}
    }
}
{% endfor %}
#endif
#ifndef {{ name | upper }}
#define {{ name | upper }}
// Multiplies transformed tiles, which are `pitch` words apart, by one panel of weights. Sets 2x2 sums for each tile.
INTEGER_FUNCTION void {{ name }}(const uint* restrict tiles, const int tile_count, const size_t pitch, const size_t word_count, global const char* restrict weights, int{{ w }}* restrict sums) {
    // The extra word keeps the 16 matrices in different sets of the cache.
    short16 matrices[{{ 16 * (max_depth // 2 + 1) * V }}];
    const size_t matrix_pitch = (word_count + 1) * {{ V }};
    #pragma nounroll
    for (size_t index = 0; index < word_count * {{ V }}; index++) {
        short16 lines[4][3];
        #pragma unroll
        for (int x = 0; x < 3; x++) {
            {% for y in range(3) %}
            const short16 tap{{ y }} = __builtin_convertvector(vload16(({{ 3 * y }} + x) * word_count * {{ V }} + index, weights), short16);
            {% endfor %}
            lines[0][x] = tap0, lines[1][x] = tap0 + tap2 + tap1, lines[2][x] = tap0 + tap2 - tap1, lines[3][x] = tap2;
        }
        short16* matrix = matrices + index;
        #pragma unroll
        for (int y = 0; y < 4; y++) {
            {% for value in ("lines[y][0]", "lines[y][0] + lines[y][2] + lines[y][1]", "lines[y][0] + lines[y][2] - lines[y][1]", "lines[y][2]") %}
            *matrix = {{ value }}, matrix += matrix_pitch;
            {% endfor %}
        }
    }
    uint{{ w }} products[{{ max_tile_count }}][{{ 17 * V }}];
    // Each group of tiles prefetches a part of the next panel.
    global const char* next_panel = weights + 9 * word_count * {{ 2 * V * w }};
    const int prefetch_stride = 9 * {{ 2 * 2 * V * w * R // 16 }} / tile_count + 1;
    #pragma nounroll
    for (int position = 0; position < 16; position++) {
        const uint{{ w }}* matrix = (const uint{{ w }}*)matrices + position * matrix_pitch;
        #pragma nounroll
        for (int first = 0; first < tile_count; first += {{ R }}) {
            {% for r in range(R) %}
            const uint* row{{ r }} = tiles + (first + {{ r }}) * pitch + position * word_count;
            uint{{ w }} {{ number_names("sum%d_" % r, V) | join(" = 0, ") }} = 0;
            {% endfor %}
            #pragma nounroll
            for (size_t k = 0; k < word_count; k += 2) {
                {% for n in range(2) %}
                {% for v in range(V) %}
                const uint{{ w }} right{{ n }}_{{ v }} = matrix[(k + {{ n }}) * {{ V }} + {{ v }}];
                {% endfor %}
                {% for r in range(R) %}
                const uint{{ w }} left{{ n }}_{{ r }} = row{{ r }}[k + {{ n }}];
                {% for v in range(V) %}
                ADD_PAIR_PRODUCTS(sum{{ r }}_{{ v }}, left{{ n }}_{{ r }}, right{{ n }}_{{ v }});
                {% endfor %}
                {% endfor %}
                {% endfor %}
                PREFETCH(next_panel);
                next_panel += prefetch_stride;
            }
            {% for r in range(R) %}
            {% for v in range(V) %}products[first + {{ r }}][position * {{ V }} + {{ v }}] = sum{{ r }}_{{ v }}{{ ";" if loop.last else ", " }}{% endfor %}

            {% endfor %}
        }
    }
    #pragma nounroll
    for (int index = 0; index < tile_count * {{ V }}; index++) {
        const uint{{ w }}* product = products[(uint)index / {{ V }}] + (uint)index % {{ V }};
        uint{{ w }} lines[2][4];
        #pragma unroll
        for (int y = 0; y < 4; y++, product += {{ 4 * V }}) {
            lines[0][y] = 2 * product[0] + product[{{ V }}] + product[{{ 2 * V }}];
            lines[1][y] = product[{{ V }}] - product[{{ 2 * V }}] - 2 * product[{{ 3 * V }}];
        }
        #pragma unroll
        for (int x = 0; x < 2; x++) {
            sums[4 * index + x] = as_int{{ w }}(2 * lines[x][0] + lines[x][1] + lines[x][2]) >> 2;
            sums[4 * index + 2 + x] = as_int{{ w }}(lines[x][1] - lines[x][2] - 2 * lines[x][3]) >> 2;
        }
    }
}
#endif
