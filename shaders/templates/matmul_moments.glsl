// The deviation of each row of A, from sums that the threads keep of the halves that they load.
// A mean above the deviation would drown it, in these sums and in the products. A tile that turns out to have such a
// row is multiplied once more, with that mean taken out first.
#define NEIGHBOURS min(STEP_VECTORS, SUBGROUP)
#define ROW_PARTS (STEP_VECTORS / NEIGHBOURS)
vec2 moments[LOADS_A];  // of the elements, and of their squares
bool is_centring = false;
shared vec2 row_moments[TILE_M][ROW_PARTS];
shared float row_scales[TILE_M], row_centres[TILE_M];
shared bool needs_centring;

void clear_moments() {
  [[unroll]] for (int i = 0; i < LOADS_A; i++) moments[i] = vec2(0.0);
}

uvec4 centred(uvec4 halves, int row) {
  [[unroll]] for (int i = 0; i < 4; i++) {
    const vec2 pair = unpackHalf2x16(halves[i]) - row_centres[min(row, TILE_M - 1)];
    halves[i] = pack_halves(pair.x, pair.y);
  }
  return halves;
}

void add_moments(int load, uvec4 halves) {
  [[unroll]] for (int i = 0; i < 4; i++) {
    const vec2 pair = unpackHalf2x16(halves[i]);
    moments[load].x += pair.x + pair.y;
    moments[load].y = fma(pair.y, pair.y, fma(pair.x, pair.x, moments[load].y));
  }
}

// Fills row_scales, and sets needs_centring if the products cannot be trusted.
void settle_moments() {
  const int k = umod(thread, STEP_VECTORS);
  [[unroll]] for (int i = 0; i < LOADS_A; i++) {
    [[unroll]] for (int distance = 1; distance < NEIGHBOURS; distance *= 2) {
      moments[i] += subgroupShuffleXor(moments[i], distance);
    }
    const int m = row_of(i, RUN_A);
    if (umod(k, NEIGHBOURS) == 0 && m < TILE_M) row_moments[m][udiv(k, NEIGHBOURS)] = moments[i];
  }
  barrier();
  for (int row = thread; row < TILE_M; row += THREADS) {
    vec2 means = vec2(0.0);
    [[unroll]] for (int part = 0; part < ROW_PARTS; part++) means += row_moments[row][part] / float(K_VECTORS * 8);
    const float variance = means.y - means.x * means.x;
    const bool is_off_centre = means.x * means.x > variance;
    row_scales[row] = inversesqrt(variance + EPSILON);
    // No element is nearer to the mean than the nearest half, so what is left of the mean is within the deviation.
    row_centres[row] = is_off_centre ? round_to_half(means.x) : 0.0;
    if (is_off_centre) needs_centring = true;
  }
  barrier();
}
