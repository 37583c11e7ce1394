#version 450
// Four signed bytes times four signed ones, and times the same as unsigned.
#extension GL_EXT_spirv_intrinsics : require
layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer Given { uvec2 given[]; };
layout(binding = 1) writeonly buffer Results { ivec2 results[]; };

spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal int format);
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4452)
int mixed_dot(uint a, uint b, spirv_literal int format);

void main() {
  const uvec2 words = given[gl_LocalInvocationID.x];
  results[gl_LocalInvocationID.x] = ivec2(signed_dot(words.x, words.y, 0), mixed_dot(words.x, words.y, 0));
}
