{# Bounds for summing a chunk of eight words of signed rows in 16 bits, which saves a third of the instructions. Each half
   of a word sums 16 products. By the Cauchy-Schwarz inequality that sum fits if the product of the factors' norms does. #}
#ifndef CHUNK_FITS
// A norm is stored as the sum of the squares of half the bytes' magnitudes, rounded up.
#define CHUNK_FITS(row_norm, weight_norm) ((ulong)(row_norm) * (weight_norm) <= {{ (32767 // 4) ** 2 }})
#define SELECT_LARGER(a, b) ((a) > (b) ? (a) : (b))
typedef struct {
    // The largest in the row's tile. Only the tile's first row has it.
    uint norm;
    // The weights are 128 too large. These correct the two 16-bit sums, or else the 32-bit sum.
    uint narrow_offsets, wide_offset;
} RowChunk;
typedef struct {
    // The current panel, plus 128.
    uint8 weights[{{ max_chunked_words * 4 }}];
    uint weight_norms[{{ max_chunked_words // 8 }}];
    // Ordered by tile, depth and row.
    RowChunk rows[{{ block_word_count // 8 }}];
} Chunks;
INLINE ushort16 add_saturated(ushort16 sums, const ushort16 terms) {
    __asm__("vpaddusw %1, %0, %0" : "+x"(sums) : "x"(terms));
    return sums;
}
INLINE ushort16 sum_square_pairs(uint8 bytes) {
    __asm__("vpabsb %0, %0; vpavgb %1, %0, %0; vpmaddubsw %0, %0, %0" : "+&x"(bytes) : "x"((uint8)0));
    return as_ushort16(bytes);
}
// Only the largest possible norm, 2^16, has saturated, so one more than the maximum is an upper bound.
INLINE uint find_max_norm(const ushort16 norms) {
    ushort8 complement = ~SELECT_LARGER(norms.lo, norms.hi);
    __asm__("vphminposuw %0, %0" : "+x"(complement));
    return 0x10000 - complement.s0;
}
// Sets `weights` and `weight_norms` for a panel that has `vector_count` times eight columns.
INTEGER_FUNCTION void measure_panel_chunks(Chunks* restrict chunks, global const uint* restrict weights, const int word_count, const size_t vector_count) {
    #pragma nounroll
    for (int chunk = 0; chunk < word_count / 8; chunk++) {
        ushort16 norms = 0;
        #pragma nounroll
        for (size_t first = 8 * chunk * vector_count; first < (8 * chunk + 1) * vector_count; first++) {
            ushort16 squares = 0;
            #pragma unroll
            for (int k = 0; k < 8; k++) {
                const uint8 bytes = vload8(first + k * vector_count, weights);
                squares = add_saturated(squares, sum_square_pairs(bytes));
                chunks->weights[first + k * vector_count] = bytes ^ 0x80808080;
            }
            norms = SELECT_LARGER(norms, squares);
        }
        chunks->weight_norms[chunk] = find_max_norm(norms);
    }
}
// Sets `chunks->rows`, and returns whether that pays. `weights` is the first of `panel_count` panels, and a sample of them.
INTEGER_FUNCTION bool measure_row_chunks(Chunks* restrict chunks, const IntegerRows* restrict rows, const int tile_row_count, global const uint* weights, const int vector_count, const int panel_count) {
    const int word_count = rows->word_count;
    const bool is_large = rows->row_count >= 24 && panel_count * vector_count >= 16;
    if (!rows->is_signed || !is_large || word_count % 8 || word_count > {{ max_chunked_words }}) {
        return false;
    }
    measure_panel_chunks(chunks, weights, word_count, vector_count);
    RowChunk* tile = chunks->rows;
    int miss_count = 0;
    for (int first = 0; first < rows->row_count; first += tile_row_count) {
        #pragma nounroll
        for (int k = 0; k < word_count; k += 8, tile += tile_row_count) {
            ushort16 norms = 0;
            #pragma nounroll
            for (int r = 0; r < tile_row_count; r++) {
                const uint8 bytes = first + r < rows->row_count ? vload8(0, rows->words + (first + r) * rows->pitch + k) : 0;
                ushort16 squares = sum_square_pairs(bytes);
                {% for order in ("45670123", "23016745", "10325476") %}
                squares = add_saturated(squares, as_ushort16(as_uint8(squares).s{{ order }}));
                {% endfor %}
                norms = SELECT_LARGER(norms, squares);
                short16 pairs;
                __asm__("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"((uint8)0x01010101), "x"(bytes));
                short8 sums = pairs.lo + pairs.hi;
                sums += sums.s45670123, sums += sums.s23016745;
                tile[r].narrow_offsets = as_uint4(as_ushort8(-sums) << 7).x, tile[r].wide_offset = -128 * (sums.s0 + sums.s1);
            }
            tile->norm = find_max_norm(norms);
            miss_count += !CHUNK_FITS(tile->norm, chunks->weight_norms[k / 8]);
        }
        // More than a third of the chunks so far do not fit.
        if (3 * (miss_count - 4) * tile_row_count > tile - chunks->rows) {
            return false;
        }
    }
    return true;
}
#endif
