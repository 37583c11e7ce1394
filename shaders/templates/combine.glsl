{# Defines `name(inout type value[count])`, which leaves each of `lanes` threads with the combination of all
   their values. The threads are `stride` apart, and every thread of the workgroup must call it. #}
{% macro define(name, type, count, lanes, stride, combination, shuffle_span) %}
{% set uses_shared = lanes > 1 and lanes * stride > shuffle_span %}
{% if uses_shared %}
shared {{ type }} {{ name }}_exchange[{{ count }}][THREADS];
{% endif %}
void {{ name }}(inout {{ type }} value[{{ count }}]) {
{% for step in range(10) if 2 ** step < lanes %}
{% set distance = stride * 2 ** step %}
{% if distance >= shuffle_span %}
  barrier();
  [[unroll]] for (int i = 0; i < {{ count }}; i++) {{ name }}_exchange[i][thread] = value[i];
  barrier();
{% endif %}
  [[unroll]] for (int i = 0; i < {{ count }}; i++) {
{% if distance >= shuffle_span %}
    const {{ type }} a = value[i], b = {{ name }}_exchange[i][thread ^ {{ distance }}];
{% else %}
    const {{ type }} a = value[i], b = subgroupShuffleXor(a, {{ distance }}u);
{% endif %}
    value[i] = {{ combination }};
  }
{% endfor %}
}
{% endmacro %}
