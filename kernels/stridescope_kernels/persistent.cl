{# A persistent kernel: one launch that runs a list of kernels in order. Each kernel becomes a function of its work-
   group index, and each row of `table` gives a function, its grid and its arguments. A step is split into chunks,
   and starts when `done`, the number of finished chunks, reaches its dependency count. OpenCL does not guarantee
   that work-groups run concurrently. Chunks are therefore claimed dynamically and in order, so that a work-group
   waits only for work-groups that are already running. #}
#undef barrier
#define get_local_id(axis) ((size_t)virtual_local_id)
#define get_group_id(axis) ((size_t)virtual_group_id##axis)
#define get_global_id(axis) (axis ? (size_t)virtual_group_id##axis : (size_t)virtual_group_id0 * GROUP_SIZE + virtual_local_id)
{% for field in fields %}
#define {{ field | upper }} {{ loop.index0 }}
{% endfor %}
{% block definitions %}{% endblock %}
{{ kernels | sum("definitions", ()) | unique | join("\n") }}
{% for code in kernels %}
#define GROUP_SIZE {{ code.group_size }}
STEP_FUNCTION void {{ code.name }}_part(
const uint virtual_group_id0, const uint virtual_group_id1, const uint virtual_group_id2, const uint virtual_local_id, local uchar* scratch,{{ " private StepState* state," if code.waits_for_inputs }}

{{ code.declarations }}
) {
    {% for array in code.arrays %}
    local {{ array.type }}* {{ array.name }} = (local {{ array.type }}*)(scratch + {{ code.arrays[:loop.index0] | sum("byte_count") }});
    {% endfor %}
    {{ code.body }}
}
#undef GROUP_SIZE
{% endfor %}
{% macro run(code, item, scratch) %}
{% set rank = code.group_counts | length %}
{{ code.name }}_part(
{{ ["group, 0, 0", "group % group_count_x, group / group_count_x, 0", "group % group_count_x, group / group_count_x % group_count_y, group / group_count_x / group_count_y"][rank - 1] }}, {{ item }}, {{ scratch }},{{ " &state," if code.waits_for_inputs }}

{% for type, _ in code.parameters %}
({{ type | replace(" restrict", "") }}){{ ("buffers[row[%d]]" if "*" in type else "row[%d]") % (fields | length + loop.index0) }}{{ "," if not loop.last }}
{% endfor %}
);
{% endmacro %}
kernel FULL_VECTOR_WIDTH __attribute__((reqd_work_group_size({{ group_size }}, 1, 1)))
void chain(
global const long* table, const int steps, global volatile int* counters, global ulong* timestamps, const int is_timed,
{% for slot in range(slots) %}
global uchar* buffer{{ slot }}{{ "," if not loop.last }}
{% endfor %}
) {
    // Each counter has its own cache line. The last work-group resets them all to 0.
    global volatile int* done = counters, * arrived = counters + {{ line }};
    {% block body scoped %}{% endblock %}
}
