#version 450
// What a driver would simplify if it took every number to be finite.
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);
layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer Given { float given[]; };
layout(binding = 1) writeonly buffer Results { vec4 results[]; };

void main() {
  const float x = given[gl_LocalInvocationID.x];
  precise vec4 result = vec4(x - x, x < 0.0 ? 0.0 : x, isnan(x), isinf(x));
  results[gl_LocalInvocationID.x] = result;
}
