{# The core for every device: a worker is a thread, with 4 x 4 blocks of single-precision sums. #}
{% extends "matmul_frame.glsl" %}
{% block core %}
// Four neighbours form a square. NVIDIA reads shared memory twice as fast when such threads pair up on each address.
#define worker_n (umod(udiv(thread, 4), GRID_N / 2) * 2 + umod(thread, 2))
#define worker_m (umod(udiv(thread, 2 * GRID_N), GRID_M / 2) * 2 + umod(udiv(thread, 2), 2))
#define worker_slice udiv(thread, GRID_M * GRID_N)

{% block product %}
// Swapping neighbours puts the two factors of each product in different register banks.
#define B_ORDER yxwz

Sum add_product(Sum sum, uvec4 a_bits, uvec4 b_bits, ivec3 place) {
  const vec4 a = uintBitsToFloat(a_bits), b = uintBitsToFloat(b_bits);
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
{% endblock %}

Sum4 sums[BLOCKS_M * 4][BLOCKS_N];

// Neighbouring threads read rows that are four apart, so every fourth row is padded.
int row_start(int row) { return row * STEP_VECTORS + udiv(row, 4); }

uvec4 operand(int block, int row, int k) { return tile[block * row_start(4) + row * STEP_VECTORS + k]; }

void clear() {
  [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) sums[i][j] = Sum4(0);
  }
}

#define EACH_SUM [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) [[unroll]] for (int j = 0; j < BLOCKS_N * 4; j++)

void multiply() {
{% set running_sum = "short_sums[i][j]" if has_short_sums is defined else "sums[i][j / 4][j % 4]" %}
{% if has_short_sums is defined %}
  ShortSum short_sums[BLOCKS_M * 4][BLOCKS_N * 4];
  EACH_SUM short_sums[i][j] = ShortSum(0);
{% endif %}
  [[unroll]] for (int round = 0; round < STEP_VECTORS / SLICES; round++) {
    const int k = round * SLICES + worker_slice;
    uvec4 a[BLOCKS_M * 4];
    [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) a[i] = operand(i / 4 * GRID_M + worker_m, i % 4, k);
    [[unroll]] for (int j = 0; j < BLOCKS_N * 4; j++) {
      const uvec4 b = operand(TILE_M / 4 + j / 4 * GRID_N + worker_n, j % 4, k).B_ORDER;
      const ivec3 place = corner + ivec3(0, (j / 4 * GRID_N + worker_n) * 4 + j % 4, k);
      [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {{ running_sum }} = add_product({{ running_sum }}, a[i], b, place);
    }
  }
{% if has_short_sums is defined %}
  EACH_SUM sums[i][j / 4][j % 4] = add_short_sum(sums[i][j / 4][j % 4], short_sums[i][j]);
{% endif %}
}

void stage_results(int pass) {
  [[unroll]] for (int i = 0; i < PASS_BLOCKS * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) {
      const int place = result_at(worker_slice, (i / 4 * GRID_M + worker_m) * 4 + i % 4, (j * GRID_N + worker_n) * 4);
      tile[place] = sums_to_bits(sums[pass * PASS_BLOCKS * 4 + i][j]);
    }
  }
}
{% endblock %}
