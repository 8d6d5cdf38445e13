// out[n, c, p...] = finish(sum over k... of w[c, 0, k...] * x[n, c / MULTIPLIER, p * stride - padding + k * dilation...])
//
// x: [N, C / MULTIPLIER, *space]; w: [C, 1, *kernel]; out: [N, C, *output space]. Each filter sees
// one channel, so there is no matrix to speak of, and each output sums its own window. An int8 x
// has a ZERO_POINT, and its sums are integers.
{% set axes = range(stride | length) %}
{% macro each(letter) %}{% for a in axes %}, {{ letter }}{{ a }}{% endfor %}{% endmacro %}

{{ out.type }} element(int n, int c{{ each("int p") }}) {
  {{ x.type }} product0 = 0;
{% for a in axes %}
  for (int k{{ a }} = 0; k{{ a }} < {{ w.shape[2 + a] }}; k{{ a }}++) {
    int at{{ a }} = p{{ a }} * {{ stride[a] }} - {{ padding[a] }} + k{{ a }} * {{ dilation[a] }};
    if (at{{ a }} < 0 || at{{ a }} >= {{ x.shape[2 + a] }}) continue;
{% endfor %}
    product0 += w_load(c, 0{{ each("k") }}) * (x_load(n, divide(c, MULTIPLIER){{ each("at") }}) - ZERO_POINT);
  {{ "}" * axes | length }}

{% for binding in bindings if binding.name in operands %}
  {{ binding.type }} {{ binding.name }} = {{ binding.name }}_load(n, c{{ each("p") }});
{% endfor %}
  {{ out.type }} result;
  {{ epilogue | indent(2) }}
  return result;
}

{% include "include/each_element.glsl" %}
