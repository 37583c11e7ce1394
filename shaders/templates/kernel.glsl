{# The frame of every kernel. A template reaches tensors only through the generated `hooks`. #}
#version 450
#extension GL_EXT_control_flow_attributes : require
{% if samples_images %}
#extension GL_EXT_samplerless_texture_functions : require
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
{% if "float16" in features %}
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
{% endif %}
{% if "int64" in features %}
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
{% endif %}
{% if "cooperative_matrix" in features %}
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
{% endif %}
{% if "integer_dot" in features %}
#extension GL_EXT_spirv_intrinsics : require
{% endif %}
{% if "special_floats" in features %}
{% include "special_floats.glsl" %}
{% endif %}

layout(local_size_x = {{ threads }}) in;
// The runtime slices a grid that is too large or too slow for one dispatch.
layout(push_constant) uniform Pushed {
  int first_group;
{% for number in pushed_numbers %}
  layout(offset = {{ 4 + 4 * number }}) int pushed_size{{ number }};
{% endfor %}
};

{% include "math.glsl" %}
{% if "float64" in features %}
{% include "double.glsl" %}
{% endif %}

{% if uses_longs %}
{% include "long.glsl" %}
{% endif %}

{% for declaration in bindings %}
{{ declaration }}
{% endfor %}

{% for _ in measured %}
int measured_size{{ loop.index0 }};
{% endfor %}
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
  const int group = first_group + int(gl_WorkGroupID.x);
{% for size in measured %}
  measured_size{{ loop.index0 }} = {{ size }};
{% endfor %}
{% if has_work %}
  if (!({{ has_work }})) return;
{% endif %}
{% block main %}{% endblock %}
}
