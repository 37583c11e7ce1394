{# Stockham's fast Fourier transform of whole rows in shared memory. Each stage joins `radix` transforms into one. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define POINTS (ROWS_IN_GROUP * LENGTH)
shared vec2 points[2][POINTS];  // the stages take turns to read one and write the other

// The point `at` of a stage that makes transforms of `size` out of those of `size / radix`.
vec2 joined(int source, int at, int size, int radix) {
  const int place = umod(at, LENGTH), part_size = size / radix;
  const int first = at - place + udiv(place, size) * part_size + umod(place, part_size);
  vec2 sum = points[source][first];
  for (int part = 1; part < radix; part++) {
    float turn[2];
    load_root(umod(part * umod(place, size), size) * (LENGTH / size), 0, turn);
    const vec2 term = points[source][first + part * (LENGTH / radix)];
    sum += vec2(term.x * turn[0] - term.y * turn[1], term.x * turn[1] + term.y * turn[0]);
  }
  return sum;
}
{% endblock %}

{% block main %}
  const int first_row = group * ROWS_IN_GROUP, count = min(ROWS - first_row, ROWS_IN_GROUP) * LENGTH;
  for (int at = thread; at < count; at += THREADS) {
    float pair[2];
    load(first_row + udiv(at, LENGTH), umod(at, LENGTH), 0, pair);
    points[0][at] = vec2(pair[0], pair[1]);
  }
{% for size, radix in stages %}
  barrier();
  for (int at = thread; at < count; at += THREADS) {
    const vec2 point = joined({{ loop.index0 % 2 }}, at, {{ size }}, {{ radix }});
{% if loop.last %}
    store(first_row + udiv(at, LENGTH), umod(at, LENGTH), 0, float[](point.x, point.y));
{% else %}
    points[{{ loop.index % 2 }}][at] = point;
{% endif %}
  }
{% endfor %}
{% endblock %}
