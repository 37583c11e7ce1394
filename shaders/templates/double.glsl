// Double precision: the exponential and logarithm, which GLSL lacks, and rounding.
// ln 2 in two parts, the first so short that its product with any exponent is exact.
#define LN2_HIGH 0.693145751953125lf
#define LN2_LOW 1.4286068203094173e-06lf

double power_of_two(int exponent) { return packDouble2x32(uvec2(0u, uint(exponent + 1023) << 20)); }

// Without AVX-512, lavapipe leaves a double above 2^24 unrounded, so the fraction's bits are cleared here.
double exact_trunc(double x) {
  const uvec2 bits = unpackDouble2x32(x);
  const int fraction_bits = 1075 - int(bitfieldExtract(bits.y, 20, 11));
  if (fraction_bits <= 0) return x;
  if (fraction_bits > 52) return packDouble2x32(uvec2(0u, bits.y & 0x80000000u));
  if (fraction_bits < 32) return packDouble2x32(uvec2(bits.x & ~0u << fraction_bits, bits.y));
  return packDouble2x32(uvec2(0u, bits.y & ~0u << (fraction_bits - 32)));
}

double exact_floor(double x) { return exact_trunc(x) > x ? exact_trunc(x) - 1.0lf : exact_trunc(x); }
double exact_ceil(double x) { return exact_trunc(x) < x ? exact_trunc(x) + 1.0lf : exact_trunc(x); }

double exact_round(double x) {
  const double whole = exact_trunc(x), fraction = abs(x - whole);
  const bool is_odd = exact_trunc(whole * 0.5lf) != whole * 0.5lf;
  return fraction > 0.5lf || (fraction == 0.5lf && is_odd) ? whole + sign(x) : whole;
}

double exact_exp(double x) {
  if (isnan(x)) return x;
  const double bounded = clamp(x, -800.0lf, 800.0lf), twos = roundEven(bounded * 1.4426950408889634lf);
  precise double rest = fma(-twos, LN2_LOW, fma(-twos, LN2_HIGH, bounded)), series = 1.0lf;
{% for n in range(13, 0, -1) %}
  series = fma(series * rest, {{ 1 / n }}lf, 1.0lf);
{% endfor %}
  // Two factors reach past both ends of the range, where the result overflows or vanishes as it should.
  const int first = int(twos) / 2;
  precise double result = series * power_of_two(first) * power_of_two(int(twos) - first);
  return result;
}

double exact_log(double x) {
  // A driver may take a subnormal for zero, so it is told by its bits, and scaled up as an integer.
  uvec2 bits = unpackDouble2x32(x);
  if ((bits.y << 1 | bits.x) == 0u) return double(-INFINITY);
  if (isnan(x) || int(bits.y) < 0) return double(NAN);
  if (isinf(x)) return x;
  const int lift = bits.y < 0x100000u ? 1074 : 0;
  if (lift != 0) bits = unpackDouble2x32(double(bits.y) * power_of_two(32) + double(bits.x));
  // x is mantissa * 2^twos, with the mantissa between sqrt(1/2) and sqrt(2).
  const int exponent = (int(bits.y) - 0x3FE6A09E) >> 20;
  const double mantissa = packDouble2x32(uvec2(bits.x, bits.y - uint(exponent << 20))), twos = double(exponent - lift);
  precise double s = (mantissa - 1.0lf) / (mantissa + 1.0lf), series = 0.0lf;  // of atanh(s) / s
{% for n in range(21, 0, -2) %}
  series = fma(series, s * s, {{ 1 / n }}lf);
{% endfor %}
  precise double result = fma(twos, LN2_HIGH, fma(twos, LN2_LOW, 2.0lf * s * series));
  return result;
}
