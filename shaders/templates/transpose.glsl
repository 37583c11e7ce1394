{# A pointwise whose input and output run along different axes. Each thread reads a square in vectors along one,
   and writes it in vectors along the other. Neighbours cover both axes, so that both sides move whole lines. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define WIDTH {{ width }}
#define SIDE 8
{% endblock %}

{% block main %}
  const int tiles_read = ceil_div(READ_VECTORS, THREADS / SIDE), tiles_written = ceil_div(WRITTEN_VECTORS, SIDE);
  const int outer = udiv(group, tiles_read * tiles_written), place = umod(group, tiles_read * tiles_written);
  const int read = udiv(place, tiles_written) * (THREADS / SIDE) + udiv(thread, SIDE);
  const int written = umod(place, tiles_written) * SIDE + umod(thread, SIDE);
  if (read >= READ_VECTORS || written >= WRITTEN_VECTORS) return;

  {{ type }} square[WIDTH][WIDTH], column[WIDTH];
{% for i in range(width) %}
  load(outer, written * WIDTH + {{ i }}, read, square[{{ i }}]);
{% endfor %}
{% for j in range(width) %}
  [[unroll]] for (int i = 0; i < WIDTH; i++) column[i] = square[i][{{ j }}];
  store(outer, read * WIDTH + {{ j }}, written, column);
{% endfor %}
{% endblock %}
