{# The core for every device: a worker is a thread, with 4 x 4 blocks of single-precision sums. #}
{% extends "matmul_frame.glsl" %}
{% block core %}
#define worker_n umod(thread, GRID_N)
#define worker_m umod(udiv(thread, GRID_N), GRID_M)
#define worker_slice udiv(thread, GRID_M * GRID_N)

// Swapping neighbours puts the two factors of each product in different register banks.
#define B_ORDER yxwz

vec4 sums[BLOCKS_M * 4][BLOCKS_N];

// Neighbouring threads read rows that are four apart, so every fourth row is padded.
int row_start(int row) { return row * STEP_VECTORS + udiv(row, 4); }

vec4 operand(int block, int row, int k) { return uintBitsToFloat(tile[block * row_start(4) + row * STEP_VECTORS + k]); }

void clear() {
  [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) sums[i][j] = vec4(0.0);
  }
}

void multiply() {
  [[unroll]] for (int round = 0; round < STEP_VECTORS / SLICES; round++) {
    const int k = round * SLICES + worker_slice;
    vec4 a[BLOCKS_M * 4];
    [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) a[i] = operand(i / 4 * GRID_M + worker_m, i % 4, k);
    [[unroll]] for (int j = 0; j < BLOCKS_N * 4; j++) {
      const vec4 b = operand(TILE_M / 4 + j / 4 * GRID_N + worker_n, j % 4, k).B_ORDER;
      [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {
        const float sum = sums[i][j / 4][j % 4];
        sums[i][j / 4][j % 4] = fma(a[i].w, b.w, fma(a[i].z, b.z, fma(a[i].y, b.y, fma(a[i].x, b.x, sum))));
      }
    }
  }
}

void stage_results(int pass) {
  [[unroll]] for (int i = 0; i < PASS_BLOCKS * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) {
      const int place = result_at(worker_slice, (i / 4 * GRID_M + worker_m) * 4 + i % 4, (j * GRID_N + worker_n) * 4);
      tile[place] = floatBitsToUint(sums[pass * PASS_BLOCKS * 4 + i][j]);
    }
  }
}
{% endblock %}
