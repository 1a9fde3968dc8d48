{# Computes a 3x3 convolution with stride 1 by Winograd's F(2x2, 3x3), on a CPU, with the channels innermost.
   A work-item takes a few 2x2 tiles and a few panels of filters through all three steps, so that nothing in between
   leaves its cache: it transforms the 4x4 input patches, multiplies at each of their 16 elements, and transforms the
   sums back. #}
{% from "prefetch.cl" import prefetch_result %}
{% from "work_partition.cl" import for_each_assigned_item %}
{% set x, weights, direct_weights = writer.operands %}
{% set w, R, V, argument = writer.target.lanes, block.rows, block.vectors, writer.format_argument %}
{% set T, panel, channels, filters = R * block.row_block_count, V * w, weights.shape[1], weights.shape[0] %}
{% set chunk = ceil_divide(ceil_divide(channels, ceil_divide(channels, MAX_CHANNEL_COUNT)), w) * w %}
{% set tile_index = writer.unravel_index("tile", grid, "grid_size") %}
{% set filter_lanes = Lanes(w, 1, "count" if filters % w else "") %}
{% set depth, filter_count = argument("depth_size", channels), argument("filter_count", filters) %}
{% set block_tiles, block_panels, chunk_size = argument("block_tiles", T), argument("block_panels", block.panel_count), argument("chunk_size", chunk) %}
{% set height, width = argument("out_size2", out.shape[2]), argument("out_size3", out.shape[3]) %}
{# Declares TARGET00, TARGET01, ... as matrix * SOURCE * transpose(matrix). #}
{% macro transform(matrix, source, target) %}
{% for row in matrix %}
{% set i = loop.index0 %}
{% for j in range(4) %}
const float{{ w }} partial{{ i }}{{ j }} = {{ format_signed_sum(row, [source ~ 0 ~ j, source ~ 1 ~ j, source ~ 2 ~ j, source ~ 3 ~ j]) }};
{% endfor %}
{% for column in matrix %}
const float{{ w }} {{ target }}{{ i }}{{ loop.index0 }} = {{ format_signed_sum(column, number_names("partial%d" % i, 4)) }};
{% endfor %}
{% endfor %}
{% endmacro %}
// The odd extra vectors keep the 16 planes from falling on the same cache sets.
float{{ w }} patches[16][{{ MAX_TILE_COUNT * MAX_CHANNEL_COUNT // w + 1 }}], sums[16][{{ MAX_TILE_COUNT * MAX_FILTER_COUNT // w + 1 }}];
{% call for_each_assigned_item(writer, ceil_divide(filters, block.panel_count * panel) * ceil_divide(product(grid), T), partition_count) %}
    const int filter_block = {{ writer.emit_quotient("item", "tile_block_count", ceil_divide(product(grid), T)) }};
    const int first_filter = filter_block * {{ block_panels }} * {{ panel }}, first_tile = (item - filter_block * tile_block_count) * {{ block_tiles }};
    const int tile_count = min({{ block_tiles }}, {{ argument("total_tile_count", product(grid)) }} - first_tile);
    const int panel_count = min({{ block_panels }}, ({{ filter_count }} + {{ panel - 1 }} - first_filter) / {{ panel }});
    #pragma nounroll
    for (int first = 0; first < {{ depth }}; first += {{ chunk_size }}) {
        const int length = min({{ chunk_size }}, {{ depth }} - first);
        #pragma nounroll
        for (int t = 0; t < (tile_count + {{ R - 1 }}) / {{ R }} * {{ R }}; t++) {
            const int tile = first_tile + min(t, tile_count - 1);
            const int top = {{ tile_index[1] }} * 2 - {{ writer.format_size(op.lower[0]) }}, left = {{ tile_index[2] }} * 2 - {{ writer.format_size(op.lower[1]) }};
            {% for i in range(4) %}
            const int is_row_inside{{ i }} = (uint)(top + {{ i }}) < {{ argument("in0_size2", x.shape[2]) }}, is_column_inside{{ i }} = (uint)(left + {{ i }}) < {{ argument("in0_size3", x.shape[3]) }};
            {% endfor %}
            {% for i in range(4) %}
            {% for j in range(4) %}
            global const {{ x.storage_type }}* source{{ i }}{{ j }} = (is_row_inside{{ i }} & is_column_inside{{ j }})
                ? in0 + ({{ x.emit_address([tile_index[0], none, "top + %d" % i, "left + %d" % j]) }}) : (global const {{ x.storage_type }}*){{ writer.request_zeros(x.compute_max_offset(1)) }};
            {% endfor %}
            {% endfor %}
            float{{ w }}* patch = patches[0] + t * ({{ chunk_size }} / {{ w }});
            #pragma nounroll
            for (int channel = first; channel < first + length; channel += {{ w }}, patch++) {
                const int count = {{ depth }} - channel;
                {% for element in range(16) %}
                {% set suffix = element // 4 ~ element % 4 %}
                {{ x.with_pointer("source" ~ suffix).emit_read("pixel" ~ suffix, [none, "channel", none, none], Lanes(w, 1, "count" if channels % w else "")) }}
                {% endfor %}
                {% for i in range(4) %}
                {% for j in (2, 3) %}
                PREFETCH(source{{ i }}{{ j }} + ({{ x.emit_address([none, "channel", none, "4"]) }}));
                {% endfor %}
                {% endfor %}
                {{ transform(INPUT_TRANSFORM, "pixel", "patch") }}
                {% for element in range(16) %}
                patch[{{ element * (MAX_TILE_COUNT * MAX_CHANNEL_COUNT // w + 1) }}] = patch{{ element // 4 }}{{ element % 4 }};
                {% endfor %}
            }
        }
        #pragma nounroll
        for (int step = 0; step < 16 * panel_count; step++) {
            const int p = step / 16, element = step % 16;
            global const float* panel = in1 + ((first_filter * 16 + step * {{ panel }}) * {{ depth }} + first * {{ panel }});
            // The tiles share the prefetching of the next step's weights.
            global const float* next_panel = panel + {{ depth }} * {{ panel }};
            #pragma nounroll
            for (int t = 0; t < tile_count; t += {{ R }}) {
                const float* left = (const float*)patches[element] + t * {{ chunk_size }};
                float{{ w }}* stored_sum = sums[element] + (p * {{ block_tiles }} + t) * {{ V }};
                float{{ w }} {{ number_names("sum", R * V) | join(" = 0, ") }} = 0;
                if (first) {
                    {% for s in range(R * V) %}
                    sum{{ s }} = stored_sum[{{ s }}];
                    {% endfor %}
                }
                #pragma nounroll
                for (int c = 0; c < length; c++) {
                    PREFETCH(next_panel);
                    next_panel += {{ argument("prefetch_stride", minimum(ceil_divide(panel, block.row_block_count), 16)) }};
                    {% for v in range(V) %}
                    const float{{ w }} right{{ v }} = vload{{ w }}(c * {{ V }} + {{ v }}, panel);
                    {% endfor %}
                    {% for r in range(R) %}
                    const float x{{ r }} = (left + {{ r }} * {{ chunk_size }})[c];
                    {% for v in range(V) %}
                    sum{{ r * V + v }} += x{{ r }} * right{{ v }};
                    {% endfor %}
                    {% endfor %}
                }
                {% for s in range(R * V) %}
                stored_sum[{{ s }}] = sum{{ s }};
                {% endfor %}
            }
        }
    }
    #pragma nounroll
    for (int t = 0; t < tile_count; t++) {
        const int tile = first_tile + t, top = {{ tile_index[1] }} * 2, left = {{ tile_index[2] }} * 2;
        const int bottom = min(top + 1, {{ height }} - 1), right = min(left + 1, {{ width }} - 1);
        #pragma nounroll
        for (uint v = 0; v < {{ V }} * panel_count && first_filter + v * {{ w }} < {{ filter_count }}; v++) {
            const int filter = first_filter + v * {{ w }}, count = {{ filter_count }} - filter;
            const int sum_index = (v / {{ V }} * {{ block_tiles }} + t) * {{ V }} + v % {{ V }};
            {% for element in range(16) %}
            const float{{ w }} sum{{ element // 4 }}{{ element % 4 }} = sums[{{ element }}][sum_index];
            {% endfor %}
            {% for y in ("top", "bottom") %}
            {% for j in (2, 3) %}
            {{ prefetch_result(writer, [tile_index[0], "filter", y, "(left + %d)" % j]) }}
            {% endfor %}
            {% endfor %}
            {{ transform(OUTPUT_TRANSFORM, "sum", "output") }}
            float{{ w }} outputs[4] = { output00, output01, output10, output11 };
            // The transforms can turn an infinity into NaN, so each non-finite output is computed again directly.
            // A product with 0 would not detect it, because Mesa folds that to 0.
            const float{{ w }} total = output00 + output01 + output10 + output11, zero_if_finite = total - total;
            if (any(zero_if_finite != zero_if_finite)) {
                #pragma nounroll
                for (int index = 0; index < 4; index++) {
                    const int y = index / 2 ? bottom : top, x = index % 2 ? right : left;
                    float{{ w }} direct = 0;
                    #pragma nounroll
                    for (int step = 0; step < 9 * {{ depth }} && any(direct == direct); step++) {
                        {% set input_index, is_inside = emit_window_indices(["y", "x"], ["(step / 3 % 3)", "(step % 3)"]) %}
                        if ({{ is_inside or "true" }}) {
                            {{ direct_weights.emit_read("weight", ["filter", "step / 9", "step / 3 % 3", "step % 3"], filter_lanes.with_axis(0)) }}
                            direct += {{ x.emit_element([tile_index[0], "step / 9"] + input_index) }} * weight;
                        }
                    }
                    outputs[index] = isfinite(outputs[index]) ? outputs[index] : direct;
                }
            }
            // An output past the edge is stored at its neighbor's position, which the neighbor then overwrites.
            {% for y, x_index in (("bottom", "right"), ("bottom", "left"), ("top", "right"), ("top", "left")) %}
            {
                {{ writer.emit_store("outputs[%d]" % loop.revindex0, [tile_index[0], "filter", y, x_index], filter_lanes) }}
            }
            {% endfor %}
        }
    }
{% endcall %}
