{# One vector times one matrix, or two whose results meet in the epilogue (a gate). With an RMS norm, the sum
   of squares is gathered beside the products, and scales them in the end. #}
{% extends "kernel.glsl" %}
{% import "combine.glsl" as combine %}
{% set parts = range(is_scaled | length) %}
{% set squares = rows * (parts | length) %}
{% block declarations %}
#define ROWS {{ rows }}
#define LANES {{ lanes }}
#define SUMS {{ squares + is_normed }}
{{ combine.define("sum_lanes", "float", "SUMS", lanes, 1, "a + b", shuffle_span, only_first=true) }}

float dot_product(float a[WIDTH], float b[WIDTH]) {
  float sum = 0.0;
  [[unroll]] for (int i = 0; i < WIDTH; i++) sum = fma(a[i], b[i], sum);
  return sum;
}

// Threads past an edge repeat the last step or row. With no branch, the loads of all rounds overlap.
void accumulate(int batch, int first_row, int wanted, inout float sums[SUMS]) {
  const int step = min(wanted, STEPS - 1);
  const bool counts = STEPS % ({{ unrolled }} * LANES) == 0 || wanted < STEPS;
  float x[WIDTH], w[WIDTH], scale[1] = float[](1.0);
  load_vector(batch, 0, step, x);
{% for part in parts %}
{% for row in range(rows) %}
  load_weights{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, w);
{% if is_scaled[part] %}
  load_scale{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, scale);
{% endif %}
  sums[{{ part * rows + row }}] += mix(0.0, dot_product(x, w){{ " * scale[0]" if is_scaled[part] else "" }}, counts);
{% endfor %}
{% endfor %}
{% if is_normed %}
  load_normed(batch, 0, step, x);
  sums[{{ squares }}] += mix(0.0, dot_product(x, x), counts);
{% endif %}
}
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), team = group * (THREADS / LANES) + udiv(thread, LANES);
  const int teams = ceil_div(N, ROWS), batch = min(udiv(team, teams), BATCH - 1), first_row = umod(team, teams) * ROWS;
  float sums[SUMS];
  [[unroll]] for (int i = 0; i < SUMS; i++) sums[i] = 0.0;
  for (int first = 0; first < STEPS; first += {{ unrolled }} * LANES) {
{% for round in range(unrolled) %}
    accumulate(batch, first_row, first + {{ round }} * LANES + lane, sums);
{% endfor %}
  }
  sum_lanes(sums);
  if (lane != 0 || team >= BATCH * teams) return;

  const float scale = {{ "inversesqrt(sums[%d] / float(STEPS * WIDTH) + EPSILON)" % squares if is_normed else "1.0" }};
  float results[{{ parts | length }}][ROWS];
  [[unroll]] for (int i = 0; i < {{ squares }}; i++) results[i / ROWS][i % ROWS] = sums[i] * scale;
  store(batch, 0, udiv(first_row, ROWS){% for part in parts %}, results[{{ part }}]{% endfor %});
{% endblock %}
