{# The frame of every kernel. A template reaches tensors only through the generated `hooks`. #}
#version 450
#extension GL_EXT_control_flow_attributes : require
{% if "int64" in features %}
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
{% endif %}
{% if "storage8" in features %}
#extension GL_EXT_shader_8bit_storage : require
{% endif %}
{% if "storage16" in features %}
#extension GL_EXT_shader_16bit_storage : require
{% endif %}
{% if "subgroups" in features %}
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
{% endif %}
{% if "cooperative_matrix" in features %}
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
{% endif %}
{% if "special_floats" in features %}
{% include "special_floats.glsl" %}
{% endif %}

layout(local_size_x = {{ threads }}) in;

{% for declaration in bindings %}
{{ declaration }}
{% endfor %}

{% include "math.glsl" %}

{% for name, value in constants.items() %}
#define {{ name }} ({{ value }})
{% endfor %}
#define THREADS {{ threads }}
{% if "subgroups" in features %}
#define SUBGROUP {{ target.subgroup_size }}
#define thread int(gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
{% else %}
#define SUBGROUP 1
#define thread int(gl_LocalInvocationID.x)
{% endif %}

{% for hook in hooks %}
{{ hook }}

{% endfor %}
{% block declarations %}{% endblock %}

void main() {
{% if grid_wraps %}
  const int group = int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);
  if (group >= GROUPS) return;
{% else %}
  const int group = int(gl_WorkGroupID.x);
{% endif %}
{% block main %}{% endblock %}
}
