{# The core for precision="fp16-fast", which sums each step in half. #}
{% extends "matmul_shared.glsl" %}
{% set has_short_sums = true %}
{% block product %}
#define HELD_COLUMNS RUN_B
{% include "product_half.glsl" %}

{% endblock %}
