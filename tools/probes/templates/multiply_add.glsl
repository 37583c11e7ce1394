#version 450
{% if type == "f16vec4" %}
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
{% elif type == "int" %}
#extension GL_EXT_spirv_intrinsics : require
// OpSDot on packed bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(int a, int b, spirv_literal int format);
{% endif %}
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Ones { float ones[]; };
layout(binding = 1) writeonly buffer Sums { float sums[]; };

void main() {
  const {{ type }} one = {{ type }}(ones[gl_LocalInvocationID.x & 3]), other = {{ type }}(ones[0]);
{% for chain in range(chains) %}
  {{ type }} sum{{ chain }} = {{ type }}({{ "" if type == "int" else "vec4(ones[0], ones[1], ones[2], ones[3]) * " }}{{ chain }});
{% endfor %}
  for (int step = 0; step < {{ steps }}; step += 8) {
{% for _ in range(8) %}{% for chain in range(chains) %}
{% if type == "int" %}
    // Only the lowest byte counts, so this doubles it: a product that cannot be computed just once.
    sum{{ chain }} += packed_dot(sum{{ chain }}, one, 0);
{% else %}
    sum{{ chain }} = fma(sum{{ chain }}, one, other);
{% endif %}
{% endfor %}{% endfor %}
  }
  vec4 total = vec4(0.0);
{% for chain in range(chains) %}
  total += vec4(sum{{ chain }});
{% endfor %}
  sums[gl_GlobalInvocationID.x] = {{ "total.x" if type == "int" else "dot(total, vec4(1.0))" }};
}
