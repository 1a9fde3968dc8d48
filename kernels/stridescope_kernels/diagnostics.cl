{# The warnings that are disabled, because generated code causes them by design: a hint to unroll a loop whose length
   is an argument, conditions that a size or a dtype makes constant, conditions joined with `&`, and vectors that are
   wider than the registers, whose calling convention is the same throughout one program. #}
#ifdef __clang__
{% for name in ("unknown-pragmas", "unknown-warning-option", "pass-failed", "tautological-compare", "constant-logical-operand", "parentheses", "bitwise-instead-of-logical", "psabi") %}
#pragma clang diagnostic ignored "-W{{ name }}"
{% endfor %}
#endif
