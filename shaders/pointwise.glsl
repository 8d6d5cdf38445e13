// out[row, column] = f(a[row, column], b[row, column], ...)
//
// The operands arrive broadcast to the output's shape, with columns along the output's packed
// dim. A thread computes one texel: four neighbouring columns.
{% set operands = bindings | rejectattr("written") | list %}
{% include "include/own_texel.glsl" %}

{{ out.type }} element({% for x in operands %}{{ x.type }} {{ x.name }}{{ "" if loop.last else ", " }}{% endfor %}) {
  {{ out.type }} result;
  {{ statement | indent(2) }}
  return result;
}

void main() {
  int row = own_texel().x, column = own_texel().y;
  if (row >= OUT_ROWS) return;
{% for x in operands %}
  {{ x.type4 }} lanes{{ loop.index }} = {{ x.name }}_load4(row, column);
{% endfor %}
  {{ out.type4 }} results = {{ out.type4 }}(0);
  [[unroll]] for (int lane = 0; lane < 4; lane++) {
    if (OUT_COLUMNS % 4 != 0 && column + lane >= OUT_COLUMNS) break;
    results[lane] = element({% for x in operands %}lanes{{ loop.index }}[lane]{{ "" if loop.last else ", " }}{% endfor %});
  }
  out_store4(row, column, results);
}
