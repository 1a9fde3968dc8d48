{# Loops over this work-item's partition of `total` items. Partition sizes differ by at most one, because a CPU
   driver assigns long ranges of work-items to each core. #}
{% macro for_each_assigned_item(writer, total, partition_count) %}
{% set total = writer.format_argument("item_count", total) %}
{{ writer.set_grid(partition_count) }}
const int end_item = (get_global_id(0) + 1) * {{ total }} / {{ partition_count }};
#pragma nounroll
for (int item = get_global_id(0) * {{ total }} / {{ partition_count }}; item < end_item; item++) {
    {{ caller() }}
}
{% endmacro %}
{# Declares this work-item's range of rows, as first_NAME and end_NAME, and its range of panels. The grid's first two
   axes are the parts and the blocks of `partition_work`. #}
{% macro declare_block_ranges(name) %}
{% set size = writer.format_argument %}
const long block = get_global_id(1), part = get_global_id(0);
const int first_{{ name }} = block * {{ size("row_tile_count", row_tile_count) }} / {{ size("block_count", block_count) }} * {{ tile.rows }};
const int end_{{ name }} = (block + 1) * {{ size("row_tile_count", row_tile_count) }} / {{ size("block_count", block_count) }} * {{ tile.rows }};
const int first_panel = part * {{ size("panel_count", panel_count) }} / {{ size("part_count", part_count) }}, end_panel = (part + 1) * {{ size("panel_count", panel_count) }} / {{ size("part_count", part_count) }};
{% endmacro %}
