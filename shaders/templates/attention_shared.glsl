{# The core for every device, in single precision. LANES threads share four queries, whose scores and
   weights are the components of a vec4. Keys and values take turns in one part of `tile`. #}
{% extends "attention_frame.glsl" %}
{% import "combine.glsl" as combine with context %}
{% block core %}
{# Two teams alternate where shuffles reach that far. NVIDIA reads shared memory faster when neighbours pair up on an address. #}
{% set lane_stride = 2 if 2 * lanes <= shuffle_span and rows > 4 else 1 %}
#define LANE_STRIDE {{ lane_stride }}
#define LANES {{ lanes }}
#define OWN_KEYS (COLUMNS / LANES)
#define OWN_VECTORS (VALUE_VECTORS / LANES)
#define KEYS_BASE (ROWS * KEY_ROW)
#define WEIGHT_ROW (ROWS / 4 + 1)
// Loops are written out this many rounds at a time. Whole, they outgrow the instruction cache.
#define VECTORS_AT_ONCE {{ 1 if is_lean or key_vectors % 4 else 4 }}
#define KEYS_AT_ONCE {{ 1 if is_lean else 8 }}

shared vec4 weights[COLUMNS * WEIGHT_ROW];
{{ combine.define("max_lanes", "vec4", 1, lanes, lane_stride, "max(a, b)") }}
{{ combine.define("sum_lanes", "vec4", 1, lanes, lane_stride, "a + b") }}
{% endblock %}

{% block attend %}
  const int lane = umod(udiv(thread, LANE_STRIDE), LANES);
  const int team = udiv(thread, LANES * LANE_STRIDE) * LANE_STRIDE + umod(thread, LANE_STRIDE);
  const int query = first_query + team * 4;
  vec4 outputs[4][OWN_VECTORS];
  [[unroll]] for (int r = 0; r < 4; r++) {
    [[unroll]] for (int v = 0; v < OWN_VECTORS; v++) outputs[r][v] = vec4(0.0);
  }
  vec4 largest = vec4(-INFINITY), sum[1] = vec4[](vec4(0.0));

  for (int first_key = begin; first_key < end; first_key += KEY_STRIDE) {
    share_key(KEYS_BASE);
    barrier();
    fetch_key(batch, head, first_key + KEY_STRIDE);

    vec4 s[OWN_KEYS];
    [[unroll]] for (int j = 0; j < OWN_KEYS; j++) s[j] = vec4(0.0);
    [[dont_unroll]] for (int first = 0; first < KEY_VECTORS; first += VECTORS_AT_ONCE) {
      [[unroll]] for (int round = 0; round < VECTORS_AT_ONCE; round++) {
        const int d = first + round;
        vec4 q[4];
        [[unroll]] for (int r = 0; r < 4; r++) q[r] = uintBitsToFloat(tile[(team * 4 + r) * KEY_ROW + d]);
        [[unroll]] for (int j = 0; j < OWN_KEYS; j++) {
          const vec4 k = uintBitsToFloat(tile[KEYS_BASE + (j * LANES + lane) * KEY_ROW + d]);
          [[unroll]] for (int r = 0; r < 4; r++) {
            s[j][r] = fma(q[r].w, k.w, fma(q[r].z, k.z, fma(q[r].y, k.y, fma(q[r].x, k.x, s[j][r]))));
          }
        }
      }
    }

    vec4 new_largest[1] = vec4[](largest);
    [[unroll]] for (int j = 0; j < OWN_KEYS; j++) {
      const int key = first_key + j * LANES + lane;
      [[unroll]] for (int r = 0; r < 4; r++) {
        float bias[1] = float[](0.0);
{% if has_bias %}
        load_bias(batch, head, min(query + r, QUERIES - 1), min(key, KEYS - 1), bias);
{% endif %}
        s[j][r] = is_visible(query + r, key) ? biased(score(s[j][r]), bias[0]) : -INFINITY;
      }
      new_largest[0] = max(new_largest[0], s[j]);
    }
    max_lanes(new_largest);
    vec4 shift;
    [[unroll]] for (int r = 0; r < 4; r++) shift[r] = reference(new_largest[0][r]);
    const vec4 rescale = exp(largest - shift);
    largest = new_largest[0];
    sum[0] *= rescale;
    [[unroll]] for (int j = 0; j < OWN_KEYS; j++) {
      const vec4 weight = exp(s[j] - shift);
      sum[0] += weight;
      weights[(j * LANES + lane) * WEIGHT_ROW + team] = weight;
    }

    barrier();
    share_value(KEYS_BASE);
    barrier();
    fetch_value(batch, head, first_key + KEY_STRIDE);
    [[unroll]] for (int v = 0; v < OWN_VECTORS; v++) {
      [[unroll]] for (int r = 0; r < 4; r++) outputs[r][v] *= rescale[r];
    }
    [[dont_unroll]] for (int first = 0; first < COLUMNS; first += KEYS_AT_ONCE) {
      [[unroll]] for (int round = 0; round < KEYS_AT_ONCE; round++) {
        const int j = first + round;
        const vec4 weight = weights[j * WEIGHT_ROW + team];
        [[unroll]] for (int v = 0; v < OWN_VECTORS; v++) {
          const vec4 value = uintBitsToFloat(tile[KEYS_BASE + j * VALUE_ROW + v * LANES + lane]);
          [[unroll]] for (int r = 0; r < 4; r++) outputs[r][v] += weight[r] * value;
        }
      }
    }
    barrier();
  }

  sum_lanes(sum);
  [[unroll]] for (int r = 0; r < 4; r++) {
    [[unroll]] for (int v = 0; v < OWN_VECTORS; v++) {
      const vec4 result = outputs[r][v] * normalizer(head, sum[0][r], largest[r]);
      if (query + r < QUERIES && (v * LANES + lane) * 4 < VALUE_SIZE) {
        store(batch, (query + r) * KEY_SPLITS + key_split, head, v * LANES + lane, float[](result.x, result.y, result.z, result.w));
      }
    }
    if (KEY_SPLITS > 1 && lane == 0 && query + r < QUERIES) {
      const float weight = largest[r] + exact_log(sum[0][r]);
      store(batch, (query + r) * KEY_SPLITS + key_split, head, REAL_VALUE_VECTORS, float[](weight, 0, 0, 0));
    }
  }
{% endblock %}
