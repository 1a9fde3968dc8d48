{# Wraps a generated body as a kernel that is launched on its own. #}
{{ code.definitions | join("\n") }}
kernel FULL_VECTOR_WIDTH __attribute__((reqd_work_group_size({{ code.group_size }}, 1, 1)))
void {{ code.name }}(
{{ code.declarations }}
) {
    {% for array in code.arrays %}
    local {{ array.type }} {{ array.name }}[{{ array.length }}];
    {% endfor %}
    {{ code.body }}
}
