{# A few vectors times one matrix, or several whose results meet in the epilogue (gates). A team of LANES threads
   reads ROWS rows of each matrix once, for VECTORS vectors. With an RMS norm, each vector's sum of squares is
   gathered beside its products, and scales them in the end. #}
{% extends "kernel.glsl" %}
{% set parts = range(is_scaled | length) %}
{% set products = rows * (parts | length) %}
{% set sums_each = products + is_normed %}

{% block declarations %}
#define ROWS {{ rows }}
#define VECTORS {{ vectors }}
#define LANES {{ lanes }}
#define SUMS {{ vectors * sums_each }}
{% include "awaiting.glsl" %}

{% include "matvec_exchange.glsl" %}

float dot_product(float a[WIDTH], float b[WIDTH]) {
  float sum = after_awaited(0.0);
  [[unroll]] for (int i = 0; i < WIDTH; i++) sum = fma(a[i], b[i], sum);
  return sum;
}

void await_weights(int batch, int first_row, int wanted) {
  const int step = min(wanted, STEPS - 1);
  float w[WIDTH], scale[1];
{% for part in parts %}
{% for row in range(rows) %}
  load_weights{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, w);
  await(w[0]);
{% if is_scaled[part] %}
  load_scale{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, scale);
  await(scale[0]);
{% endif %}
{% endfor %}
{% endfor %}
}

// Threads past an edge repeat the last step, vector or row. With no branch, the loads of all rounds overlap.
void accumulate(int batch, int first_vector, int first_row, int wanted, inout float sums[SUMS]) {
  const int step = min(wanted, STEPS - 1);
  const bool counts = STEPS % ({{ unrolled }} * LANES) == 0 || wanted < STEPS;
  float w[WIDTH], scale[1];
{% for v in range(vectors) %}
  float x{{ v }}[WIDTH];
  load_vector(batch, min(first_vector + {{ v }}, M - 1), step, x{{ v }});
{% endfor %}
{% for part in parts %}
{% for row in range(rows) %}
  load_weights{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, w);
{% if is_scaled[part] %}
  load_scale{{ part }}(batch, min(first_row + {{ row }}, N - 1), step, scale);
{% endif %}
{% for v in range(vectors) %}
  sums[{{ v * sums_each + part * rows + row }}] += mix(0.0, dot_product(x{{ v }}, w){{ " * scale[0]" if is_scaled[part] else "" }}, counts);
{% endfor %}
{% endfor %}
{% endfor %}
{% for v in range(vectors) if is_normed %}
  load_unnormalized(batch, min(first_vector + {{ v }}, M - 1), step, x{{ v }});
  sums[{{ v * sums_each + products }}] += mix(0.0, dot_product(x{{ v }}, x{{ v }}), counts);
{% endfor %}
}
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), team = group * (THREADS / LANES) + udiv(thread, LANES);
  // Neighbouring teams share their rows, so that those leave main memory once.
  const int vector_blocks = ceil_div(M, VECTORS), row_blocks = ceil_div(N, ROWS);
  const int first_vector = umod(team, vector_blocks) * VECTORS;
  const int first_row = umod(udiv(team, vector_blocks), row_blocks) * ROWS;
  const int batch = udiv(team, vector_blocks * row_blocks);
  float sums[SUMS];
  [[unroll]] for (int i = 0; i < SUMS; i++) sums[i] = 0.0;
  {{ "[[dont_unroll]] " if is_lean else "" }}for (int first = 0; first < STEPS; first += {{ unrolled }} * LANES) {
{% for round in range(unrolled) if awaits %}
    await_weights(min(batch, BATCH - 1), first_row, first + {{ round }} * LANES + lane);
{% endfor %}
{% for round in range(unrolled) %}
    accumulate(min(batch, BATCH - 1), first_vector, first_row, first + {{ round }} * LANES + lane, sums);
{% endfor %}
  }
  sum_lanes(sums);
  if (lane != 0 || batch >= BATCH) return;

  float results[{{ parts | length }}][ROWS], scale = 1.0;
{% for v in range(vectors) %}
  if (first_vector + {{ v }} >= M) return;
{% if is_normed %}
  scale = inversesqrt(sums[{{ v * sums_each + products }}] / float(STEPS * WIDTH) + EPSILON);
{% endif %}
  [[unroll]] for (int i = 0; i < {{ products }}; i++) results[i / ROWS][i % ROWS] = sums[{{ v * sums_each }} + i] * scale;
  store(batch, first_vector + {{ v }}, udiv(first_row, ROWS){% for part in parts %}, results[{{ part }}]{% endfor %});
{% endfor %}
{% endblock %}
