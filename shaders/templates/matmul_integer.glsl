{# The core for 8-bit codes. #}
{% extends "matmul_shared.glsl" %}
{% block product %}
#define B_ORDER xyzw
{% include "product_bytes.glsl" %}

{% endblock %}
