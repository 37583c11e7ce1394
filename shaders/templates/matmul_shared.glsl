{# The core for every device: a worker is a thread, with 4 x 4 blocks of single-precision sums. #}
{% extends "matmul_frame.glsl" %}
{% block core %}
#define worker_n umod(thread, GRID_N)
#define worker_m umod(udiv(thread, GRID_N), GRID_M)
#define worker_slice udiv(thread, GRID_M * GRID_N)

{% block product %}
// Swapping neighbours puts the two factors of each product in different register banks.
#define B_ORDER yxwz

Sum add_product(Sum sum, uvec4 a_bits, uvec4 b_bits, int n, int k) {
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

void multiply() {
  [[unroll]] for (int round = 0; round < STEP_VECTORS / SLICES; round++) {
    const int k = round * SLICES + worker_slice;
    uvec4 a[BLOCKS_M * 4];
    [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) a[i] = operand(i / 4 * GRID_M + worker_m, i % 4, k);
    [[unroll]] for (int j = 0; j < BLOCKS_N * 4; j++) {
      const uvec4 b = operand(TILE_M / 4 + j / 4 * GRID_N + worker_n, j % 4, k).B_ORDER;
      [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {
        sums[i][j / 4][j % 4] = add_product(sums[i][j / 4][j % 4], a[i], b, (j / 4 * GRID_N + worker_n) * 4 + j % 4, k);
      }
    }
  }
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
