{# matvec.glsl for one vector and weights that are codes of 4 or 8 bits, which are never converted to floats.
   A workgroup writes each piece of the vector as integers of three bytes, times a unit. The products of those digits
   and the codes are summed by the dot product of bytes, which is exact. #}
{% extends "kernel.glsl" %}
{% set parts = range(is_scaled | length) %}
{% set products = rows * (parts | length) %}

{% block declarations %}
#define ROWS {{ rows }}
#define LANES {{ lanes }}
#define PRODUCTS {{ products }}
#define SUMS {{ products + is_normed }}
#define DIGITS 3
#define STEP_PIECES (8 / CODE_BITS)  // a step is 16 bytes of a row
#define PIECES (STEPS * STEP_PIECES)
{% include "dot_bytes.glsl" %}

{% include "matvec_exchange.glsl" %}

// A piece's magnitudes add up to this many units, so that its integers fit a mantissa, and their products an int.
const float UNITS_IN_ALL = 4.0e6;
const float LEAST_TOTAL = 1.0e-30;
// Added to an integer, this leaves its signed digits in a float's low bytes: the last plus 64, the others plus 128.
const float DIGIT_BIAS = float(0x800000 + 0x408080);

shared uvec4 digits[STEP_PIECES][DIGITS][STEPS];
shared vec2 units_and_squares[STEP_PIECES][STEPS];

// Of the codes of a piece, as `piece_of` lays them out: in 4 bits, a word's even ones come before its odd ones.
int element_at(int word, int byte) { return CODE_BITS == 4 ? word / 2 * 8 + word % 2 + byte * 2 : word * 4 + byte; }

// A code of 4 bits fills the upper half of its byte, and the unit makes up for that.
uvec4 piece_of(uvec4 codes, int piece) {
  const uvec2 words = piece == 0 ? codes.xy : codes.zw;
  return CODE_BITS == 4 ? uvec4(words.x << 4, words.x, words.y << 4, words.y) & 0xF0F0F0F0u : codes;
}

void share_piece(int batch, int vector, int number) {
  const int step = udiv(number, STEP_PIECES), piece = umod(number, STEP_PIECES);
  float x[PIECE], total = LEAST_TOTAL, squares = 0.0;
{% if is_normed %}
  load_unnormalized(batch, vector, number, x);
  [[unroll]] for (int i = 0; i < PIECE; i++) squares = fma(x[i], x[i], squares);
{% endif %}
  load_vector(batch, vector, number, x);
  [[unroll]] for (int i = 0; i < PIECE; i++) total += abs(x[i]);

  const float per_unit = UNITS_IN_ALL / total;
  uvec4 own[DIGITS] = uvec4[](uvec4(0), uvec4(0), uvec4(0));
  [[unroll]] for (int i = 0; i < PIECE; i++) {
    const int word = i / 4, byte = i % 4;
    const uint biased = floatBitsToUint(fma(x[element_at(word, byte)], per_unit, DIGIT_BIAS));
    [[unroll]] for (int d = 0; d < DIGITS; d++) {
      own[d][word] = bitfieldInsert(own[d][word], biased >> (8 * d), 8 * byte, 8);
    }
  }
  own[DIGITS - 1] += 0x40404040u;
  [[unroll]] for (int d = 0; d < DIGITS; d++) digits[piece][d][step] = own[d] ^ 0x80808080u;

  // No digits stand for an infinity, so it gives NaN, as it does with any code of 0.
  const bool is_finite = floatBitsToUint(total) < 0x7F800000u;
  const float unit = total * (1.0 / (UNITS_IN_ALL * float(1 << (8 - CODE_BITS))));
  units_and_squares[piece][step] = vec2(uintBitsToFloat(is_finite ? floatBitsToUint(unit) : 0x7FC00000u), squares);
}

// Threads past an edge repeat the last step or row.
void fetch(int batch, int first_row, int wanted, out uvec4 codes[PRODUCTS], out float scales[PRODUCTS]) {
  const int step = min(wanted, STEPS - 1);
  float scale[1];
{% for part in parts %}
  [[unroll]] for (int i = 0; i < ROWS; i++) {
    const int row = min(first_row + i, N - 1);
    codes[{{ part }} * ROWS + i] = load_codes{{ part }}(batch, row, step);
    {{ "load_scale%d(batch, row, step, scale);" % part if is_scaled[part] else "scale[0] = 1.0;" }}
    scales[{{ part }} * ROWS + i] = scale[0];
  }
{% endfor %}
}

void accumulate(int step, uvec4 codes[PRODUCTS], float scales[PRODUCTS], inout float sums[SUMS]) {
  [[unroll]] for (int i = 0; i < PRODUCTS; i++) {
    float unscaled = 0.0;
    [[unroll]] for (int piece = 0; piece < STEP_PIECES; piece++) {
      const uvec4 bytes = piece_of(codes[i], piece);
      int units = 0;
      [[unroll]] for (int d = DIGITS - 1; d >= 0; d--) {
        units <<= 8;
        [[unroll]] for (int word = 0; word < 4; word++) units += dot_bytes(bytes[word], digits[piece][d][step][word]);
      }
      unscaled = fma(float(units), units_and_squares[piece][step].x, unscaled);
    }
    sums[i] = fma(unscaled, scales[i], sums[i]);
  }
{% if is_normed %}
  [[unroll]] for (int piece = 0; piece < STEP_PIECES; piece++) sums[PRODUCTS] += units_and_squares[piece][step].y;
{% endif %}
}
{% endblock %}

{% block main %}
  const int lane = umod(thread, LANES), row_blocks = ceil_div(N, THREADS / LANES * ROWS);
  const int vector = umod(group, M), batch = udiv(group, M * row_blocks);
  const int first_row = (umod(udiv(group, M), row_blocks) * (THREADS / LANES) + udiv(thread, LANES)) * ROWS;

  // The weights of two rounds are on their way while the vector is split.
  uvec4 codes[PRODUCTS], next_codes[PRODUCTS];
  float scales[PRODUCTS], next_scales[PRODUCTS], sums[SUMS];
  fetch(batch, first_row, lane, codes, scales);
  if (LANES < STEPS) fetch(batch, first_row, LANES + lane, next_codes, next_scales);
  for (int first = 0; first < PIECES; first += THREADS) {
    if (PIECES % THREADS == 0 || first + thread < PIECES) share_piece(batch, vector, first + thread);
  }
  barrier();
  [[unroll]] for (int i = 0; i < SUMS; i++) sums[i] = 0.0;
  [[dont_unroll]] for (int first = 0; first < STEPS; first += LANES) {
    if (STEPS % LANES == 0 || first + lane < STEPS) accumulate(first + lane, codes, scales, sums);
    if (LANES >= STEPS) break;
    codes = next_codes;
    scales = next_scales;
    if (first + 2 * LANES < STEPS) fetch(batch, first_row, first + 2 * LANES + lane, next_codes, next_scales);
  }
  sum_lanes(sums);
  if (lane != 0 || first_row >= N) return;

  const float scale = {{ "inversesqrt(sums[PRODUCTS] / float(PIECES * PIECE) + EPSILON)" if is_normed else "1.0" }};
  float results[{{ parts | length }}][ROWS];
  [[unroll]] for (int i = 0; i < PRODUCTS; i++) results[i / ROWS][i % ROWS] = sums[i] * scale;
  store(batch, vector, udiv(first_row, ROWS){% for part in parts %}, results[{{ part }}]{% endfor %});
{% endblock %}
