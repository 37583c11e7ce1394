{# Each subgroup owns BLOCK_M queries, and one of SPLITS parts of each step's keys; the parts meet at the end.
   The layout of a cooperative matrix is opaque, so scores pass through shared memory for the softmax, where
   a few threads take each row, in chunks of 8. #}
{% extends "attention_frame.glsl" %}
{% block core %}
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, BLOCK_M, BLOCK_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, BLOCK_K, BLOCK_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, BLOCK_M, BLOCK_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

#define KEY_BLOCKS (KEY_VECTORS * 8 / BLOCK_K)
#define VALUE_BLOCKS {{ value_blocks }}
#define VALUES_BASE (COLUMNS * KEY_ROW)
#define SPLITS {{ splits }}
#define OWN_KEYS (COLUMNS / SPLITS)
#define CHUNKS {{ chunks }}
#define EACH_SCORE [[unroll]] for (int c = 0; c < CHUNKS; c++) [[unroll]] for (int i = 0; i < 8; i++)
#define SCORE_ROW (OWN_KEYS / 4 + 1)

// A row holds its scores, then its weights as halves, and in the end its outputs.
shared uvec4 scores[SPLITS * ROWS * SCORE_ROW];
shared float row_scales[SPLITS * ROWS];
shared vec2 row_totals[SPLITS * ROWS];

// Unlike subgroupBarrier, this does not wait for the loads that are on their way from buffers.
void exchange() {
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

void read_chunk(int row, int chunk, out float values[8]) {
  const int place = row * SCORE_ROW + chunk * 2;
  const vec4 low = uintBitsToFloat(scores[place]), high = uintBitsToFloat(scores[place + 1]);
  values = float[](low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
}
{% endblock %}

{% block attend %}
  const int first_row = int(gl_SubgroupID) * BLOCK_M;
  const int row = first_row + umod(int(gl_SubgroupInvocationID), BLOCK_M);
  const int first_chunk = udiv(int(gl_SubgroupInvocationID), BLOCK_M) * CHUNKS;
  const int query = first_query + umod(row, ROWS), split_start = udiv(first_row, ROWS) * OWN_KEYS;

  MatrixA queries[KEY_BLOCKS];
  [[unroll]] for (int d = 0; d < KEY_BLOCKS; d++) {
    coopMatLoad(queries[d], tile, umod(first_row, ROWS) * KEY_ROW + d * BLOCK_K / 8, KEY_ROW, BY_ROW);
  }
  Sums outputs[VALUE_BLOCKS];
  [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) outputs[d] = Sums(0.0);
  float largest = -INFINITY, sum = 0.0;

  for (int first_key = begin; first_key < end; first_key += KEY_STRIDE) {
    barrier();
    share_key(0);
    share_value(VALUES_BASE);
    barrier();
    if (KEYS > KEY_STRIDE) {
      fetch_key(batch, head, first_key + KEY_STRIDE);
      fetch_value(batch, head, first_key + KEY_STRIDE);
    }

    [[unroll]] for (int j = 0; j < OWN_KEYS / BLOCK_N; j++) {
      Sums products = Sums(0.0);
      [[unroll]] for (int d = 0; d < KEY_BLOCKS; d++) {
        MatrixB keys;
        coopMatLoad(keys, tile, (split_start + j * BLOCK_N) * KEY_ROW + d * BLOCK_K / 8, KEY_ROW, BY_COLUMN);
        products = coopMatMulAdd(queries[d], keys, products);
      }
      coopMatStore(products, scores, first_row * SCORE_ROW + j * BLOCK_N / 4, SCORE_ROW, BY_ROW);
    }
    exchange();

    const int own_key = first_key + split_start + first_chunk * 8;
    float s[CHUNKS][8];
    [[unroll]] for (int c = 0; c < CHUNKS; c++) read_chunk(row, first_chunk + c, s[c]);
    EACH_SCORE s[c][i] = score(s[c][i]);
{% if has_bias %}
    float bias[CHUNKS][8];
{% for c in range(chunks) %}
    load_bias(batch, head, min(query, QUERIES - 1), udiv(min(own_key + {{ c * 8 }}, KEYS - 1), 8), bias[{{ c }}]);
{% endfor %}
    EACH_SCORE s[c][i] = biased(s[c][i], bias[c][i]);
{% endif %}
    // Only the last block of keys, and one on the diagonal or the window's edge, has any to hide.
    if (!is_visible(first_query, first_key + COLUMNS - 1) || first_key < start_of_keys(first_query + ROWS - 1)) {
      EACH_SCORE s[c][i] = is_visible(query, own_key + c * 8 + i) ? s[c][i] : -INFINITY;
    }
    float new_largest = largest;
    EACH_SCORE new_largest = max(new_largest, s[c][i]);
    [[unroll]] for (int distance = BLOCK_M; distance < SUBGROUP; distance *= 2) {
      new_largest = max(new_largest, subgroupShuffleXor(new_largest, distance));
    }
    const float shift = reference(new_largest), rescale = exp(largest - shift);
    largest = new_largest;
    sum *= rescale;
    exchange();
    [[unroll]] for (int c = 0; c < CHUNKS; c++) {
      uvec4 halves;
      [[unroll]] for (int i = 0; i < 4; i++) {
        const float low = exp(s[c][2 * i] - shift), high = exp(s[c][2 * i + 1] - shift);
        sum += low + high;
        halves[i] = pack_halves(low, high);
      }
      scores[row * SCORE_ROW + first_chunk + c] = halves;
    }
    if (first_chunk == 0) row_scales[row] = rescale;
    exchange();

    // A stride of zero repeats the column of row scales.
    Sums scales;
    coopMatLoad(scales, row_scales, first_row, 0, BY_COLUMN);
    [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) outputs[d] *= scales;
    [[unroll]] for (int j = 0; j < OWN_KEYS / BLOCK_K; j++) {
      MatrixA weights;
      coopMatLoad(weights, scores, first_row * SCORE_ROW + j * BLOCK_K / 8, SCORE_ROW, BY_ROW);
      [[unroll]] for (int d = 0; d < VALUE_BLOCKS; d++) {
        MatrixB values;
        coopMatLoad(values, tile, VALUES_BASE + (split_start + j * BLOCK_K) * VALUE_ROW + d * BLOCK_N / 8, VALUE_ROW, BY_ROW);
        outputs[d] = coopMatMulAdd(weights, values, outputs[d]);
      }
    }
  }

  [[unroll]] for (int distance = BLOCK_M; distance < SUBGROUP; distance *= 2) sum += subgroupShuffleXor(sum, distance);
  if (first_chunk == 0) row_totals[row] = vec2(largest, sum);
  barrier();

  // Each split's share of the result.
  float shares[SPLITS], total = 0.0;
  [[unroll]] for (int n = 0; n < SPLITS; n++) largest = max(largest, row_totals[n * ROWS + umod(row, ROWS)].x);
  [[unroll]] for (int n = 0; n < SPLITS; n++) {
    const vec2 totals = row_totals[n * ROWS + umod(row, ROWS)];
    shares[n] = exp(totals.x - reference(largest));
    total += shares[n] * totals.y;
  }
  [[unroll]] for (int n = 0; n < SPLITS; n++) shares[n] *= normalizer(head, total, largest);
  if (KEY_SPLITS > 1 && row < ROWS && first_chunk == 0 && query < QUERIES) {
    const float weight = largest + exact_log(total);
    store(batch, query * KEY_SPLITS + key_split, head, REAL_VALUE_VECTORS, float[](weight, 0, 0, 0, 0, 0, 0, 0));
  }

  // The outputs leave through `scores`, as many blocks at a time as it holds. The splits take turns to store.
{% for blocks in range(value_blocks) | batch(blocks_in_scores) %}
{% for d in blocks %}
  coopMatStore(outputs[{{ d }}], scores, first_row * SCORE_ROW + {{ loop.index0 }} * BLOCK_N / 4, SCORE_ROW, BY_ROW);
{% endfor %}
  barrier();
  [[unroll]] for (int c = 0; c < CHUNKS; c++) {
    const int vector = {{ blocks[0] }} * BLOCK_N / 8 + first_chunk + c;
    const bool has_turn = udiv(first_row, ROWS) == ({{ loop.index0 }} * CHUNKS + c) % SPLITS;
    if (has_turn && query < QUERIES && vector * 8 < VALUE_SIZE) {
      float values[8] = float[](0, 0, 0, 0, 0, 0, 0, 0), part[8];
      [[unroll]] for (int n = 0; n < SPLITS; n++) {
        read_chunk(n * ROWS + umod(row, ROWS), first_chunk + c, part);
        [[unroll]] for (int i = 0; i < 8; i++) values[i] += part[i] * shares[n];
      }
      store(batch, query * KEY_SPLITS + key_split, head, vector, values);
    }
  }
{% if not loop.last %}
  barrier();
{% endif %}
{% endfor %}
{% endblock %}
