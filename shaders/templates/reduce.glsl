{% extends "kernel.glsl" %}
{% import "combine.glsl" as combine %}
{% block declarations %}
#define LANES {{ lanes }}
#define SLOTS (THREADS / LANES)
#define RESULTS {{ results }}
{{ combine.define("combine_lanes", type, results, lanes, threads // lanes if across else 1, combination, shuffle_span) }}
{% endblock %}

{% block main %}
{% if across %}
  const int lane = udiv(thread, SLOTS), item = group * SLOTS + umod(thread, SLOTS);
{% else %}
  const int lane = umod(thread, LANES), item = group * SLOTS + udiv(thread, LANES);
{% endif %}
  {{ type }} result[RESULTS];
  [[unroll]] for (int i = 0; i < RESULTS; i++) result[i] = {{ identity }};

  if (item < ITEMS) {
    {{ "[[unroll]] " if is_short else "" }}for (int round = 0; round < ceil_div(STEPS, LANES); round++) {
      const int step = round * LANES + lane;
      if (step >= STEPS) continue;
      {{ type }} values[WIDTH];
{% if across %}
      load(step, item, values);
{% else %}
      load(item, step, values);
{% endif %}
      [[unroll]] for (int i = 0; i < WIDTH; i++) {
        const {{ type }} a = result[i % RESULTS], b = values[i];
        result[i % RESULTS] = {{ combination }};
      }
    }
  }
  combine_lanes(result);
  if (item < ITEMS && lane == 0) store(item, result);
{% endblock %}
