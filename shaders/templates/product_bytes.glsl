// Products of 8-bit codes, 16 to a vector, are summed as integers, which is exact.
{% if dot %}
{% include "dot_bytes.glsl" %}

{% else %}
ivec4 bytes(uint word) { return ivec4(word << 24, word << 16, word << 8, word) >> 24; }
int dot_bytes(uint a, uint b) {
  const ivec4 products = bytes(a) * bytes(b);
  return products.x + products.y + products.z + products.w;
}
{% endif %}

int dot_vectors(uvec4 a, uvec4 b) { return dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w); }

// `place` is the batch, row and vector of B. With a scale for each group of weights, each vector's sum is scaled.
Sum add_product(Sum sum, uvec4 a, uvec4 b, ivec3 place) {
{% if dot and target.fast_dot == "mixed" %}
  // The instruction takes `b` as unsigned, so 128 is added to it, and taken out again.
  const uvec4 offsets = uvec4(0x80808080u);
  const int product = dot_vectors(a, b ^ offsets) - dot_vectors(a, offsets);
{% else %}
  const int product = dot_vectors(a, b);
{% endif %}
{% if is_grouped %}
  float scale[1];
  load_scale(place.x, min(place.y, N - 1), udiv(min(place.z, K_VECTORS - 1), GROUP_VECTORS), scale);
  return fma(float(product), scale[0], sum);
{% else %}
  return sum + product;
{% endif %}
}
