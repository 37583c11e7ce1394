#version 450
// Each thread gets the sum of its subgroup's numbers, which is right only if every subgroup is full.
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer Given { int given[]; };
layout(binding = 1) writeonly buffer Results { int results[]; };
layout(constant_id = 0) const uint SUBGROUP = 1;

void main() {
  const uint thread = min(gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID, gl_WorkGroupSize.x - 1);
  int sum = given[thread];
  for (uint distance = 1; distance < SUBGROUP; distance *= 2) sum += subgroupShuffleXor(sum, distance);
  results[thread] = sum;
}
