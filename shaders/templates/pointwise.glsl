{# All the work is in the store hook. #}
{% extends "kernel.glsl" %}
{% block main %}
  const int item = group * THREADS + thread;
  if (item < ITEMS) store(item);
{% endblock %}
