#version 450
// A multiply-add on pairs of halves.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer Given { uvec4 given[]; };
layout(binding = 1) writeonly buffer Results { vec2 results[]; };

void main() {
  const uvec4 words = given[gl_LocalInvocationID.x];
  results[gl_LocalInvocationID.x] = vec2(fma(unpackFloat2x16(words.x), unpackFloat2x16(words.y), unpackFloat2x16(words.z)));
}
