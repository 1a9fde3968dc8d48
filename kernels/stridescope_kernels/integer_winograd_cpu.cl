{# An exact 8-bit 3x3 convolution by Winograd's method. A work-item transforms a block of tiles, and multiplies it by a
   range of weight panels. The weights are transformed here too, so that they stay 8-bit in memory. #}
{% from "work_partition.cl" import declare_block_ranges with context %}
{% set w, panel, type = tile.width, tile.width * tile.vectors, gemm.lhs.storage_type %}
{% set size = writer.format_argument %}
{% set depth, column_count = size("depth_size", gemm.depth), size("column_count", gemm.column_count) %}
{% set batch, tile_y, tile_x = writer.unravel_index("tile", tile_shape, "tile_count") %}
{{ writer.set_grid(part_count, block_count) }}
{{ declare_block_ranges("tile") }}
const int block_size = min(end_tile, {{ size("total_tile_count", product(tile_shape)) }}) - first_tile;
if (block_size <= 0) {
    return;
}
// The extra words keep the tiles in different sets of the cache.
const int pitch = 8 * {{ depth }} + 16;
uint8 tiles[{{ word_capacity // 8 }}];
const {{ type }} zero_point = {{ gemm.emit_zero_point(0, "0", "0", "0") }};
{{ type }}16 padding[{{ max_depth // 16 }}];
#pragma nounroll
for (int d = 0; d < {{ depth }} / 16; d++) {
    padding[d] = zero_point;
}
#pragma nounroll
for (int tile = first_tile; tile < first_tile + block_size; tile++) {
    const int top = 2 * {{ tile_y }} - {{ size("top_padding", op.lower[0]) }}, left = 2 * {{ tile_x }} - {{ size("left_padding", op.lower[1]) }};
    const {{ type }}* pixels[16];
    #pragma nounroll
    for (int y = top; y < top + 4; y++) {
        #pragma unroll
        for (int column = 0; column < 4; column++) {
            const int x = left + column;
            const bool is_inside = (uint)y < {{ size("image_height", gemm.lhs.shape[2]) }} & (uint)x < {{ size("image_width", gemm.lhs.shape[3]) }};
            // A CPU has one address space.
            pixels[4 * (y - top) + column] = (const {{ type }}*)(is_inside ? (size_t)(in0 + ({{ gemm.lhs.emit_address([batch, "0", "y", "x"]) }})) : (size_t)padding);
        }
    }
    transform_{{ type }}_tile(pixels, (short16*)((uint*)tiles + (tile - first_tile) * pitch), {{ depth }}, zero_point);
}
int{{ w }} sums[{{ max_tile_count * tile.vectors * 4 }}];
#pragma nounroll
for (int first_column = first_panel * {{ panel }}; first_column < end_panel * {{ panel }}; first_column += {{ panel }}) {
    {{ panel_function }}((uint*)tiles, block_size, pitch, {{ depth }} / 2, in1 + ({{ gemm.rhs.emit_address(gemm.get_rhs_index("0", "0", "0", "first_column")) }}), sums);
    {% set lanes = Lanes(w, 1, "count" if gemm.column_count % w != 0 else "") %}
    #pragma nounroll
    for (int v = 0; v < {{ tile.vectors }} && first_column + v * {{ w }} < {{ column_count }}; v++) {
        const int column = first_column + v * {{ w }}, count = {{ column_count }} - column;
        #pragma nounroll
        for (int tile = first_tile; tile < first_tile + block_size; tile++) {
            const int top = 2 * {{ tile_y }}, left = 2 * {{ tile_x }};
            #pragma nounroll
            for (uint pixel = 0; pixel < 4; pixel++) {
                const int y = top + pixel / 2, x = left + pixel % 2;
                if (y < {{ size("result_height", out.shape[2]) }} && x < {{ size("result_width", out.shape[3]) }}) {
                    {{ writer.emit_store("sums[((tile - first_tile) * %d + v) * 4 + pixel]" % tile.vectors, [batch, "column", "y", "x"], lanes) }}
                }
            }
        }
    }
}
