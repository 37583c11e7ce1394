{# C[g, m, n] = sum over k of A[g, m, k] * B[g, n, k], for GPUs whose shared memory is no faster than their cache.
   Each thread reads its own operands, 16 bytes at a time. A workgroup is one row of threads, because other shapes
   are reported to give wrong results on Adreno, but it covers a squarish tile so that its reads share the cache. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define ROWS {{ rows }}
#define COLUMNS {{ columns }}

float add_products(float sum, float a[WIDTH], float b[WIDTH]) {
{% for i in range(width) %}
  sum = fma(a[{{ i }}], b[{{ i }}], sum);
{% endfor %}
  return sum;
}
{% endblock %}

{% block main %}
  const int tiles_m = ceil_div(M, ROWS * THREADS / GRID_N), tiles_n = ceil_div(N, COLUMNS * GRID_N);
  const int batch = udiv(group, tiles_m * tiles_n), place = umod(group, tiles_m * tiles_n);
  const int first_m = (udiv(place, tiles_n) * (THREADS / GRID_N) + udiv(thread, GRID_N)) * ROWS;
  const int first_n = (umod(place, tiles_n) * GRID_N + umod(thread, GRID_N)) * COLUMNS;
  if (first_m >= M || first_n >= N) return;

  float sums[ROWS][COLUMNS];
  [[unroll]] for (int i = 0; i < ROWS * COLUMNS; i++) sums[i / COLUMNS][i % COLUMNS] = 0.0;

  // Rows and columns past the edge repeat the last one; their results are never stored.
  for (int k = 0; k < K_VECTORS; k++) {
    float a[WIDTH], b[COLUMNS][WIDTH];
{% for j in range(columns) %}
    load_b(batch, min(first_n + {{ j }}, N - 1), k, b[{{ j }}]);
{% endfor %}
{% for i in range(rows) %}
    load_a(batch, min(first_m + {{ i }}, M - 1), k, a);
{% for j in range(columns) %}
    sums[{{ i }}][{{ j }}] = add_products(sums[{{ i }}][{{ j }}], a, b[{{ j }}]);
{% endfor %}
{% endfor %}
  }

{% for i in range(rows) %}
  if (first_m + {{ i }} < M) store(batch, first_m + {{ i }}, udiv(first_n, COLUMNS), sums[{{ i }}]);
{% endfor %}
{% endblock %}
