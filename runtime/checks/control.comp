#version 450
// Uses no optional feature.
layout(local_size_x = 128) in;
layout(binding = 0) readonly buffer Given { int given[]; };
layout(binding = 1) writeonly buffer Results { int results[]; };

void main() { results[gl_LocalInvocationID.x] = given[gl_LocalInvocationID.x] + 1; }
