{# Flash attention: a workgroup owns ROWS queries of one head, and walks the keys COLUMNS at a time with a
   running maximum and sum, so that the scores never reach memory. This file has what both cores share.
   KEY_SPLITS workgroups take turns along the keys, and then each also stores the logarithm of its weight. #}
{% extends "kernel.glsl" %}

{# Defines fetch_<name>, which reads `rows` rows into registers, and share_<name>, which puts them in `tile`.
   Vectors past the head's end are zero. Rows past `limit` repeat the last one, because a branch here would
   make the thread wait for its loads. #}
{% macro loader(name, rows, vectors, real_vectors, limit) %}
#define LOADS_{{ name }} (({{ rows }} * {{ vectors }} + THREADS - 1) / THREADS)
uvec4 next_{{ name }}[LOADS_{{ name }}];

void fetch_{{ name }}(int batch, int head, int first) {
  [[unroll]] for (int i = 0; i < LOADS_{{ name }}; i++) {
    const int row = udiv(i * THREADS + thread, {{ vectors }}), vector = umod(i * THREADS + thread, {{ vectors }});
    next_{{ name }}[i] = load_{{ name }}(batch, head, min(first + row, {{ limit }} - 1), min(vector, {{ real_vectors }} - 1));
  }
}

void share_{{ name }}(int base) {
  [[unroll]] for (int i = 0; i < LOADS_{{ name }}; i++) {
    const int row = udiv(i * THREADS + thread, {{ vectors }}), vector = umod(i * THREADS + thread, {{ vectors }});
    const uvec4 contents = {{ real_vectors }} == {{ vectors }} || vector < {{ real_vectors }} ? finish_load_{{ name }}(next_{{ name }}[i]) : uvec4(0);
    if ({{ rows }} * {{ vectors }} % THREADS == 0 || row < {{ rows }}) tile[base + row * ({{ vectors }} + 1) + vector] = contents;
  }
}
{% endmacro %}

{% block declarations %}
#define KEY_ROW (KEY_VECTORS + 1)
#define VALUE_ROW (VALUE_VECTORS + 1)
#define KEY_STRIDE (KEY_SPLITS * COLUMNS)

shared uvec4 tile[TILE_VECTORS];
int end;  // of the keys that any of the workgroup's queries sees

{% include "attention_scores.glsl" %}

{{ loader("query", "ROWS", "KEY_VECTORS", "REAL_KEY_VECTORS", "QUERIES") }}
{{ loader("key", "COLUMNS", "KEY_VECTORS", "REAL_KEY_VECTORS", "end") }}
{{ loader("value", "COLUMNS", "VALUE_VECTORS", "REAL_VALUE_VECTORS", "end") }}

bool is_visible(int query, int key) {
  const bool is_whole = {{ "false" if is_causal else "KEYS % COLUMNS == 0" }};
  return (is_whole || key < end_of_keys(query)) && key >= start_of_keys(query);
}

{% block core %}{% endblock %}
{% endblock %}

{% block main %}
  const int blocks = ceil_div(QUERIES, ROWS);
  const int key_split = umod(group, KEY_SPLITS), place = udiv(group, KEY_SPLITS);
  const int first_query = umod(place, blocks) * ROWS;
  const int head = umod(udiv(place, blocks), HEADS), batch = udiv(place, blocks * HEADS);
  start_attention();
  const int begin = (udiv(start_of_keys(first_query), COLUMNS) + key_split) * COLUMNS;
  end = end_of_keys(min(first_query + ROWS, QUERIES) - 1);

  fetch_query(batch, head, first_query);
  fetch_key(batch, head, begin);
  fetch_value(batch, head, begin);
  share_query(0);
  barrier();
{% block attend %}{% endblock %}
{% endblock %}
