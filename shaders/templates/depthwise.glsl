{# Depthwise convolution over a channels-last input that the load hook pads. #}
{% extends "kernel.glsl" %}
{% block declarations %}
#define PIXELS {{ pixels }}
#define WIDTH {{ width }}
{% include "awaiting.glsl" %}
{% endblock %}

{% block main %}
  const int item = group * THREADS + thread;
  const int blocks = ceil_div(OUT_WIDTH, PIXELS);
  const int channel = umod(item, VECTORS), block = udiv(item, VECTORS);
  const int first_x = umod(block, blocks) * PIXELS, line = udiv(block, blocks);
  const int y = umod(line, OUT_HEIGHT), image = udiv(line, OUT_HEIGHT);
  if (image >= IMAGES) return;

  float sums[PIXELS][WIDTH];
  [[unroll]] for (int p = 0; p < PIXELS; p++) {
    [[unroll]] for (int i = 0; i < WIDTH; i++) sums[p][i] = 0.0;
  }

  {{ "[[unroll]] " if is_short else "[[dont_unroll]] " if is_lean else "" }}for (int tap_y = 0; tap_y < TAPS_Y; tap_y++) {
    float weights[TAPS_X][WIDTH], value[WIDTH];
    [[unroll]] for (int tap = 0; tap < TAPS_X; tap++) load_weight(tap_y, tap, channel, weights[tap]);
    const int source_y = y * STRIDE_Y + tap_y * DILATION_Y;
{% if awaits %}
    [[unroll]] for (int tap = 0; tap < TAPS_X; tap++) await(weights[tap][0]);
{% for column in columns %}
    load_input(image, source_y, min(first_x * STRIDE_X + {{ column }}, IN_WIDTH - 1), channel, value);
    await(value[0]);
{% endfor %}
    [[unroll]] for (int i = 0; i < PIXELS * WIDTH; i++) sums[i / WIDTH][i % WIDTH] = after_awaited(sums[i / WIDTH][i % WIDTH]);
{% endif %}
{% for column, uses in columns.items() %}
    load_input(image, source_y, min(first_x * STRIDE_X + {{ column }}, IN_WIDTH - 1), channel, value);
    [[unroll]] for (int i = 0; i < WIDTH; i++) {
{% for pixel, tap in uses %}
      sums[{{ pixel }}][i] += value[i] * weights[{{ tap }}][i];
{% endfor %}
    }
{% endfor %}
  }

  [[unroll]] for (int p = 0; p < PIXELS; p++) {
    if (first_x + p < OUT_WIDTH) store(image, y, first_x + p, channel, sums[p]);
  }
{% endblock %}
