{# The two kernels that measure a device's roofline: independent FMA chains, and a copy. #}
{% set type = "float%s" % (width if width > 1 else "") %}
kernel FULL_VECTOR_WIDTH void arithmetic(global const {{ type }}* in, global {{ type }}* out) {
    const {{ type }} a = in[0], b = in[1];
    {% for c in range(chains) %}
    {{ type }} x{{ c }} = in[{{ c }}] + (float)get_global_id(0);
    {% endfor %}
    #pragma unroll 8
    for (int iteration = 0; iteration < {{ rounds }}; iteration++) {
        {% for c in range(chains) %}
        x{{ c }} = x{{ c }} * a + b;
        {% endfor %}
    }
    out[get_global_id(0)] = {{ number_names("x", chains) | join(" + ") }};
}
kernel void traffic(global const float4* in, global float4* out) {
    for (int i = 0; i < {{ span }}; i++) {
        out[get_global_id(0) * {{ span }} + i] = in[get_global_id(0) * {{ span }} + i];
    }
}
