{% extends "kernel.glsl" %}
{% import "combine.glsl" as combine with context %}
{% block declarations %}
#define LANES {{ lanes }}
#define SLOTS (THREADS / LANES)
#define RESULTS {{ results }}
{{ combine.define("combine_lanes", type, results, lanes, threads // lanes if across else 1, combination) }}
{% endblock %}

{% block main %}
{% if across %}
  const int lane = udiv(thread, SLOTS), item = group * SLOTS + umod(thread, SLOTS);
{% else %}
  const int lane = umod(thread, LANES), item = group * SLOTS + udiv(thread, LANES);
{% endif %}
  {{ type }} result[RESULTS];
  [[unroll]] for (int i = 0; i < RESULTS; i++) result[i] = {{ identity }};

  // Steps past the end read the last again. With no branch, the loads of several rounds overlap.
  for (int first = lane; item < ITEMS && first < STEPS; first += {{ unrolled }} * LANES) {
    {{ type }} values[WIDTH];
{% for round in range(unrolled) %}
{% set step = "min(first + %d * LANES, STEPS - 1)" % round %}
    load({{ step ~ ", item" if across else "item, " ~ step }}, values);
    [[unroll]] for (int i = 0; i < WIDTH; i++) {
      const {{ type }} a = result[i % RESULTS], b = values[i];
      result[i % RESULTS] = first + {{ round }} * LANES < STEPS ? {{ combination }} : a;
    }
{% endfor %}
  }
  combine_lanes(result);
  if (item < ITEMS && lane == 0) store(item, result);
{% endblock %}
