{# Macros for Hopper's warpgroup instructions. The driver compiles for sm_90, which lacks them, so they are written
   as comments that `build_program` activates in the PTX. #}
{% macro emit_instruction(text, outputs="") %}
asm volatile("{{ HOPPER_MARKER }}wgmma.{{ text }};" : {{ outputs }} : : "memory");
{%- endmacro %}

{% macro list_sums(columns) %}
{% for index in range(columns // 2) %}"+f"(sums[{{ index }}]){{ ", " if not loop.last }}{% endfor %}
{%- endmacro %}

{# Multiplies 64 rows by `columns` columns over 32 bytes of depth, from two descriptors into the array `sums`. Work-
   item 32w + 4g + t holds columns 8j + 2t and 8j + 2t + 1 of rows 16w + g and 16w + g + 8, from sums[4j]. #}
{% macro emit_product(type, columns, lhs, rhs, accumulates=true) %}
{% set count = columns // 2 %}
asm volatile("{{ HOPPER_MARKER }}wgmma.mma_async.sync.aligned.m64n{{ columns }}k{{ 8 if type == "tf32" else 16 }}.f32.{{ type }}.{{ type }} {{ "{" }}{{ number_names("%", count) | join(", ") }}{{ "}" }}, %{{ count }}, %{{ count + 1 }}, {{ accumulates | int }}, 1, 1{{ ", 0, 0" if type != "tf32" }};" : {{ list_sums(columns) }} : "l"({{ lhs }}), "l"({{ rhs }}));
{%- endmacro %}

{% macro start_products() %}{{ emit_instruction("fence.sync.aligned") }}{% endmacro %}
{% macro commit_products() %}{{ emit_instruction("commit_group.sync.aligned") }}{% endmacro %}

{# With none pending, `sums` may be read afterward. #}
{% macro wait_for_products(pending_count, columns) %}
{{ emit_instruction("wait_group.sync.aligned %d" % pending_count, "" if pending_count else list_sums(columns)) }}
{%- endmacro %}
