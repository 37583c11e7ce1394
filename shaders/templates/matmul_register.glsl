{# C[g, m, n] = sum over k of A[g, m, k] * B[g, n, k], for GPUs whose shared memory is no faster than their cache.
   Each thread reads its own operands, a vector at a time. A workgroup is one row of threads, because other shapes
   are reported to give wrong results on Adreno, but it covers a squarish tile so that its reads share the cache. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define ROWS {{ rows }}
#define COLUMNS {{ columns }}
#define Sum {{ "int" if sums_integers else "float" }}
#define EACH_SUM [[unroll]] for (int i = 0; i < ROWS; i++) [[unroll]] for (int j = 0; j < COLUMNS; j++)

{% if operands == "float32" %}
#define Operand float[WIDTH]

float add_products(float sum, Operand a, Operand b) {
  [[unroll]] for (int i = 0; i < WIDTH; i++) sum = fma(a[i], b[i], sum);
  return sum;
}

// A vector's products of 8-bit codes are exact in single.
Sum add_product(Sum sum, Operand a, Operand b, ivec3 place) {
{% if is_grouped %}
  float scale[1];
  load_scale(place.x, min(place.y, N - 1), udiv(place.z, GROUP_VECTORS), scale);
  return fma(add_products(0.0, a, b), scale[0], sum);
{% elif sums_integers %}
  return sum + int(add_products(0.0, a, b));
{% else %}
  return add_products(sum, a, b);
{% endif %}
}
{% else %}
#define Operand uvec4
{% include "product_half.glsl" if operands == "float16" else "product_bytes.glsl" %}

void load_a(int batch, int m, int k, out uvec4 a) { a = finish_load_a(load_a(batch, m, k)); }
void load_b(int batch, int n, int k, out uvec4 b) { b = finish_load_b(load_b(batch, n, k)); }
{% endif %}


// Rows and columns past the edge repeat the last one; their results are never stored.
void accumulate(int batch, int first_m, int first_n, int k, inout {{ "ShortSum" if operands == "float16" else "Sum" }} sums[ROWS][COLUMNS]) {
  Operand a, b[COLUMNS];
{% for j in range(columns) %}
  load_b(batch, min(first_n + {{ j }}, N - 1), k, b[{{ j }}]);
{% endfor %}
{% for i in range(rows) %}
  load_a(batch, min(first_m + {{ i }}, M - 1), k, a);
{% for j in range(columns) %}
  sums[{{ i }}][{{ j }}] = add_product(sums[{{ i }}][{{ j }}], a, b[{{ j }}], ivec3(batch, first_n + {{ j }}, k));
{% endfor %}
{% endfor %}
}
{% endblock %}

{% block main %}
  const int tiles_m = ceil_div(M, ROWS * THREADS / GRID_N), tiles_n = ceil_div(N, COLUMNS * GRID_N);
  const int batch = udiv(group, tiles_m * tiles_n), place = umod(group, tiles_m * tiles_n);
  const int first_m = (udiv(place, tiles_n) * (THREADS / GRID_N) + udiv(thread, GRID_N)) * ROWS;
  const int first_n = (umod(place, tiles_n) * GRID_N + umod(thread, GRID_N)) * COLUMNS;
  if (first_m >= M || first_n >= N) return;

  Sum sums[ROWS][COLUMNS];
  EACH_SUM sums[i][j] = Sum(0);
{% if operands == "float16" %}
  for (int first = 0; first < K_VECTORS; first += SHORT_VECTORS) {
    ShortSum short_sums[ROWS][COLUMNS];
    EACH_SUM short_sums[i][j] = ShortSum(0);
    [[dont_unroll]] for (int k = first; k < min(first + SHORT_VECTORS, K_VECTORS); k++) accumulate(batch, first_m, first_n, k, short_sums);
    EACH_SUM sums[i][j] = add_short_sum(sums[i][j], short_sums[i][j]);
  }
{% else %}
  {{ "[[dont_unroll]] " if is_lean else "" }}for (int k = 0; k < K_VECTORS; k++) accumulate(batch, first_m, first_n, k, sums);
{% endif %}

  {{ result_type }} results[COLUMNS];
{% for i in range(rows) %}
  [[unroll]] for (int j = 0; j < COLUMNS; j++) results[j] = {{ result_type }}(sums[{{ i }}][j]);
  if (first_m + {{ i }} < M) store(batch, first_m + {{ i }}, udiv(first_n, COLUMNS), results);
{% endfor %}
{% endblock %}
