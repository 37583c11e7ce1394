#version 450
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Data { uvec4 data[]; };
layout(binding = 1) writeonly buffer Sums { uint sums[]; };

void main() {
  const uint group = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, thread = gl_LocalInvocationID.x;
  uvec4 sum = uvec4(0);
{% for round in range(rounds) %}
  sum += data[((group * {{ rounds }} + {{ round }}) * {{ threads }} + thread) & {{ mask }}];
{% endfor %}
  sums[group * {{ threads }} + thread] = sum.x + sum.y + sum.z + sum.w;
}
