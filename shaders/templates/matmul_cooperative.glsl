{# The core for matrix units: a worker is a subgroup, and operands are halves. #}
{% extends "matmul_frame.glsl" %}
{% block core %}
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>

#define worker_n umod(int(gl_SubgroupID), GRID_N)
#define worker_m umod(udiv(int(gl_SubgroupID), GRID_N), GRID_M)
#define worker_slice udiv(int(gl_SubgroupID), GRID_M * GRID_N)

Sums sums[BLOCKS_M][BLOCKS_N];

// One vector of padding spreads the rows over the memory banks.
#define ROW (STEP_VECTORS + 1)
int row_start(int row) { return row * ROW; }

void clear() {
  [[unroll]] for (int i = 0; i < BLOCKS_M; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) sums[i][j] = Sums(0.0);
  }
}

void multiply() {
  [[unroll]] for (int round = 0; round < STEP_VECTORS * 8 / BLOCK_K / SLICES; round++) {
    const int k = (round * SLICES + worker_slice) * (BLOCK_K / 8);
    MatrixB b[BLOCKS_N];
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) {
      const int row = TILE_M + (j * GRID_N + worker_n) * BLOCK_N;
      coopMatLoad(b[j], tile, row_start(row) + k, ROW, gl_CooperativeMatrixLayoutColumnMajor);
    }
    [[unroll]] for (int i = 0; i < BLOCKS_M; i++) {
      MatrixA a;
      coopMatLoad(a, tile, row_start((i * GRID_M + worker_m) * BLOCK_M) + k, ROW, gl_CooperativeMatrixLayoutRowMajor);
      [[unroll]] for (int j = 0; j < BLOCKS_N; j++) sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
    }
  }
}

void stage_results(int pass) {
  [[unroll]] for (int i = 0; i < PASS_BLOCKS; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) {
      const int place = result_at(worker_slice, (i * GRID_M + worker_m) * BLOCK_M, (j * GRID_N + worker_n) * BLOCK_N);
      coopMatStore(sums[pass * PASS_BLOCKS + i][j], tile, place, RESULT_ROW, gl_CooperativeMatrixLayoutRowMajor);
    }
  }
}
{% endblock %}
