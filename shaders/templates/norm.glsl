{# Layer norm, RMS norm, softmax and log-softmax. A row is read once and stays in registers. #}
{% extends "kernel.glsl" %}
{% import "combine.glsl" as combine with context %}
{% block declarations %}
#define LANES {{ lanes }}
{{ combine.define("sum_lanes", "float", 1, lanes, 1, "a + b") }}
{% if kind == "layer_norm" %}
{{ combine.define("sum_moments", "float", 2, lanes, 1, "a + b") }}
{% elif "softmax" in kind %}
{{ combine.define("max_lanes", "float", 1, lanes, 1, "max(a, b)") }}
{% endif %}
#define EACH_VECTOR [[unroll]] for (int v = 0; v < HELD; v++) if (v * LANES + lane < VECTORS)
#define EACH_ELEMENT EACH_VECTOR [[unroll]] for (int i = 0; i < WIDTH; i++)
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), row = group * (THREADS / LANES) + udiv(thread, LANES);
  float x[HELD][WIDTH];
  EACH_VECTOR load(min(row, ROWS - 1), v * LANES + lane, x[v]);

  float sum[1] = float[](0.0);
{% if "softmax" in kind %}
  float largest[1] = float[](-INFINITY);
  EACH_ELEMENT largest[0] = max(largest[0], x[v][i]);
  max_lanes(largest);
  EACH_ELEMENT {
    x[v][i] -= largest[0];
    const float weight = exact_exp(x[v][i]);
    sum[0] += weight;
{% if kind == "softmax" %}
    x[v][i] = weight;
{% endif %}
  }
  sum_lanes(sum);
{% elif kind == "layer_norm" %}
  // Centring first avoids the cancellation in mean(x * x) - mean(x) ** 2. What its rounding leaves is taken out too,
  // since a constant row has no deviation to hide that.
  float mean[1] = float[](0.0), moments[2] = float[](0.0, 0.0);
  EACH_ELEMENT mean[0] += x[v][i];
  sum_lanes(mean);
  EACH_ELEMENT {
    x[v][i] -= mean[0] / float(VECTORS * WIDTH);
    moments[0] += x[v][i];
    moments[1] += x[v][i] * x[v][i];
  }
  sum_moments(moments);
  const float rest = moments[0] / float(VECTORS * WIDTH);
  EACH_ELEMENT x[v][i] -= rest;
  sum[0] = abs(moments[1] - rest * moments[0]);
{% else %}
  EACH_ELEMENT sum[0] += x[v][i] * x[v][i];
  sum_lanes(sum);
{% endif %}

{% if kind == "log_softmax" %}
  const float shift = exact_log(sum[0]);
  EACH_ELEMENT x[v][i] -= shift;
{% else %}
  const float scale = {{ "1.0 / sum[0]" if kind == "softmax" else "inversesqrt(sum[0] / float(VECTORS * WIDTH) + EPSILON)" }};
  EACH_ELEMENT x[v][i] *= scale;
{% endif %}
  if (row < ROWS) {
    EACH_VECTOR store(row, v * LANES + lane, x[v]);
  }
{% endblock %}
