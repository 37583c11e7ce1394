// The deviation of each row of A, from sums that the threads keep of the halves that they load.
#define NEIGHBOURS min(STEP_VECTORS, SUBGROUP)
#define ROW_PARTS (STEP_VECTORS / NEIGHBOURS)

vec2 moments[LOADS_A];  // of the elements, and of their squares
shared vec2 row_moments[TILE_M][ROW_PARTS];

void clear_moments() {
  [[unroll]] for (int i = 0; i < LOADS_A; i++) moments[i] = vec2(0.0);
}

void add_moments(int load, uvec4 halves) {
  [[unroll]] for (int i = 0; i < 4; i++) {
    const vec2 pair = unpackHalf2x16(halves[i]);
    moments[load].x += pair.x + pair.y;
    moments[load].y = fma(pair.y, pair.y, fma(pair.x, pair.x, moments[load].y));
  }
}

void share_moments() {
  const int k = umod(thread, STEP_VECTORS);
  [[unroll]] for (int i = 0; i < LOADS_A; i++) {
    [[unroll]] for (int distance = 1; distance < NEIGHBOURS; distance *= 2) {
      moments[i] += subgroupShuffleXor(moments[i], distance);
    }
    const int m = udiv(thread, STEP_VECTORS) + i * LOAD_ROWS;
    if (umod(k, NEIGHBOURS) == 0 && m < TILE_M) row_moments[m][udiv(k, NEIGHBOURS)] = moments[i];
  }
}

float row_scale(int row) {
  vec2 means = vec2(0.0);
  [[unroll]] for (int part = 0; part < ROW_PARTS; part++) means += row_moments[row][part] / float(K_VECTORS * 8);
  const float variance = means.y - means.x * means.x;
  // Within the rounding of half, such a row is constant, and its products are nothing but the weights' rounding.
  return variance < means.y * exp2(-20.0) ? 0.0 : inversesqrt(variance + EPSILON);
}
