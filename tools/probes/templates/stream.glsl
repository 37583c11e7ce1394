#version 450
layout(local_size_x = {{ threads }}) in;
layout(binding = 0) readonly buffer A { {{ type }} a[]; };
layout(binding = 1) writeonly buffer Result { {{ type }} result[]; };
{% if adds %}
layout(binding = 2) readonly buffer B { {{ type }} b[]; };
{% endif %}

void main() {
  const uint at = gl_GlobalInvocationID.y * gl_NumWorkGroups.x * {{ threads }} + gl_GlobalInvocationID.x;
  result[at] = a[at]{{ " + b[at]" if adds else "" }};
}
