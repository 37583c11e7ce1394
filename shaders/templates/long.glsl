// 64-bit integers as (low, high) words: ivec2 is signed and uvec2 unsigned. Many devices have no such type, and the
// rest build it from words too.
bool is_less(uvec2 a, uvec2 b) { return a.y < b.y || (a.y == b.y && a.x < b.x); }
bool is_less(ivec2 a, ivec2 b) { return a.y < b.y || (a.y == b.y && uint(a.x) < uint(b.x)); }

{% for type in ["uvec2", "ivec2"] %}
{{ type }} long_add({{ type }} a, {{ type }} b) { return a + b + {{ type }}(0, uint(a.x + b.x) < uint(a.x)); }
{{ type }} long_sub({{ type }} a, {{ type }} b) { return a - b - {{ type }}(0, uint(a.x) < uint(b.x)); }
{{ type }} long_neg({{ type }} a) { return long_sub({{ type }}(0), a); }

{{ type }} long_mul({{ type }} a, {{ type }} b) {
  uint high, low;
  umulExtended(uint(a.x), uint(b.x), high, low);
  return {{ type }}(low, high + uint(a.x * b.y + a.y * b.x));
}

{{ type }} long_shift_left({{ type }} a, int count) {
  if (count >= 32) return {{ type }}(0, a.x << (count - 32));
  return {{ type }}(a.x << count, uint(a.y << count) | (uint(a.x) >> 1 >> (31 - count)));
}

{{ type }} long_shift_right({{ type }} a, int count) {
  if (count >= 32) return {{ type }}(a.y >> (count - 32), a.y >> 31 >> 1);
  return {{ type }}((uint(a.x) >> count) | (uint(a.y) << 1 << (31 - count)), a.y >> count);
}

{% endfor %}
ivec2 long_abs(ivec2 a) { return a.y < 0 ? long_neg(a) : a; }

// Division by zero gives zero, as it does for the narrower integers.
uvec2 long_div(uvec2 a, uvec2 b) {
  if (b == uvec2(0)) return b;
  if ((a.y | b.y) == 0u) return uvec2(a.x / b.x, 0);
  uvec2 quotient = uvec2(0);
  for (int bit = a.y == 0u ? 0 : 32 + findMSB(a.y); bit >= 0; bit--) {
    quotient = long_shift_left(quotient, 1);
    if (!is_less(long_shift_right(a, bit), b)) {
      a = long_sub(a, long_shift_left(b, bit));
      quotient.x |= 1u;
    }
  }
  return quotient;
}

ivec2 long_div(ivec2 a, ivec2 b) {
  const ivec2 magnitude = ivec2(long_div(uvec2(long_abs(a)), uvec2(long_abs(b))));
  return (a.y < 0) != (b.y < 0) ? long_neg(magnitude) : magnitude;
}

{% for type in ["uvec2", "ivec2"] %}
{{ type }} long_mod({{ type }} a, {{ type }} b) { return b == {{ type }}(0) ? b : long_sub(a, long_mul(long_div(a, b), b)); }

{{ type }} long_pow({{ type }} base, {{ type }} exponent) {
{% if type == "ivec2" %}
  if (exponent.y < 0) return long_abs(base) != ivec2(1, 0) ? ivec2(0) : (exponent.x & 1) == 0 ? ivec2(1, 0) : base;
{% endif %}
  {{ type }} result = {{ type }}(1, 0);
  for (; exponent != {{ type }}(0); exponent = long_shift_right(exponent, 1), base = long_mul(base, base)) {
    if ((exponent.x & 1) != 0) result = long_mul(result, base);
  }
  return result;
}

{% endfor %}
uvec2 to_long(bool x) { return uvec2(x, 0); }
uvec2 to_long(uint x) { return uvec2(x, 0); }
uvec2 to_long(int x) { return uvec2(x, x >> 31); }

// The bits that are shifted out stay in the lowest one, so that there is a single rounding.
float long_to_float(uvec2 a) {
  const int excess = findMSB(a.y) + 1;
  const uvec2 top = long_shift_right(a, excess);
  const uint word = top.x | uint(long_shift_left(top, excess) != a);
  // In exact halves, since SwiftShader rounds twice when it converts a whole word.
  precise float rounded = float(word >> 16) * 65536.0 + float(word & 0xFFFFu);
  return ldexp(rounded, excess);
}
{% if "float64" in features %}
double long_to_double(uvec2 a) { return double(a.y) * 4294967296.0lf + double(a.x); }
{% endif %}

{% for real in ["float"] + (["double"] if "float64" in features else []) %}
{{ real }} long_to_{{ real }}(ivec2 a) { return (a.y < 0 ? -1.0 : 1.0) * long_to_{{ real }}(uvec2(long_abs(a))); }

uvec2 to_long({{ real }} x) {
  if (!(abs(x) < 18446744073709551616.0)) return uvec2(0, 0x80000000u);
  precise {{ real }} high = {{ real }}(uint(abs(x) * (1.0 / 4294967296.0))), low = abs(x) - high * 4294967296.0;
  return x < 0.0 ? long_neg(uvec2(low, high)) : uvec2(low, high);
}

{% endfor %}
