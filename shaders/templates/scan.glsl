{# An inclusive scan. Each thread totals its piece of a row, then scans it from the pieces before it. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define LANES {{ lanes }}
shared {{ type }} piece_totals[THREADS];
{{ type }} combine({{ type }} a, {{ type }} b) { return {{ combination }}; }
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), row = group * (THREADS / LANES) + udiv(thread, LANES);
  const int piece = ceil_div(LENGTH, LANES);
  const int begin = lane * piece, end = row < ROWS ? min(begin + piece, LENGTH) : 0;
  {{ type }} value[1], running[1] = {{ type }}[]({{ identity }});
{% if lanes > 1 %}
  for (int i = begin; i < end; i++) {
    load(row, i, value);
    running[0] = combine(running[0], value[0]);
  }
  piece_totals[thread] = running[0];
  barrier();
  running[0] = {{ identity }};
  for (int earlier = thread - lane; earlier < thread; earlier++) running[0] = combine(running[0], piece_totals[earlier]);
{% endif %}
  for (int i = begin; i < end; i++) {
    load(row, i, value);
    running[0] = combine(running[0], value[0]);
    store(row, i, running);
  }
{% endblock %}
