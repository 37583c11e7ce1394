#version 450
// One subgroup multiplies two matrices of halves. They pass through shared memory, as in the kernels.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
layout(local_size_x_id = 0) in;
layout(binding = 0) readonly buffer Given { uvec4 given[]; };
layout(binding = 1) writeonly buffer Results { float results[]; };
layout(constant_id = 1) const int M = 8;
layout(constant_id = 2) const int N = 8;
layout(constant_id = 3) const int K = 8;

const int ROW = K / 8, MOST_VECTORS = 64;
shared uvec4 tile[MOST_VECTORS];

void main() {
  for (uint i = gl_LocalInvocationID.x; i < (M + N) * ROW; i += gl_WorkGroupSize.x) tile[i] = given[i];
  barrier();
  coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
  coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
  coopMatLoad(a, tile, 0, ROW, gl_CooperativeMatrixLayoutRowMajor);
  coopMatLoad(b, tile, M * ROW, ROW, gl_CooperativeMatrixLayoutColumnMajor);
  const coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> ones =
      coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>(1.0);
  coopMatStore(coopMatMulAdd(a, b, ones), results, 0, N, gl_CooperativeMatrixLayoutRowMajor);
}
