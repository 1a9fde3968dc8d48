{# Evaluates a formula of one 8-bit tensor and some scalars through a table of its 256 results, which each work-item
   computes first. It then runs the pointwise loop. #}
{% set names, w = number_names("x", writer.operands | length), table_lanes.width %}
{{ out.get_type() }} table[256];
#pragma nounroll
for (int first_level = 0; first_level < 256; first_level += {{ w }}) {
    {% for name, operand in zip(names, writer.operands) %}
    {% if loop.index0 == level_operand %}
    const {{ operand.get_type(table_lanes) }} {{ name }} = as_{{ operand.get_type(table_lanes) }}((uchar{{ w }})({{ range(w) | join(", ") }}) + (uchar)first_level);
    {% else %}
    const {{ operand.get_type(table_lanes) }} {{ name }} = {{ operand.emit_element(["0"] * operand.rank) }};
    {% endif %}
    {% endfor %}
    {% set steps, result = writer.emit_formula(op.formula, names, "t", table_lanes) %}
    {{ steps }}
    vstore{{ w }}({{ result }}, 0, table + first_level);
}
{% if lanes.width > 1 %}
{# vpshufb looks up 16 entries, and gives 0 for a negative index. Subtracting 16 in each step therefore selects the rows
   up to the level's own, and the XOR of their differences is its entry. Each half of a vector covers 128 levels. #}
uint8 differences[8], previous_rows = 0;
for (int row = 0; row < 8; row++) {
    const uint8 rows = (uint8)(as_uint4(vload16(row, table)), as_uint4(vload16(row + 8, table)));
    differences[row] = rows ^ previous_rows, previous_rows = rows;
}
{% endif %}
{% extends "pointwise.cl" %}
{% block element %}
{{ writer.operands[level_operand].emit_read("level", index, lanes) }}
{% if lanes.width > 1 %}
uint8 indices = (uint8)(as_uint4(level), as_uint4(level) ^ 0x80808080), entries = 0;
#pragma unroll
for (int row = 0; row < 8; row++) {
    uint8 selected;
    __asm__("vpshufb %1, %2, %0; vpsubsb %3, %1, %1" : "=&x"(selected), "+&x"(indices) : "x"(differences[row]), "x"((uint8)0x10101010));
    entries ^= selected;
}
const {{ out.get_type(lanes) }} value = as_{{ out.get_type(lanes) }}(entries.lo ^ entries.hi);
{% else %}
const {{ out.get_type() }} value = table[(uchar)level];
{% endif %}
{% endblock %}
