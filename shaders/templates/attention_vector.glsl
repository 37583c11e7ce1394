{# Flash attention with a workgroup for each query. A few lanes share each key, with 8 of its elements each, so a workgroup
   has many slots that walk the keys side by side; they meet in the end. KEY_SPLITS workgroups take turns along the
   keys, and then each also stores the logarithm of its weight, for a later kernel to join them by. #}
{% extends "kernel.glsl" %}
{% import "combine.glsl" as combine with context %}
{% block declarations %}
#define LANES {{ lanes }}
#define SLOTS (THREADS / LANES)
#define DEPTH {{ depth }}
#define EACH_KEY [[unroll]] for (int j = 0; j < DEPTH; j++)
#define EACH_ELEMENT [[unroll]] for (int i = 0; i < 8; i++)
{% include "attention_scores.glsl" %}

{{ combine.define("sum_lanes", "float", depth, lanes, 1, "a + b") }}
{{ combine.define("max_slots", "float", 1, threads // lanes, lanes, "max(a, b)") }}
{{ combine.define("sum_slots", "float", 9, threads // lanes, lanes, "a + b", only_first=true) }}
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), slot = udiv(thread, LANES), teams = HEADS / {{ heads }};
  const int first_head = umod(group, teams) * {{ heads }};
  const int result_row = umod(udiv(group, teams), QUERIES * KEY_SPLITS), batch = udiv(group, teams * QUERIES * KEY_SPLITS);
  const int query = udiv(result_row, KEY_SPLITS), split = umod(result_row, KEY_SPLITS);
  start_attention();
  const int end = end_of_keys(query);
{% if has_newest %}
  int newest[1];
  load_newest_row(0, newest);
{% endif %}

  // The last of `totals` is the sum of the weights.
{% for head in range(heads) %}
  float query{{ head }}[8], totals{{ head }}[9] = float[](0, 0, 0, 0, 0, 0, 0, 0, 0), largest{{ head }} = -INFINITY;
  load_query(batch, first_head + {{ head }}, query, min(lane, KEY_VECTORS - 1), query{{ head }});
{% endfor %}

  for (int first = start_of_keys(query) + split * SLOTS * DEPTH; first < end; first += KEY_SPLITS * SLOTS * DEPTH) {
    float keys[DEPTH][8], values[DEPTH][8], s[DEPTH], bias[1] = float[](0.0);
{% for j in range(depth) %}
    load_key(batch, first_head, min(first + {{ j }} * SLOTS + slot, end - 1), min(lane, KEY_VECTORS - 1), keys[{{ j }}]);
    load_value(batch, first_head, min(first + {{ j }} * SLOTS + slot, end - 1), min(lane, VALUE_VECTORS - 1), values[{{ j }}]);
{% endfor %}
{% if has_newest %}
    // The cache does not hold the newest row yet.
    const int ahead = newest[0] - first - slot;
    if (ahead >= 0 && ahead < DEPTH * SLOTS && umod(ahead, SLOTS) == 0) {
      float key[8], value[8];
      load_newest_key(batch, first_head, 0, min(lane, KEY_VECTORS - 1), key);
      load_newest_value(batch, first_head, 0, min(lane, VALUE_VECTORS - 1), value);
      EACH_KEY if (ahead == j * SLOTS) {
        keys[j] = key;
        values[j] = value;
      }
    }
{% endif %}
{% for head in range(heads) %}
    {
      EACH_KEY {
        s[j] = 0.0;
        if (KEY_VECTORS == LANES || lane < KEY_VECTORS) EACH_ELEMENT s[j] = fma(query{{ head }}[i], keys[j][i], s[j]);
      }
      sum_lanes(s);
      float largest = largest{{ head }};
      EACH_KEY {
        const int key = first + j * SLOTS + slot;
{% if has_bias %}
        load_bias(batch, first_head + {{ head }}, query, min(key, end - 1), bias);
{% endif %}
        s[j] = key < end ? biased(score(s[j]), bias[0]) : -INFINITY;
        largest = max(largest, s[j]);
      }
      const float rescale = exp(largest{{ head }} - reference(largest));
      largest{{ head }} = largest;
      [[unroll]] for (int i = 0; i < 9; i++) totals{{ head }}[i] *= rescale;
      // A slot past the end holds a row again, whose stale values need not be finite.
      EACH_KEY {{ "if (first + j * SLOTS + slot < end) " if has_newest else "" }}{
        const float weight = exp(s[j] - reference(largest));
        totals{{ head }}[8] += weight;
        EACH_ELEMENT totals{{ head }}[i] = fma(weight, values[j][i], totals{{ head }}[i]);
      }
    }
{% endfor %}
  }

{% for head in range(heads) %}
  {
    float largest[1] = float[](largest{{ head }}), result[8];
    max_slots(largest);
    [[unroll]] for (int i = 0; i < 9; i++) totals{{ head }}[i] *= exp(largest{{ head }} - reference(largest[0]));
    sum_slots(totals{{ head }});
    const float share = normalizer(first_head + {{ head }}, totals{{ head }}[8], largest[0]);
    EACH_ELEMENT result[i] = totals{{ head }}[i] * share;
    if (slot == 0 && lane < VALUE_VECTORS) store(batch, result_row, first_head + {{ head }}, lane, result);
    if (KEY_SPLITS > 1 && thread == 0) {
      result[0] = largest[0] + exact_log(totals{{ head }}[8]);
      store(batch, result_row, first_head + {{ head }}, VALUE_VECTORS, result);
    }
  }
{% endfor %}
{% endblock %}
