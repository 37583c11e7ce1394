// What every attention kernel shares: which keys a query sees, and how a product becomes a score.
int offset;  // the position of the first query among the keys

void start_attention() {
  int loaded[1];
  load_offset(0, loaded);
  offset = loaded[0];
}

int start_of_keys(int query) {
  if (CHUNK > 0) return offset + query - umod(offset + query, CHUNK);
  return WINDOW > 0 ? max(offset + query - WINDOW + 1, 0) : 0;
}

int end_of_keys(int query) { return {{ "min(KEYS, offset + query + 1)" if is_causal else "KEYS" }}; }

float score(float product) { return {{ "SOFTCAP * exact_tanh(product * SCALE / SOFTCAP)" if has_softcap else "product * SCALE" }}; }

float biased(float score, float bias) { return {{ "bias == FILL ? bias : " if has_fill else "" }}score + bias; }

// A row that is hidden so far has no maximum to subtract.
float reference(float largest) { return largest == -INFINITY ? 0.0 : largest; }

// What turns weights into shares, given their sum and the score that they are relative to.
float normalizer(int head, float sum, float largest) {
{% if has_sinks %}
  float sink[1];
  load_sink(head, sink);
  sum += exp(min(sink[0] - reference(largest), 80.0));  // any more would overflow, and leave no share either
{% endif %}
  return sum == 0.0 ? HIDDEN_ROW : 1.0 / sum;
}

