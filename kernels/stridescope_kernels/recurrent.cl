{# Computes one direction of an RNN, GRU or LSTM. A work-group takes one sequence through all its time steps, and
   keeps the state in local memory. Requires a static hidden size. #}
{% set gates, weights, initial_state, lengths, vector = writer.operands %}
{% set hidden, gate_size = weights.shape %}
{% set state_size, steps, type = out.shape[2], writer.format_size(gates.shape[0]), out.get_type() %}
{% set synchronize = "barrier(CLK_LOCAL_MEM_FENCE);" if thread_count > 1 else "" %}
{% macro for_each_unit(from, to) %}for (int j = {{ from }} + thread_index; j < {{ to }}; j += {{ thread_count }}){% endmacro %}
{% macro input_term(gate) %}{{ gates.emit_element(["time", "row", "%d + j" % (gate * hidden)]) }}{% endmacro %}
{% macro vector_term(part) %}{{ vector.emit_element(["%d + j" % (part * hidden)]) }}{% endmacro %}
{% macro activate(name, activation_index, sum) %}
const {{ type }} {{ name }}_sum = {{ sum }};
{% set limit = "(%s)%s" % (type, writer.format_number(op.limit)) if op.limit is not none and activation_index < 2 %}
const {{ type }} {{ name }} = {{ emit_function(op.activations[activation_index], "clamp(%s_sum, -%s, %s)" % (name, limit, limit) if limit else name ~ "_sum", *activation_parameters[activation_index]) }};
{% endmacro %}
{% macro gate(name, activation_index, number, peephole_term="0") %}
{{ activate(name, activation_index, "%s + sums[%d + j] + %s" % (input_term(number), number * hidden, peephole_term)) }}
{% endmacro %}
{# On a CPU, vectors run along the gates, so the sums are accumulated in memory. #}
{% macro multiply(left, from, to) %}
{{ for_each_unit(from, to) }} {
    {{ type }} sum = 0;
    {% if thread_count > 1 %}
    for (int d = 0; d < {{ hidden }}; d++) {
        sum += {{ left }}[d] * {{ weights.emit_element(["d", "j"]) }};
    }
    {% endif %}
    sums[j] = sum;
}
{% if thread_count == 1 %}
for (int d = 0; d < {{ hidden }}; d++) {
    const {{ type }} factor = {{ left }}[d];
    {{ for_each_unit(from, to) }} {
        sums[j] += factor * {{ weights.emit_element(["d", "j"]) }};
    }
}
{% endif %}
{{ synchronize }}
{% endmacro %}
{% set resets_first = op.cell == "GRU" and not op.resets_after %}
{{ writer.set_grid(out.shape[1], group_size=thread_count) }}
{% for name, length in [("state", state_size), ("sums", gate_size)] + [("reset_state", hidden)] * resets_first %}
{{ writer.declare_local(type, **{name: length}) if thread_count > 1 else "%s %s[%d];" % (type, name, length) }}
{% endfor %}
const int row = get_group_id(0), thread_index = {{ "get_local_id(0)" if thread_count > 1 else 0 }};
const long requested_length = {{ lengths.emit_element(["row"]) }};
const int length = clamp(requested_length, 0L, (long){{ steps }});
if (requested_length != length && thread_index == 0) {
    {{ writer.emit_fault() }}
}
{{ for_each_unit(0, state_size) }} {
    state[j] = {{ initial_state.emit_element(["row", "j"]) }};
    for (int time = length; time < {{ steps }}; time++) {
        {{ out.emit_write("(%s)0" % type, ["time", "row", "j"]) }}
    }
}
{{ synchronize }}
for (int step = 0; step < length; step++) {
    const int time = {{ "length - 1 - step" if op.backwards else "step" }};
    {{ multiply("state", 0, gate_size - hidden * resets_first) }}
    {% if resets_first %}
    {{ for_each_unit(0, hidden) }} {
        {{ gate("reset", 0, 1) }}
        reset_state[j] = reset * state[j];
    }
    {{ synchronize }}
    {{ multiply("reset_state", 2 * hidden, gate_size) }}
    {% endif %}
    {{ for_each_unit(0, hidden) }} {
        {% if op.cell == "RNN" %}
        {{ gate("hidden_value", 0, 0) }}
        {% elif op.cell == "GRU" %}
        {{ gate("update", 0, 0) }}
        {% if not resets_first %}
        {{ gate("reset", 0, 1) }}
        {% endif %}
        {{ activate("candidate", 1, "%s + %s(sums[%d + j] + %s)" % (input_term(2), "" if resets_first else "reset * ", 2 * hidden, vector_term(0))) }}
        const {{ type }} hidden_value = (1 - update) * candidate + update * state[j];
        {% else %}
        const {{ type }} previous_cell = state[{{ hidden }} + j];
        {{ gate("input_gate", 0, 0, "previous_cell * " ~ vector_term(0)) }}
        {% if op.couples_gates %}
        const {{ type }} forget_gate = 1 - input_gate;
        {% else %}
        {{ gate("forget_gate", 0, 2, "previous_cell * " ~ vector_term(2)) }}
        {% endif %}
        {{ gate("candidate", 1, 3) }}
        const {{ type }} cell = forget_gate * previous_cell + input_gate * candidate;
        {{ gate("output_gate", 0, 1, "cell * " ~ vector_term(1)) }}
        {{ activate("activated_cell", 2, "cell") }}
        const {{ type }} hidden_value = output_gate * activated_cell;
        state[{{ hidden }} + j] = cell;
        {{ out.emit_write("cell", ["time", "row", "%d + j" % hidden]) }}
        {% endif %}
        state[j] = hidden_value;
        {{ out.emit_write("hidden_value", ["time", "row", "j"]) }}
    }
    {{ synchronize }}
}
{{ for_each_unit(0, state_size) }} {
    {{ out.emit_write("state[j]", [steps, "row", "j"]) }}
}
