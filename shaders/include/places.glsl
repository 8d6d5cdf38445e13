// out[place, c] = finish(sum_at(n, p..., c)), where a place is (n, p...). A thread takes four channels.
{% set given = bindings | selectattr("name", "in", operands) | list %}
{% include "include/own_texel.glsl" %}

{{ out.type }} finish({{ x.type }} product0{% for operand in given %}, {{ operand.type }} {{ operand.name }}{% endfor %}) {
  {{ out.type }} result;
  {{ epilogue | indent(2) }}
  return result;
}

void main() {
  int place = own_texel().x, c = own_texel().y, n = place;
  if (place >= OUT_ROWS) return;
{% for a in axes | reverse %}
  int p{{ a }} = n - divide(n, {{ space[a] }}) * {{ space[a] }};
  n = divide(n, {{ space[a] }});
{% endfor %}
  {{ x.type4 }} sums = sum_at(n, {% for a in axes %}p{{ a }}, {% endfor %}c);
{% for operand in given %}
  {{ operand.type4 }} {{ operand.name }} = {{ operand.name }}_load4(place, c);
{% endfor %}
  {{ out.type4 }} results = {{ out.type4 }}(0);
  [[unroll]] for (int i = 0; i < 4; i++) {
    if (OUT_COLUMNS % 4 == 0 || c + i < OUT_COLUMNS) results[i] = finish(sums[i]{% for operand in given %}, {{ operand.name }}[i]{% endfor %});
  }
  out_store4(place, c, results);
}
