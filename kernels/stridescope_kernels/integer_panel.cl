{# Multiplies prepared rows by one panel of signed weights, four terms per word, with a tile of sums in registers. #}
{% set R, V, w = tile.rows, tile.vectors, tile.width %}
{% macro multiply_words(count, is_signed, begin="0", end="word_count") %}
#pragma nounroll
for (int k = {{ begin }}; k < {{ end }}; k += {{ count }}) {
    {% for n in range(count * V) %}
    const uint{{ w }} right{{ n }} = vload{{ w }}({{ n }}, weights + (size_t)k * {{ V * w }}){{ " ^ 0x80808080" if is_signed }};
    {% endfor %}
    {% if space == "global" %}
    PREFETCH(next_panel);
    next_panel += prefetch_stride;
    {% endif %}
    {% for r in range(R) %}
    {
        const uint{{ w }} left0 = row{{ r }}[k]{{ ", left1 = row%d[k + 1]" % r if count == 2 }};
        {% for v in range(V) %}
        ADD_{{ "TWO_" if count == 2 }}DOT_PRODUCTS(sum{{ r }}_{{ v }}{% for n in range(count) %}, {{ ["left%d" % n, "right%d" % (n * V + v)][::-1 if is_signed else 1] | join(", ") }}{% endfor %});
        {% endfor %}
    }
    {% endfor %}
}
{% endmacro %}
{# Sums the eight words from `begin` in 16 bits, and then adds them to `tile_sums`. #}
{% macro multiply_narrow_chunk() %}
{% for r in range(R) %}
uint{{ w }} {{ number_names("narrow%d_" % r, V) | join(" = chunk[%d].narrow_offsets, " % r) }} = chunk[{{ r }}].narrow_offsets;
{% endfor %}
{% for k in range(8) %}
{
    {% for v in range(V) %}
    const uint{{ w }} right{{ v }} = chunks->weights[(begin + {{ k }}) * {{ V }} + {{ v }}];
    {% endfor %}
    {% for r in range(R) %}
    const uint{{ w }} left{{ r }} = row{{ r }}[begin + {{ k }}];
    {% for v in range(V) %}
    ADD_NARROW_PRODUCTS(narrow{{ r }}_{{ v }}, right{{ v }}, left{{ r }});
    {% endfor %}
    {% endfor %}
}
{% endfor %}
PREFETCH(next_panel);
PREFETCH(next_panel + 16);
next_panel += 8 * prefetch_stride;
{% for r in range(R) %}
{% for v in range(V) %}
{
    uint{{ w }} sum = tile_sums[{{ r * V + v }}];
    ADD_PAIR_PRODUCTS(sum, narrow{{ r }}_{{ v }}, (uint{{ w }})0x10001);
    tile_sums[{{ r * V + v }}] = sum;
}
{% endfor %}
{% endfor %}
{% endmacro %}
{% macro declare_rows() %}
{% for r in range(R) %}
const uint* row{{ r }} = rows->words + (first + {{ r }}) * pitch;
{% endfor %}
{% endmacro %}
{% macro store_sums(array, first) %}
{% for r in range(R) %}
{% for v in range(V) %}{{ array }}[({{ first }} + {{ r }}) * {{ V }} + {{ v }}] = sum{{ r }}_{{ v }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}
{% macro multiply_widened_words() %}
#pragma nounroll
for (int k = 0; k < word_count; k++) {
    {% for v in range(V) %}
    uint{{ w }} odd{{ v }} = vload{{ w }}({{ v }}, weights + (size_t)k * {{ V * w }}), even{{ v }};
    WIDEN_SIGNED_BYTES(even{{ v }}, odd{{ v }});
    {% endfor %}
    {% for r in range(R) %}
    {% for parity in ("even", "odd") %}
    {
        uint{{ w }} left = row{{ r }}[k];
        {% if parity == "even" %}
        __asm__("vandps %1, %0, %0" : "+v"(left) : "v"((uint{{ w }})0x00ff00ff));
        {% else %}
        __asm__("vpsrlw $8, %0, %0" : "+v"(left));
        {% endif %}
        {% for v in range(V) %}
        ADD_PAIR_PRODUCTS(sum{{ r }}_{{ v }}, left, {{ parity }}{{ v }});
        {% endfor %}
    }
    {% endfor %}
    {% endfor %}
}
{% endmacro %}
#ifndef {{ name | upper }}
#define {{ name | upper }}
{% if has_chunks %}
// Sets `sums`, without the outliers, for the rows that `chunks` describes.
INTEGER_FUNCTION void {{ name }}_chunks(const IntegerRows* restrict rows, Chunks* restrict chunks, global const uint* restrict weights, uint{{ w }}* restrict sums) {
    const int word_count = rows->word_count, pitch = rows->pitch, row_count = rows->row_count;
    global const uint* next_panel = weights + word_count * {{ V * w }};
    const size_t prefetch_stride = {{ V * w * R }} / row_count + 1;
    measure_panel_chunks(chunks, weights, word_count, {{ V * w // 8 }});
    const RowChunk* chunk = chunks->rows;
    #pragma nounroll
    for (int first = 0; first < row_count; first += {{ R }}) {
        {{ declare_rows() }}
        // Volatile, since the registers hold the 16-bit sums.
        volatile uint{{ w }}* tile_sums = sums + first * {{ V }};
        {% for index in range(R * V) %}tile_sums[{{ index }}] = 0{{ ";" if loop.last else ", " }}{% endfor %}

        #pragma nounroll
        for (size_t begin = 0; begin < word_count; begin += 8, chunk += {{ R }}) {
            if (CHUNK_FITS(chunk->norm, chunks->weight_norms[begin / 8])) {
                {{ multiply_narrow_chunk() }}
                continue;
            }
            {% for r in range(R) %}
            uint{{ w }} {% for v in range(V) %}sum{{ r }}_{{ v }} = tile_sums[{{ r * V + v }}] + chunk[{{ r }}].wide_offset{{ ";" if loop.last else ", " }}{% endfor %}

            {% endfor %}
            {{ multiply_words(1, true, "begin", "(int)begin + 8") }}
            {{ store_sums("tile_sums", 0) }}
        }
    }
}
{% endif %}
INTEGER_FUNCTION void {{ name }}(const IntegerRows* restrict rows, {{ "Chunks* chunks, " if has_chunks }}{{ space }} const uint* restrict weights, uint{{ w }}* restrict sums, const bool has_zero_point) {
    const int word_count = rows->word_count, pitch = rows->pitch, row_count = rows->row_count;
    {% if space == "global" %}
    // Each tile prefetches a part of the next panel.
    global const uint* next_panel = weights + word_count * {{ V * w }};
    const int prefetch_stride = min(({{ V * w * R }} << (rows->method == ADD_QUADS)) / row_count + 1, 16);
    {% endif %}
    uint{{ w }} {{ number_names("total", V) | join(" = 0, ") }} = 0;
    #pragma nounroll
    for (int k = 0; k < word_count && has_zero_point; k++) {
        const uint{{ w }} ones = 0x01010101;
        {% for v in range(V) %}
        const uint{{ w }} right{{ v }} = vload{{ w }}(k * {{ V }} + {{ v }}, weights);
        ADD_DOT_PRODUCTS(total{{ v }}, ones, right{{ v }});
        {% endfor %}
    }
    // Volatile, so that they take no registers from the sums.
    const volatile uint{{ w }} corrections[] = { {% for v in range(V) %}{{ 0 if has_row_zero_points else "rows->zero_points[0]" }} * total{{ v }}, {% endfor %}};
    {% if has_chunks %}
    if (chunks) {
        {{ name }}_chunks(rows, chunks, weights, sums);
    }
    {% endif %}
    #pragma nounroll
    for (int first = 0; first < row_count{{ " && !chunks" if has_chunks }}; first += {{ R }}) {
        {{ declare_rows() }}
        {% for r in range(R) %}
        uint{{ w }} {% for v in range(V) %}sum{{ r }}_{{ v }} = rows->offsets[first + {{ r }}] - corrections[{{ v }}]{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        {% if instructions == "vpmaddubsw" %}
        const uint{{ w }} ones = 0x10001;
        if (rows->method == WIDEN) {
            {{ multiply_widened_words() }}
        {% for count, is_signed in ((2, true), (2, false), (1, true), (1, false)) %}
        } else {{ "if (rows->method == %s && %srows->is_signed) " % ("ADD_QUADS" if count == 2 else "ADD_PAIRS", "!" * (not is_signed)) if not loop.last }}{
            {{ multiply_words(count, is_signed) }}
        {% endfor %}
        }
        {% else %}
        {{ multiply_words(1, false) }}
        {% endif %}
        {{ store_sums("sums", "first") }}
    }
    {% if has_row_zero_points %}
    #pragma nounroll
    for (int r = 0; r < row_count && has_zero_point; r++) {
        {% for v in range(V) %}
        sums[r * {{ V }} + {{ v }}] -= rows->zero_points[r] * total{{ v }};
        {% endfor %}
    }
    {% endif %}
    {% if instructions == "vpmaddubsw" %}
    #pragma nounroll
    for (const Outlier* outlier = rows->outliers; outlier < rows->outliers + rows->outlier_count; outlier++) {
        const uint{{ w }} even_values = outlier->even_values, odd_values = outlier->odd_values;
        {% for v in range(V) %}
        {
            uint{{ w }} odd = vload{{ w }}({{ v }}, weights + (size_t)outlier->word * {{ V * w }}), even;
            WIDEN_SIGNED_BYTES(even, odd);
            uint{{ w }} sum = sums[outlier->row * {{ V }} + {{ v }}];
            ADD_PAIR_PRODUCTS(sum, even_values, even);
            ADD_PAIR_PRODUCTS(sum, odd_values, odd);
            sums[outlier->row * {{ V }} + {{ v }}] = sum;
        }
        {% endfor %}
    }
    {% endif %}
}
#endif
