// A short sum is a pair of halves, one for the even terms and one for the odd. It soon joins a single-precision sum.
#define ShortSum f16vec2

ShortSum add_words(ShortSum sum, uint a, uint b) { return fma(unpackFloat2x16(a), unpackFloat2x16(b), sum); }

ShortSum add_product(ShortSum sum, uvec4 a, uvec4 b, ivec3 place) {
  return add_words(add_words(add_words(add_words(sum, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
}

float add_short_sum(float sum, ShortSum part) { return sum + float(part.x) + float(part.y); }
