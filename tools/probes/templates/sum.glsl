#version 450
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer Values { int values[]; };
layout(binding = 1) buffer Sums { int sums[]; };

shared int partial[{{ threads }}];

void main() {
  const uint thread = gl_LocalInvocationID.x, first = gl_WorkGroupID.x * {{ threads * each }} + thread;
  int sum = 0;
  if (first < values.length()) {
    for (uint i = 0; i < {{ each }}; i++) sum += values[first + i * {{ threads }}];
  }
  partial[thread] = sum;
  for (uint distance = {{ threads // 2 }}; distance > 0; distance /= 2) {
    barrier();
    if (thread < distance) partial[thread] += partial[thread + distance];
  }
  if (thread == 0) {{ "atomicAdd(sums[0], partial[0])" if is_atomic else "sums[gl_WorkGroupID.x] = partial[0]" }};
}
