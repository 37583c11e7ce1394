#version 450
{% if not loops %}
#extension GL_KHR_shader_subgroup_arithmetic : require
{% endif %}
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Values { int values[]; };
layout(binding = 1) writeonly buffer Sums { int sums[]; };

void main() {
  const uint first = (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * {{ threads }};
{% if loops %}
  const uint at = first + gl_LocalInvocationID.x;
  if (at % {{ size }} != 0) return;
  int sum = 0;
  for (uint i = 0; i < {{ size }}; i++) sum += values[at + i];
  sums[at / {{ size }}] = sum;
{% else %}
  const uint at = first + gl_SubgroupID * {{ size }} + gl_SubgroupInvocationID;
  const int sum = subgroupAdd(values[at]);
  if (subgroupElect()) sums[at / {{ size }}] = sum;
{% endif %}
}
