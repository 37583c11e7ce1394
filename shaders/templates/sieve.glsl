{# Keeps each candidate that conflicts with no earlier one that is kept. One workgroup goes through the items, with a
   thread for each bit of a word. #}
{% extends "kernel.glsl" %}
{% block declarations %}
shared int kept[MOST_WORDS];
// For each item of the word at hand: whether earlier words leave it in, and its conflicts within the word.
shared bool is_open[THREADS];
shared int neighbours[THREADS];

void look_back(int word, int item) {
  bool candidate[1] = bool[](false);
  int conflicts[1] = int[](0), struck = 0;
  if (item < ITEMS) {
    load_candidate(item, candidate);
    for (int earlier = 0; earlier < word; earlier++) {
      load_conflicts(item, earlier, conflicts);
      struck |= conflicts[0] & kept[earlier];
    }
    load_conflicts(item, word, conflicts);
  }
  is_open[thread] = candidate[0] && struck == 0;
  neighbours[thread] = conflicts[0];
}

int settle() {
  int bits = 0;
  for (int bit = 0; bit < THREADS; bit++) bits |= int(is_open[bit] && (neighbours[bit] & bits) == 0) << bit;
  return bits;
}
{% endblock %}

{% block main %}
  for (int word = 0; word * THREADS < ITEMS; word++) {
    const int item = word * THREADS + thread;
    look_back(word, item);
    barrier();
    const int bits = settle();
    if (thread == 0) kept[word] = bits;
    if (item < ITEMS) store(item, bool[]((bits >> thread & 1) != 0));
    barrier();
  }
{% endblock %}
