{# Wraps a user's shader. An operator with several results runs once for each, and drops the others. #}
{% extends "kernel.glsl" %}
{% block declarations %}
// Positions are checked here, so that a mistake in the shader cannot touch other memory.
{% for name, type in inputs %}
{{ type }} load_{{ name }}(int at) {
  {{ type }} value[1] = {{ type }}[]({{ type }}(0));
  if (at >= 0 && at < {{ name }}_numel) fetch_{{ name }}(at, value);
  return value[0];
}
{% endfor %}
{% for name, type in outputs %}
void store_{{ name }}(int at, {{ type }} value) {
{% if name == stored %}
  if (at >= 0 && at < {{ name }}_numel) store(at, {{ type }}[](value));
{% endif %}
}
{% endfor %}

{{ source }}
{% endblock %}

{% block main %}
  compute(group);
{% endblock %}
