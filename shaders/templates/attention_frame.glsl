{# Flash attention: a workgroup owns ROWS queries of one head, and walks the keys COLUMNS at a time with a
   running maximum and sum, so that the scores never reach memory. This file has what both cores share. #}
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
    const uvec4 contents = {{ real_vectors }} == {{ vectors }} || vector < {{ real_vectors }} ? next_{{ name }}[i] : uvec4(0);
    if ({{ rows }} * {{ vectors }} % THREADS == 0 || row < {{ rows }}) tile[base + row * ({{ vectors }} + 1) + vector] = contents;
  }
}
{% endmacro %}

{% block declarations %}
#define KEY_ROW (KEY_VECTORS + 1)
#define VALUE_ROW (VALUE_VECTORS + 1)

shared uvec4 tile[TILE_VECTORS];

{{ loader("query", "ROWS", "KEY_VECTORS", "REAL_KEY_VECTORS", "QUERIES") }}
{{ loader("key", "COLUMNS", "KEY_VECTORS", "REAL_KEY_VECTORS", "KEYS") }}
{{ loader("value", "COLUMNS", "VALUE_VECTORS", "REAL_VALUE_VECTORS", "KEYS") }}

bool is_visible(int query, int key) { return (KEYS % COLUMNS == 0 || key < KEYS){{ " && key <= query" if is_causal else "" }}; }

// A row that is hidden so far has no maximum to subtract, and in the end gives zeros, as in PyTorch.
float reference(float largest) { return largest == -INFINITY ? 0.0 : largest; }
float normalizer(float sum) { return sum == 0.0 ? 0.0 : 1.0 / sum; }

{% block core %}{% endblock %}
{% endblock %}

{% block main %}
  const int blocks = ceil_div(QUERIES, ROWS);
  const int first_query = umod(group, blocks) * ROWS;
  const int head = umod(udiv(group, blocks), HEADS), batch = udiv(group, blocks * HEADS);
  const int end = {{ "min(KEYS, first_query + ROWS)" if is_causal else "KEYS" }};

  fetch_query(batch, head, first_query);
  fetch_key(batch, head, 0);
  fetch_value(batch, head, 0);
  share_query(0);
  barrier();
{% block attend %}{% endblock %}
{% endblock %}
