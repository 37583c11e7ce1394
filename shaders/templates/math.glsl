// Scalar helpers. Drivers differ on special values and promise little precision, so `exact_` functions
// rebuild PyTorch's behaviour from the few operations that Vulkan does specify well.
#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)
#define PI 3.14159265359
#define HIDDEN_ZERO uint(first_group >> 31)  // which no compiler can fold

int udiv(int a, int b) { return int(uint(a) / uint(b)); }
int umod(int a, int b) { return int(uint(a) % uint(b)); }
int ceil_div(int a, int b) { return udiv(a + b - 1, b); }
int floor_div(int a, int b) { return a < 0 ? -ceil_div(-a, b) : udiv(a, b); }

bool is_less(int a, int b) { return a < b; }
bool is_less(uint a, uint b) { return a < b; }

ivec3 texel_at(int number, int side) { return ivec3(umod(number, side), umod(udiv(number, side), side), udiv(number, side * side)); }

bool sign_bit(float x) { return floatBitsToInt(x) < 0; }
float with_sign(float magnitude, float of) { return sign_bit(of) ? -magnitude : magnitude; }

{% if target.rounds_half_to_even %}
uint pack_halves(float low, float high) { return packHalf2x16(vec2(low, high)); }
{% else %}
uint half_bits(float x) {
  const uint bits = floatBitsToUint(x), magnitude = bits & 0x7FFFFFFFu;
  const uint normal = (magnitude - 0x38000000u + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  const uint subnormal = uint(roundEven(abs(x) * 16777216.0));
  const uint rounded = magnitude < 0x38800000u ? subnormal : min(normal, 0x7C00u);
  return (magnitude > 0x7F800000u ? 0x7E00u : rounded) | ((bits >> 16) & 0x8000u);
}
uint pack_halves(float low, float high) { return half_bits(low) | (half_bits(high) << 16); }
{% endif %}

// Element `part` of a word of signed `bits`-bit codes.
float code_to_float(uint word, int part, int bits) {
{% if target.traits.converts_slowly and "special_floats" in features %}
  // It is set into the mantissa of a power of two, which is then taken away. That is several times faster than
  // converting, but without the request for special values NVIDIA regroups a sum of these, despite `precise`.
  // The bits above each half of the word are set once, so that one mask picks both the code and the exponent.
  const int at = part * bits % 16;
  const uint signs = 0xFFFFFFFFu / ((1u << bits) - 1u) << (bits - 1), exponent = uint(150 - at) << 23;
  const uint codes = bitfieldExtract(word ^ signs, part * bits - at, 16) + (HIDDEN_ZERO - 0x10000u);
  const uint origin = exponent | 1u << (at + bits - 1), mask = exponent | ((1u << bits) - 1u) << at;
  precise float value = uintBitsToFloat(codes & mask) - uintBitsToFloat(origin);
  return value;
{% else %}
  return float(bitfieldExtract(int(word), part * bits, bits));
{% endif %}
}

float round_to_half(float x) {
  // NVIDIA drops a conversion to half and back, unless a zero that it cannot see comes between them.
  precise float rounded = unpackHalf2x16(pack_halves(x, 0.0) ^ HIDDEN_ZERO).x;
  return rounded;
}

float round_to_bfloat(float x) {
  const uint bits = floatBitsToUint(x);
  return isnan(x) ? NAN : uintBitsToFloat((bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
}

// Rounded as a CPU rounds it. Halves of 12 bits multiply exactly, which gives the quotient's exact remainder.
float exact_div(float a, float b) {
  precise float q = a / b;
  const vec2 high = uintBitsToFloat(floatBitsToUint(vec2(q, b)) & 0xFFFFF000u);
  precise vec2 low = vec2(q, b) - high;
  precise float rest = a - high.x * high.y - high.x * low.y - low.x * high.y - low.x * low.y, better = q + rest / b;
  return isnan(better) || isinf(better) ? q : better;
}

float exact_exp(float x) { return isnan(x) ? x : x > 88.72284 ? INFINITY : x < -104.0 ? 0.0 : exp(x); }

float sigmoid(float x) {
  const float tail = exp(-min(abs(x), 104.0));
  return isnan(x) ? x : (x < 0.0 ? tail : 1.0) / (1.0 + tail);
}

float exact_expm1(float x) {
  const float series = x + x * x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x / 5040)))));
  return abs(x) < 0.3 ? series : exact_exp(x) - 1.0;
}

// 2 * atanh(s), which is log((1 + s) / (1 - s)), for |s| up to 0.2.
float log_ratio(float s) {
  const float s2 = s * s;
  return 2.0 * (s + s * s2 * (1.0 / 3 + s2 * (1.0 / 5 + s2 * (1.0 / 7 + s2 / 9))));
}

float exact_log(float x) {
  if (isnan(x) || x < 0.0) return NAN;
  if (x == 0.0) return -INFINITY;
  if (isinf(x)) return x;
  return x > 0.7 && x < 1.4 ? log_ratio((x - 1.0) / (x + 1.0)) : log(x);
}

float exact_log1p(float x) { return x > -0.3 && x < 0.4 ? log_ratio(x / (x + 2.0)) : exact_log(1.0 + x); }

float exact_pow(float x, float y) {
  if (y == 0.0 || x == 1.0 || (x == -1.0 && isinf(y))) return 1.0;
  if (isnan(x) || isnan(y) || (x < 0.0 && !isinf(x) && y != floor(y))) return NAN;
  float magnitude = 1.0;
  if (y == floor(y) && abs(y) <= 64.0) {
    // Squaring keeps small integer powers exact.
    float square = abs(x);
    [[unroll]] for (int bit = 0; bit < 7; bit++, square *= square) {
      if (((int(abs(y)) >> bit) & 1) != 0) magnitude *= square;
    }
    magnitude = y < 0.0 ? 1.0 / magnitude : magnitude;
  } else {
    magnitude = exact_exp(y * exact_log(abs(x)));
  }
  const bool is_odd = y == floor(y) && y * 0.5 != floor(y * 0.5);
  return is_odd ? with_sign(magnitude, x) : magnitude;
}

{% for type in ["int", "uint"] %}
{{ type }} integer_pow({{ type }} base, {{ type }} exponent) {
{% if type == "int" %}
  if (exponent < 0) return abs(base) != 1 ? 0 : (exponent & 1) == 0 ? 1 : base;
{% endif %}
  {{ type }} result = {{ type }}(1);
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) result *= base;
  }
  return result;
}
{% endfor %}

{% for type in ["float"] + (["double"] if "float64" in features else []) %}
// Long division: every subtraction is exact, however large the quotient.
{{ type }} exact_fmod({{ type }} x, {{ type }} y) {
  if (isnan(x) || isinf(x) || isnan(y) || y == 0.0) return {{ type }}(NAN);
  precise {{ type }} rest = abs(x), multiple = abs(y);
  while (multiple <= rest * 0.5) multiple *= 2.0;
  for (; multiple >= abs(y) && !isinf(multiple); multiple *= 0.5) {
    if (rest >= multiple) rest -= multiple;
  }
  return x < 0.0 ? -rest : rest;
}
{% endfor %}

// Sine and cosine. Pi / 2 is subtracted in pieces so short that each product is exact.
vec2 sin_cos(float x) {
  if (isnan(x) || isinf(x)) return vec2(NAN);
  precise float turns = roundEven(x * (2.0 / PI)), r = x;
  const float coarse = trunc(turns / 4096.0) * 4096.0;
  const float pieces[4] = float[](1.5703125, 4.837512969970703e-4, 7.549533620476723e-8, 2.563344068257089e-12);
  [[unroll]] for (int i = 0; i < 4; i++) r = (r - coarse * pieces[i]) - (turns - coarse) * pieces[i];
  // Beyond 2^24 turns the pieces no longer suffice, and neighbouring floats are whole radians apart.
  r = clamp(r, -PI, PI);
  const float extra = roundEven(r * (2.0 / PI));
  r -= extra * (PI / 2);
  const float r2 = r * r;
  const float s = r - r * r2 * (1.0 / 6 - r2 * (1.0 / 120 - r2 * (1.0 / 5040 - r2 / 362880)));
  const float c = 1.0 - r2 * (0.5 - r2 * (1.0 / 24 - r2 * (1.0 / 720 - r2 * (1.0 / 40320 - r2 / 3628800))));
  const int quadrant = (int(turns - coarse) + int(extra)) & 3;
  return quadrant == 0 ? vec2(s, c) : quadrant == 1 ? vec2(c, -s) : quadrant == 2 ? vec2(-s, -c) : vec2(-c, s);
}

float exact_sin(float x) { return sin_cos(x).x; }
float exact_cos(float x) { return sin_cos(x).y; }
float exact_tan(float x) { return sin_cos(x).x / sin_cos(x).y; }

float exact_atan2(float y, float x) {
  if (isnan(x) || isnan(y)) return NAN;
  const float small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
  const float ratio = large == 0.0 ? 0.0 : small == large ? 1.0 : isinf(large) ? 0.0 : small / large;
  const bool is_steep = ratio > 0.41421356;
  const float t = is_steep ? (ratio - 1.0) / (ratio + 1.0) : ratio;
  float series = 0.0;
  [[unroll]] for (int n = 17; n > 0; n -= 2) series = 1.0 / n - t * t * series;
  float angle = t * series + (is_steep ? PI / 4 : 0.0);
  if (abs(y) > abs(x)) angle = PI / 2 - angle;
  return with_sign(sign_bit(x) ? PI - angle : angle, y);
}

float exact_atan(float x) { return exact_atan2(x, 1.0); }
float exact_asin(float x) { return abs(x) > 1.0 ? NAN : exact_atan2(x, sqrt((1.0 - x) * (1.0 + x))); }
float exact_acos(float x) { return abs(x) > 1.0 ? NAN : exact_atan2(sqrt((1.0 - x) * (1.0 + x)), x); }

float exact_tanh(float x) {
  const float e = exact_expm1(-2.0 * abs(x));
  return with_sign(-e / (e + 2.0), x);
}

float exact_cosh(float x) {
  const float root = exact_exp(0.5 * abs(x));
  precise float large = 0.5 * root * root;
  return large + 0.25 / large;
}

float exact_sinh(float x) { return exact_tanh(x) * exact_cosh(x); }

float exact_asinh(float x) {
  const float a = abs(x);
  return with_sign(a > 1e4 ? exact_log(a) + 0.69314718 : exact_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a))), x);
}

float exact_acosh(float x) {
  const float t = x - 1.0;
  return x < 1.0 ? NAN : x > 1e4 ? exact_log(x) + 0.69314718 : exact_log1p(t + sqrt(t * (t + 2.0)));
}

float exact_atanh(float x) { return 0.5 * (exact_log1p(x) - exact_log1p(-x)); }

// A fit of log(erfc(z) * exp(z * z) / t), with t = 1 / (1 + z / 2); its relative error is below 2e-7.
float exact_erfc(float x) {
  const float z = min(abs(x), 11.0), t = 1.0 / (1.0 + 0.5 * z);
  const float fit[10] = float[](
      0.152169358, -0.720150423, 1.248975900, -0.818534170, 0.020356104,
      -0.051868266, 0.052536162, 0.382923614, 0.999060540, -1.265468765);
  float exponent = fit[0];
  [[unroll]] for (int i = 1; i < 10; i++) exponent = exponent * t + fit[i];
  const float tail = t * exp(exponent - z * z);
  return isnan(x) ? x : x < 0.0 ? 2.0 - tail : tail;
}

float exact_erf(float x) {
  const float x2 = x * x;
  const float series = 1.0 - x2 * (1.0 / 3 - x2 * (1.0 / 10 - x2 * (1.0 / 42 - x2 * (1.0 / 216 - x2 / 1320))));
  return abs(x) < 0.5 ? 1.12837916710 * x * series : with_sign(1.0 - exact_erfc(abs(x)), x);
}

// Writes part of a word on a device with no narrow stores. Other threads may be writing the rest of it.
#define STORE_BITS(words, index, width, bits) ( \
    atomicAnd(words[udiv(index, 32 / width)], ~(((1u << width) - 1u) << (umod(index, 32 / width) * width))), \
    atomicOr(words[udiv(index, 32 / width)], (bits) << (umod(index, 32 / width) * width)))
