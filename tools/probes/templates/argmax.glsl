#version 450
{% if uses_subgroups %}
#extension GL_KHR_shader_subgroup_arithmetic : require
{% endif %}
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Values { float values[]; };
layout(binding = 1) writeonly buffer Best { int best[]; };

shared int places[{{ threads }}];

void main() {
  int place = int(gl_LocalInvocationID.x);
  float largest = values[place];
  for (int at = place; at < values.length(); at += {{ threads }}) {
    if (values[at] > largest) largest = values[place = at];
  }
{% if uses_subgroups %}
  places[gl_SubgroupID] = subgroupMin(largest == subgroupMax(largest) ? place : 0x7FFFFFFF);
  const uint count = gl_NumSubgroups;
{% else %}
  places[gl_LocalInvocationID.x] = place;
  const uint count = {{ threads }};
{% endif %}
  barrier();
  if (gl_LocalInvocationID.x != 0) return;
  for (uint i = 0; i < count; i++) {
    if (values[places[i]] > values[place]) place = places[i];
  }
  best[0] = place;
}
