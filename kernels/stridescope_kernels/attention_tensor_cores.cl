{# Computes fused attention on NVIDIA GPUs. One query would fill only a sixteenth of a tensor-core tile. #}
{% include "attention_vector.cl" if is_single_query else "attention_mma.cl" %}
