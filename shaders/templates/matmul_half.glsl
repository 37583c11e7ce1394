{# The core for precision="fp16-fast", which sums each step in half. #}
{% extends "matmul_shared.glsl" %}
{% set has_short_sums = true %}
{% block product %}
#define B_ORDER xyzw
{% include "product_half.glsl" %}

{% endblock %}
