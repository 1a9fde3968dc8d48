{# Macros for kernels that reduce rows, where a row is all elements along the op's axes. On a CPU, vectors run along
   the row or across rows, whichever is contiguous. On a GPU, `thread_count` work-items share each row, and
   their local ids are `stride` apart. #}
{% import "cross_thread.cl" as cross_thread %}
{% set type = accumulator_type ~ (lanes.width if lanes.width > 1 else "") %}
{% set iteration_count = ceil_divide(product(reduced_axes.values()), thread_count) %}
{% set BLOCK = 32 %}
{% set is_unrolled = thread_count > 1 and iteration_count is integer and iteration_count <= 8 %}
{# Reading the epilogue's operands first hides their latency behind the reductions. #}
{% set reads_early = is_unrolled and out.shape == x.shape and reduced_axes | length == 1 and is_along_row and iteration_count * (writer.inputs | length - 1) <= 16 %}

{% macro emit_indices(axes, flat) %}
{% for axis, text in zip(axes, writer.unravel_index(flat, axes.values() | list)) %}
const int i{{ axis }} = {{ text }}{{ " * %d" % lanes.width if axis == lanes.axis and lanes.width > 1 }};
{% if axis == lanes.axis and lanes.count %}
const int count = {{ writer.format_size(x.shape[axis]) }} - i{{ axis }};
{% endif %}
{% endfor %}
{% endmacro %}

{% macro start() %}
{% set count = product(outer_axes.values()) %}
{{ writer.set_grid(ceil_divide(count * thread_count, group_size), group_size=group_size) }}
// Excess work-items repeat the last row, because all must reach each barrier.
{% if stride > 1 %}
const int thread_index = get_local_id(0) / {{ stride }}, requested_row = get_group_id(0) * {{ stride }} + get_local_id(0) % {{ stride }};
{% else %}
const int thread_index = get_global_id(0) % {{ thread_count }}, requested_row = get_global_id(0) / {{ thread_count }};
{% endif %}
const int row = min(requested_row, {{ writer.format_size(count - 1) }});
{{ emit_indices(outer_axes, "row") }}
{% if reads_early %}
{% for iteration in range(iteration_count) %}
{% set position = "(min(%d + thread_index, %s) * %d)" % (iteration * thread_count, writer.format_size(reduced_axes[lanes.axis] - 1), lanes.width) %}
{{ writer.emit_epilogue_reads(index[:lanes.axis] + [position] + index[lanes.axis + 1:], lanes, "_%d" % iteration) }}
{% endfor %}
{% elif is_unrolled and out.shape == x.shape %}
{% call for_each_element() %}{{ writer.emit_constant_prefetch(index) }}{% endcall %}
{% endif %}
{% endmacro %}

{# Runs the caller's statements with each element of the row in `x`, or with each element of one block of it. #}
{% macro for_each_element(start="0", end=none) %}
{% set step_count = product(reduced_axes.values()) %}
{% if thread_count > 1 and not is_unrolled %}
{# Without a second exit, the loads of several iterations can be in flight together. #}
#pragma unroll 4
for (int iteration = {{ start }}, iteration_end = min({{ end or writer.format_size(iteration_count) }}, ({{ writer.format_size(step_count + thread_count - 1) }} - thread_index) / {{ thread_count }}); iteration < iteration_end; iteration++) {
    const int step = iteration * {{ thread_count }} + thread_index;
{% else %}
{{ "#pragma unroll" if is_unrolled }}
for (int iteration = {{ start }}; iteration < {{ end or writer.format_size(iteration_count) }}; iteration++) {
    const int step = iteration * {{ thread_count }} + thread_index;
    if (step >= {{ writer.format_size(step_count) }}) {
        break;
    }
{% endif %}
    {{ emit_indices(reduced_axes, "step") }}
    {{ x.emit_read("x", index, lanes) }}
    {{ caller() }}
}
{% endmacro %}

{% macro combine(kind, a, b) %}{{ cross_thread.combine(kind, a, b, x.tensor.dtype[0] == "f") }}{% endmacro %}

{# Declares `name`: `term`, an expression over `x`, reduced over the whole row. #}
{% macro emit_reduction(name, kind, term) %}
{% set identity = "(%s)%s" % (type, writer.format_identity(kind, x.tensor.dtype)) %}
{{ type }} {{ name }} = {{ identity }};
{% macro declare_term() %}
{{ type }} term = {{ term }};
{% if is_along_row and lanes.count %}
term = (int{{ lanes.width }})({{ range(lanes.width) | join(", ") }}) < count ? term : {{ identity }};
{% endif %}
{% endmacro %}
{% if kind in ("max", "min") or x.tensor.dtype[0] != "f" or not is_long_sum(iteration_count) %}
{% call for_each_element() %}
{{ declare_term() }}
{{ name }} = {{ combine(kind, name, "term") }};
{% endcall %}
{% elif kind == "prod" %}
{{ type }} {{ name }}_error = 0;
{% call for_each_element() %}
{{ declare_term() }}
COMPENSATED_MULTIPLY({{ type }}, {{ name }}, {{ name }}_error, term)
{% endcall %}
{% else %}
{{ type }} {{ name }}_error = 0;
for (int block_start = 0; block_start < {{ writer.format_size(iteration_count) }}; block_start += {{ BLOCK }}) {
    {{ type }} block_sum = 0;
    {% call for_each_element("block_start", "min(block_start + %d, %s)" % (BLOCK, writer.format_size(iteration_count))) %}
    {{ declare_term() }}
    block_sum += term;
    {% endcall %}
    COMPENSATED_ADD({{ type }}, {{ name }}, {{ name }}_error, block_sum)
}
{% endif %}
{% if thread_count > 1 or is_along_row and lanes.width > 1 %}
{% set row_type = accumulator_type if is_along_row else type %}
{{ row_type }} {{ name }}_row;
{% if is_along_row and lanes.width > 1 %}
{
    const {{ type }} part{{ lanes.width }} = {{ name }};
    {% for w in (8, 4, 2, 1) if w < lanes.width %}
    const float{{ w if w > 1 }} part{{ w }} = {{ combine(kind, "part%d.lo" % (2 * w), "part%d.hi" % (2 * w)) }};
    {% endfor %}
    {{ name }}_row = part1;
}
{% else %}
{{ name }}_row = {{ name }};
{% endif %}
{{ cross_thread.reduce_across_threads(writer, name ~ "_row", row_type, kind, thread_count, stride, group_size) if thread_count > 1 }}
{{ name }} = {{ name }}_row;
{% endif %}
{% endmacro %}

{% macro store_each(value) %}
if (requested_row == row) {
    {% for start, end, suffix in (zip(range(iteration_count), range(1, iteration_count + 1), number_names("_", iteration_count)) if reads_early else [(0, none, "")]) %}
    {% call for_each_element(start, end) %}
    const {{ type }} value = {{ value }};
    {{ writer.emit_store("value", index, lanes, suffix) }}
    {% endcall %}
    {% endfor %}
}
{% endmacro %}
