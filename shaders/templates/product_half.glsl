// A short sum is a pair of halves, one for the even terms and one for the odd. It soon joins a single-precision sum.
#define ShortSum f16vec2

ShortSum add_product(ShortSum sum, uvec4 a, uvec4 b, ivec3 place) {
{% for word in "xyzw" %}
  sum = fma(unpackFloat2x16(a.{{ word }}), unpackFloat2x16(b.{{ word }}), sum);
{% endfor %}
  return sum;
}

float add_short_sum(float sum, ShortSum part) { return sum + float(part.x) + float(part.y); }
