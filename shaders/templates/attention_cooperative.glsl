{# Each subgroup owns BLOCK queries. The layout of a cooperative matrix is opaque, so scores pass through
   shared memory for the softmax, where LANES threads take each row. #}
{% extends "attention_frame.glsl" %}
{% block core %}
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, BLOCK, BLOCK, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, BLOCK, BLOCK, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK, BLOCK, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

#define KEY_BLOCKS (KEY_VECTORS * 8 / BLOCK)
#define VALUE_BLOCKS (VALUE_VECTORS * 8 / BLOCK)
#define VALUES_BASE (COLUMNS * KEY_ROW)
#define LANES (SUBGROUP / BLOCK)
#define CHUNKS (COLUMNS / 8 / LANES)
#define SCORE_ROW (COLUMNS / 4 + 1)
#define WEIGHT_ROW (COLUMNS / 8 + 1)

shared vec4 scores[ROWS * SCORE_ROW];
shared uvec4 weights[ROWS * WEIGHT_ROW];
shared float row_scales[ROWS];

void read_chunk(int row, int chunk, out float values[8]) {
  const vec4 low = scores[row * SCORE_ROW + chunk * 2], high = scores[row * SCORE_ROW + chunk * 2 + 1];
  values = float[](low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
}
{% endblock %}

{% block attend %}
  const int first_row = int(gl_SubgroupID) * BLOCK;
  const int row = first_row + umod(int(gl_SubgroupInvocationID), BLOCK);
  const int first_chunk = udiv(int(gl_SubgroupInvocationID), BLOCK) * CHUNKS;
  const int query = first_query + row;

  MatrixA queries[KEY_BLOCKS];
  [[unroll]] for (int d = 0; d < KEY_BLOCKS; d++) {
    coopMatLoad(queries[d], tile, first_row * KEY_ROW + d * BLOCK / 8, KEY_ROW, BY_ROW);
  }
  Sums outputs[VALUE_BLOCKS];
  [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) outputs[d] = Sums(0.0);
  float largest = -INFINITY, sum = 0.0;

  for (int first_key = 0; first_key < end; first_key += COLUMNS) {
    barrier();
    share_key(0);
    share_value(VALUES_BASE);
    barrier();
    if (first_key + COLUMNS < end) {
      fetch_key(batch, head, first_key + COLUMNS);
      fetch_value(batch, head, first_key + COLUMNS);
    }

    [[unroll]] for (int j = 0; j < COLUMNS / BLOCK; j++) {
      Sums products = Sums(0.0);
      [[unroll]] for (int d = 0; d < KEY_BLOCKS; d++) {
        MatrixB keys;
        coopMatLoad(keys, tile, j * BLOCK * KEY_ROW + d * BLOCK / 8, KEY_ROW, BY_COLUMN);
        products = coopMatMulAdd(queries[d], keys, products);
      }
      coopMatStore(products, scores, first_row * SCORE_ROW + j * BLOCK / 4, SCORE_ROW, BY_ROW);
    }
    subgroupBarrier();

    float s[CHUNKS][8], new_largest = largest;
    [[unroll]] for (int c = 0; c < CHUNKS; c++) {
      const int key = first_key + (first_chunk + c) * 8;
      read_chunk(row, first_chunk + c, s[c]);
      [[unroll]] for (int i = 0; i < 8; i++) s[c][i] *= SCALE;
{% if has_bias %}
      float bias[8];
      load_bias(batch, head, min(query, QUERIES - 1), udiv(min(key, KEYS - 1), 8), bias);
      [[unroll]] for (int i = 0; i < 8; i++) s[c][i] += bias[i];
{% endif %}
      // Only the last block of keys, and one on the diagonal, has any to hide.
      if (!is_visible(first_query, first_key + COLUMNS - 1)) {
        [[unroll]] for (int i = 0; i < 8; i++) s[c][i] = is_visible(query, key + i) ? s[c][i] : -INFINITY;
      }
      [[unroll]] for (int i = 0; i < 8; i++) new_largest = max(new_largest, s[c][i]);
    }
    [[unroll]] for (int distance = BLOCK; distance < SUBGROUP; distance *= 2) {
      new_largest = max(new_largest, subgroupShuffleXor(new_largest, distance));
    }
    const float shift = reference(new_largest), rescale = exp(largest - shift);
    largest = new_largest;
    sum *= rescale;
    [[unroll]] for (int c = 0; c < CHUNKS; c++) {
      uvec4 halves;
      [[unroll]] for (int i = 0; i < 4; i++) {
        const float low = exp(s[c][2 * i] - shift), high = exp(s[c][2 * i + 1] - shift);
        sum += low + high;
        halves[i] = pack_halves(low, high);
      }
      weights[row * WEIGHT_ROW + first_chunk + c] = halves;
    }
    if (first_chunk == 0) row_scales[row] = rescale;
    subgroupBarrier();

    // A stride of zero repeats the column of row scales.
    Sums scales;
    coopMatLoad(scales, row_scales, first_row, 0, BY_COLUMN);
    [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) outputs[d] *= scales;
    [[unroll]] for (int j = 0; j < COLUMNS / BLOCK; j++) {
      MatrixA block_weights;
      coopMatLoad(block_weights, weights, first_row * WEIGHT_ROW + j * BLOCK / 8, WEIGHT_ROW, BY_ROW);
      [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) {
        MatrixB values;
        coopMatLoad(values, tile, VALUES_BASE + j * BLOCK * VALUE_ROW + d * BLOCK / 8, VALUE_ROW, BY_ROW);
        outputs[d] = coopMatMulAdd(block_weights, values, outputs[d]);
      }
    }
  }

  [[unroll]] for (int distance = BLOCK; distance < SUBGROUP; distance *= 2) sum += subgroupShuffleXor(sum, distance);
  [[unroll]] for (int first_block = 0; first_block < VALUE_BLOCKS; first_block += COLUMNS / BLOCK) {
    subgroupBarrier();
    [[unroll]] for (int d = first_block; d < min(first_block + COLUMNS / BLOCK, VALUE_BLOCKS); d++) {
      coopMatStore(outputs[d], scores, first_row * SCORE_ROW + (d - first_block) * BLOCK / 4, SCORE_ROW, BY_ROW);
    }
    subgroupBarrier();
    [[unroll]] for (int c = 0; c < CHUNKS; c++) {
      const int vector = first_block * BLOCK / 8 + first_chunk + c;
      if (query >= QUERIES || vector * 8 >= VALUE_SIZE) continue;
      float values[8];
      read_chunk(row, first_chunk + c, values);
      [[unroll]] for (int i = 0; i < 8; i++) values[i] *= normalizer(sum);
      store(batch, query, head, vector, values);
    }
  }
{% endblock %}
