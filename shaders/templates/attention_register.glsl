{# Flash attention for small register files, and for shared memory that is no faster than the cache. A team of LANES
   threads owns four queries, whose scores and weights are the components of a vec4. In each step a thread scores a
   few keys, and then weighs four columns of all the step's values. Only scores pass through shared memory. #}
{% extends "kernel.glsl" %}
{% set shuffle_span, is_lean = 1, true %}
{% import "combine.glsl" as combine with context %}
{% block declarations %}
#define LANES {{ lanes }}
#define TEAMS (THREADS / LANES)
#define OWN_KEYS {{ keys }}
#define COLUMNS (OWN_KEYS * LANES)
#define EACH_QUERY [[unroll]] for (int r = 0; r < 4; r++)
#define EACH_KEY [[unroll]] for (int j = 0; j < OWN_KEYS; j++)
{% include "attention_scores.glsl" %}

shared vec4 weights[COLUMNS][TEAMS];
{{ combine.define("max_lanes", "vec4", 1, lanes, 1, "max(a, b)") }}

vec4 as_vector(float values[4]) { return vec4(values[0], values[1], values[2], values[3]); }

// Queries and keys past the end repeat the last one.
void multiply(int batch, int head, int query, int key, int end, out vec4 products[OWN_KEYS]) {
  EACH_KEY products[j] = vec4(0.0);
  [[dont_unroll]] for (int d = 0; d < KEY_VECTORS; d++) {
    float q[4], k[OWN_KEYS][4];
    EACH_KEY load_key(batch, head, min(key + j * LANES, end - 1), d, k[j]);
    EACH_QUERY {
      load_query(batch, head, min(query + r, QUERIES - 1), d, q);
      EACH_KEY [[unroll]] for (int i = 0; i < 4; i++) products[j][r] = fma(q[i], k[j][i], products[j][r]);
    }
  }
}
{% endblock %}

{% block main %}
  const int blocks = ceil_div(QUERIES, 4 * TEAMS), lane = umod(thread, LANES), team = udiv(thread, LANES);
  const int key_split = umod(group, KEY_SPLITS), place = udiv(group, KEY_SPLITS);
  const int first_query = umod(place, blocks) * 4 * TEAMS, query = first_query + 4 * team;
  const int head = umod(udiv(place, blocks), HEADS), batch = udiv(place, blocks * HEADS);
  start_attention();
  const int end = end_of_keys(min(first_query + 4 * TEAMS, QUERIES) - 1);

  vec4 outputs[4], largest = vec4(-INFINITY), sum = vec4(0.0);
  EACH_QUERY outputs[r] = vec4(0.0);
  // A split that sees no key still takes one step, with all hidden. Lavapipe 26.1 crashes if it takes none.
  const int begin = start_of_keys(first_query) + key_split * COLUMNS;
  for (int first_key = begin; first_key < max(end, begin + 1); first_key += KEY_SPLITS * COLUMNS) {
    vec4 s[OWN_KEYS], new_largest[1] = vec4[](largest), shift;
    multiply(batch, head, query, first_key + lane, end, s);
    EACH_KEY {
      const int key = first_key + j * LANES + lane;
      EACH_QUERY {
        float bias[1] = float[](0.0);
{% if has_bias %}
        load_bias(batch, head, min(query + r, QUERIES - 1), min(key, KEYS - 1), bias);
{% endif %}
        const bool is_visible = all(bvec2(key >= start_of_keys(query + r), key < end_of_keys(query + r)));
        s[j][r] = mix(-INFINITY, biased(score(s[j][r]), bias[0]), is_visible);
      }
      new_largest[0] = max(new_largest[0], s[j]);
    }
    max_lanes(new_largest);
    EACH_QUERY shift[r] = reference(new_largest[0][r]);
    const vec4 rescale = exp(largest - shift);
    largest = new_largest[0];
    sum *= rescale;
    EACH_QUERY outputs[r] *= rescale[r];
    EACH_KEY weights[j * LANES + lane][team] = exp(s[j] - shift);
    barrier();

    [[dont_unroll]] for (int column = 0; column < min(COLUMNS, end - first_key); column++) {
      float value[4];
      load_value(batch, head, first_key + column, min(lane, VALUE_VECTORS - 1), value);
      const vec4 weight = weights[column][team];
      sum += weight;
      EACH_QUERY outputs[r] += weight[r] * as_vector(value);
    }
  }

  EACH_QUERY if (query + r < QUERIES) {
    const int row = (query + r) * KEY_SPLITS + key_split;
    const vec4 result = outputs[r] * normalizer(head, sum[r], largest[r]);
    if (lane * 4 < VALUE_SIZE) store(batch, row, head, lane, float[](result.x, result.y, result.z, result.w));
    if (KEY_SPLITS > 1 && lane == 0) store(batch, row, head, VALUE_VECTORS, float[](largest[r] + exact_log(sum[r]), 0, 0, 0));
  }
{% endblock %}
