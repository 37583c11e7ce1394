#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Ones { float ones[]; };
layout(binding = 1) writeonly buffer Sums { float sums[]; };

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, {{ m }}, {{ k }}, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, {{ k }}, {{ n }}, gl_MatrixUseB>
#define Accumulator coopmat<float, gl_ScopeSubgroup, {{ m }}, {{ n }}, gl_MatrixUseAccumulator>

void main() {
  const MatrixA a = MatrixA(ones[0]);
  // Loaded, because a driver that sees equal elements computes only part of the product.
  Accumulator loaded;
  coopMatLoad(loaded, ones, 0, {{ n }}, gl_CooperativeMatrixLayoutRowMajor);
  const MatrixB b = MatrixB(ones[1]);
{% for chain in range(chains) %}
  Accumulator sum{{ chain }} = loaded * ({{ chain }}.0 + 1.0);
{% endfor %}
  for (int step = 0; step < {{ steps }}; step++) {
{% for chain in range(chains) %}
    sum{{ chain }} = coopMatMulAdd(a, b, sum{{ chain }});
{% endfor %}
  }
  const uint place = (gl_WorkGroupID.x * gl_NumSubgroups + gl_SubgroupID) * {{ m * n }};
  coopMatStore(sum0{% for chain in range(1, chains) %} + sum{{ chain }}{% endfor %}, sums, place, {{ n }}, gl_CooperativeMatrixLayoutRowMajor);
}
