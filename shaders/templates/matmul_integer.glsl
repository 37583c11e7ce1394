{# The core for 8-bit codes, 16 to a vector. Products are summed as integers, so every device gives the same
   bits. With a scale for each group of weights, each vector's sum is scaled into a float. #}
{% extends "matmul_shared.glsl" %}
{% block product %}
#define B_ORDER xyzw

{% if dot %}
// OpSDot on packed bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);
int dot_bytes(uint a, uint b) { return packed_dot(a, b, 0); }
{% else %}
ivec4 bytes(uint word) { return ivec4(word << 24, word << 16, word << 8, word) >> 24; }
int dot_bytes(uint a, uint b) {
  const ivec4 products = bytes(a) * bytes(b);
  return products.x + products.y + products.z + products.w;
}
{% endif %}

Sum add_product(Sum sum, uvec4 a, uvec4 b, int n, int k) {
  const int product = dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
{% if is_grouped %}
  float scale[1];
  load_scale(corner.x, min(corner.y + n, N - 1), udiv(min(corner.z + k, K_VECTORS - 1), GROUP_VECTORS), scale);
  precise float scaled = float(product) * scale[0] + sum;
  return scaled;
{% else %}
  return sum + product;
{% endif %}
}
{% endblock %}
