{# The core for every device: a worker is a thread, with 4 x 4 blocks of single-precision sums. It holds a vector
   of each of its rows, and of HELD_COLUMNS of its columns at a time. #}
{% extends "matmul_frame.glsl" %}
{% block core %}
// Four neighbours form a square. NVIDIA reads shared memory twice as fast when such threads pair up on each address.
#define worker_n (umod(udiv(thread, 4), GRID_N / 2) * 2 + umod(thread, 2))
#define worker_m (umod(udiv(thread, 2 * GRID_N), GRID_M / 2) * 2 + umod(udiv(thread, 2), 2))
#define worker_slice udiv(thread, GRID_M * GRID_N)

{% block product %}
// Back and forth, so that each product shares an operand with the one before, which NVIDIA then need not read again.
// With the padded loads of a convolution, that is slower.
#define ROW_AT(turn, column) {{ "turn" if is_padded else "(column % 2 == 0 ? turn : BLOCKS_M * 4 - 1 - turn)" }}

Sum add_words(Sum sum, uint a, uint b) { return fma(uintBitsToFloat(a), uintBitsToFloat(b), sum); }
{% endblock %}

Sum4 sums[BLOCKS_M * 4][BLOCKS_N];

// Neighbouring threads read rows that are four apart, so every fourth row is padded.
int row_start(int row) { return row * STEP_VECTORS + udiv(row, 4); }

uvec4 operand(int block, int row, int k) { return tile[block * row_start(4) + row * STEP_VECTORS + k]; }

#define EACH_SUM [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) [[unroll]] for (int j = 0; j < BLOCKS_N * 4; j++)

{% if has_short_sums is defined %}
// Those of one step. They join `sums` only as the next begins, while its operands are being read.
ShortSum short_sums[BLOCKS_M * 4][BLOCKS_N * 4];
#define running_sum(i, j) short_sums[i][j]

void gather_sums() {
  EACH_SUM sums[i][j / 4][j % 4] = add_short_sum(sums[i][j / 4][j % 4], short_sums[i][j]);
  EACH_SUM short_sums[i][j] = ShortSum(0);
}
{% else %}
#define running_sum(i, j) sums[i][j / 4][j % 4]

void gather_sums() {}
{% endif %}

void clear() {
  [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) sums[i][j] = Sum4(0);
  }
{% if has_short_sums is defined %}
  EACH_SUM short_sums[i][j] = ShortSum(0);
{% endif %}
}

void multiply() {
  gather_sums();
  [[unroll]] for (int round = 0; round < STEP_VECTORS / SLICES; round++) {
    const int k = round * SLICES + worker_slice;
    uvec4 a[BLOCKS_M * 4], b[HELD_COLUMNS];
    [[unroll]] for (int i = 0; i < BLOCKS_M * 4; i++) a[i] = operand(i / 4 * GRID_M + worker_m, i % 4, k);
    [[unroll]] for (int part = 0; part < BLOCKS_N * 4 / HELD_COLUMNS; part++) {
      [[unroll]] for (int column = 0; column < HELD_COLUMNS; column++) {
        const int j = part * HELD_COLUMNS + column;
        b[column] = operand(TILE_M / 4 + j / 4 * GRID_N + worker_n, j % 4, k);
      }
{% block products %}
      [[unroll]] for (int word = 0; word < 4; word++) {
        [[unroll]] for (int column = 0; column < HELD_COLUMNS; column++) {
          const int j = part * HELD_COLUMNS + column;
          [[unroll]] for (int turn = 0; turn < BLOCKS_M * 4; turn++) {
            const int i = ROW_AT(turn, column);
            running_sum(i, j) = add_words(running_sum(i, j), WORD(a, i, word, RUN_A), WORD(b, column, word, RUN_B));
          }
        }
      }
{% endblock %}
    }
  }
}

void stage_results(int pass) {
  if (pass == 0) gather_sums();
  [[unroll]] for (int i = 0; i < PASS_BLOCKS * 4; i++) {
    [[unroll]] for (int j = 0; j < BLOCKS_N; j++) {
      const int place = result_at(worker_slice, (i / 4 * GRID_M + worker_m) * 4 + i % 4, (j * GRID_N + worker_n) * 4);
      tile[place] = sums_to_bits(sums[pass * PASS_BLOCKS * 4 + i][j]);
    }
  }
}
{% endblock %}
