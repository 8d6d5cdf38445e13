// x[at0, at1, ...] = combine(old, values[line, step]), where each `at` follows from the line, or is
// index[line, step]
//
// values and the index tensors: [LINES, steps]. Two lines never meet in x, but two steps may. So a
// thread takes one line, step by step: sums need no atomics, and of equal indices the last wins.
{% set position, escape = "i0, i1", "return;" %}
{% set at = "at" ~ range(places | length) | join(", at") %}
void put(int i0, int i1) {
{% include "include/lookup.glsl" %}
  {{ x.type }} value = {{ number or "values_load(i0, i1)" }};
{% if "old" in combine %}
  {{ x.type }} old = x_load({{ at }});
{% endif %}
  x_store({{ at }}, {{ combine }});
}

void main() {
  if (GLOBAL.x >= LINES) return;
  for (int step = FIRST; step < END; step++) put(GLOBAL.x, step);
}
