{# Adds up the SUMS sums of a team's lanes, for its first lane. #}
{% import "combine.glsl" as combine with context %}
{% set span = [shuffle_span, lanes] | min %}
#define SPAN {{ span }}
#define SLOTS ((SUMS + SPAN - 1) / SPAN)
{{ combine.define("sum_spans", "float", "SLOTS", lanes // span, span, "a + b", only_first=true) }}

// In each round a lane keeps half of its sums, and gives its partner the other half. That takes far fewer shuffles than
// exchanging them all. In the end, lane `s % SPAN` holds sum `s` in slot `s / SPAN`.
void sum_lanes(inout float sums[SUMS]) {
{% for round in range(10) if 2 ** round < span %}
  [[unroll]] for (int i = 0; i < (SUMS - 1) / {{ 2 ** (round + 1) }} + 1; i++) {
    const bool keeps_odd = (thread & {{ 2 ** round }}) != 0;
    const float even = sums[2 * i], odd = sums[min(2 * i + 1, (SUMS - 1) / {{ 2 ** round }})];
    sums[i] = (keeps_odd ? odd : even) + subgroupShuffleXor(keeps_odd ? even : odd, {{ 2 ** round }}u);
  }
{% endfor %}
  float slots[SLOTS];
  [[unroll]] for (int i = 0; i < SLOTS; i++) slots[i] = sums[i];
  sum_spans(slots);
{% if span > 1 %}
  if (umod(thread, LANES) >= SPAN) return;
  [[unroll]] for (int s = 0; s < SUMS; s++) {
    sums[s] = s % SPAN == 0 ? slots[s / SPAN] : subgroupShuffleXor(slots[s / SPAN], uint(s % SPAN));
  }
{% else %}
  sums = slots;
{% endif %}
}
