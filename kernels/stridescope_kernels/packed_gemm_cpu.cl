{# Computes a matmul with packed weights on a CPU. A work-item dequantizes one chunk of a panel into the first-level
   cache, and multiplies a block of rows by it. Requires the weights in panels of the tile's width. #}
{% from "work_partition.cl" import for_each_assigned_item %}
{% set w, V, panel, size = tile.width, tile.vectors, tile.width * tile.vectors, writer.format_size %}
{% set per_word = op.levels_per_word %}
{% set counts = [ceil_divide(gemm.column_count, panel), ceil_divide(gemm.row_count, block_row_count)] %}
{% set coordinates = writer.unravel_index("item", counts) %}
{% macro multiply_tile(row_count) %}
{% for r in range(row_count) %}
global const {{ gemm.lhs.storage_type }}* left{{ r }} = in0 + ({{ gemm.emit_row_start("0", "(first_row + r + %d)" % r, "0")[0] }});
float{{ w }} {% for v in range(V) %}sum{{ r }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
#pragma nounroll
for (int d = start; d < end; d++) {
    const int depth_offset = {{ gemm.emit_depth_offset("0", "d") }};
    {% for r in range(row_count) %}
    const float x{{ r }} = {{ gemm.lhs.emit_load("depth_offset", "left%d" % r) }};
    {% for v in range(V) %}
    sum{{ r }}_{{ v }} += x{{ r }} * weights[d - start][{{ v }}];
    {% endfor %}
    {% endfor %}
}
{% for r in range(row_count) %}
{% for v in range(V) %}sums[r + {{ r }}][{{ v }}] += sum{{ r }}_{{ v }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}
{% call for_each_assigned_item(writer, counts[0] * counts[1], partition_count) %}
const int first_column = {{ coordinates[0] }} * {{ panel }}, first_row = {{ coordinates[1] }} * {{ block_row_count }};
const int row_count = min({{ block_row_count }}, {{ size(gemm.row_count) }} - first_row);
float{{ w }} weights[{{ chunk_depth }}][{{ V }}], sums[{{ block_row_count }}][{{ V }}];
for (int r = 0; r < row_count; r++) {
    {% for v in range(V) %}sums[r][{{ v }}] = {% endfor %}0;
}
#pragma nounroll
for (int start = 0; start < {{ op.depth }}; start += {{ chunk_depth }}) {
    const int end = min(start + {{ chunk_depth }}, {{ op.depth }});
    #pragma nounroll
    for (int v = 0; v < {{ V }}; v++) {
        const int column = first_column + v * {{ w }};
        #pragma nounroll
        for (int d = start; d < end; d += {{ per_word }}) {
            {% set lanes = Lanes(w, 0) %}
            {% set word_index = ["column", "(d / %d)" % per_word] %}
            {{ writer.operands[1].emit_read("words", word_index, lanes) }}
            PREFETCH(in1 + ({{ writer.operands[1].emit_address(word_index) }}) + {{ 2 * panel * chunk_depth // per_word }});
            {% for name, operand in zip(("scale", "zero_point"), gemm.parameters) %}
            {{ operand.emit_read("stored_" ~ name, ["column", "(d / %d)" % op.block_size], lanes) }}
            const float{{ w }} {{ name }} = convert_float{{ w }}(stored_{{ name }});
            {% endfor %}
            #pragma unroll
            for (int n = 0; n < {{ per_word }}; n++) {
                const float{{ w }} weight = (convert_float{{ w }}(as_int{{ w }}(words >> n * {{ op.bit_count }} & {{ 2 ** op.bit_count - 1 }})) - zero_point) * scale;
                {% if op.weight_dtype == "f16" %}
                ushort{{ w }} bits;
                vstore_half{{ w }}(weight, 0, (private half*)&bits);
                weights[d - start + n][v] = vload_half{{ w }}(0, (private half*)&bits);
                {% else %}
                weights[d - start + n][v] = weight;
                {% endif %}
            }
        }
    }
    FREE_REGISTERS();
    int r = 0;
    {% for tile_row_count in (tile.rows, 1) %}
    #pragma nounroll
    for (; r + {{ tile_row_count }} <= row_count; r += {{ tile_row_count }}) {
        {{ multiply_tile(tile_row_count) }}
    }
    {% endfor %}
}
#pragma nounroll
for (int r = 0; r < row_count; r++) {
    const int row = first_row + r;
    #pragma nounroll
    for (int v = 0; v < {{ V }} && first_column + v * {{ w }} < {{ size(gemm.column_count) }}; v++) {
        const int column = first_column + v * {{ w }}, count = {{ size(gemm.column_count) }} - column;
        {{ writer.emit_store("sums[r][v]", gemm.get_result_index("0", "row", "column"), Lanes(w, gemm.result_axis, "count" if gemm.column_count % w != 0 else "")) }}
    }
}
{% endcall %}
