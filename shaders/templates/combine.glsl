{# Defines `name(inout type value[count])`, which leaves each of `lanes` threads with the combination of all
   their values. The threads are `stride` apart, and every thread of the workgroup must call it. Neighbours
   within the context's `shuffle_span` exchange by shuffles, and the rest through shared memory, up to 16 at a time. Its
   `is_lean` keeps the driver from holding all 16 in registers. With `only_first`, just the first thread is sure to get
   the result. #}
{% macro define(name, type, count, lanes, stride, combination, only_first=false) %}
{% set shuffled = [[shuffle_span // stride, 1] | max, lanes] | min %}
{% if shuffled < lanes %}
shared {{ type }} {{ name }}_exchange[{{ count }}][THREADS];
{% endif %}
void {{ name }}(inout {{ type }} value[{{ count }}]) {
{% for step in range(10) if 2 ** step < shuffled %}
  [[unroll]] for (int i = 0; i < {{ count }}; i++) {
    const {{ type }} a = value[i], b = subgroupShuffleXor(a, {{ stride * 2 ** step }}u);
    value[i] = {{ combination }};
  }
{% endfor %}
{% for step in range(3) if shuffled * 16 ** step < lanes %}
{% set distance = stride * shuffled * 16 ** step %}
{% set partners = [16, lanes * stride // distance] | min %}
  barrier();
  [[unroll]] for (int i = 0; i < {{ count }}; i++) {{ name }}_exchange[i][thread] = value[i];
  barrier();
  {{ "if ((thread & %d) == 0) " % (distance * (partners - 1)) if only_first else "" }}{
    const int first = thread & ~{{ distance * (partners - 1) }};
    [[unroll]] for (int i = 0; i < {{ count }}; i++) value[i] = {{ name }}_exchange[i][first];
    [[{{ "dont_unroll" if is_lean else "unroll" }}]] for (int n = 1; n < {{ partners }}; n++) {
      [[unroll]] for (int i = 0; i < {{ count }}; i++) {
        const {{ type }} a = value[i], b = {{ name }}_exchange[i][first + n * {{ distance }}];
        value[i] = {{ combination }};
      }
    }
  }
{% endfor %}
}
{% endmacro %}
