// out[place, c] = finish(sum over k... of w[k..., c] * x[n, p * stride - padding + k * dilation..., c])
//
// x: [N, *space, C]; w: [*kernel, C]; out: [N * output space, C], where a place is (n, p...). Each
// filter sees one channel, so there is no matrix to speak of: a thread sums the windows of four
// channels, RUN taps at a time. An int8 x has a ZERO_POINT, and its sums are integers.
{% set axes = range(space | length) %}
{% macro each(name) %}{% for a in axes %}{{ name }}{{ a }}, {% endfor %}{% endmacro %}

{{ x.type4 }} sum_at(int n, {{ each("int p") }}int c) {
  {{ x.type4 }} sums = {{ x.type4 }}(0);
{% for a in axes %}
  [[dont_unroll]] for (int k{{ a }} = 0; k{{ a }} < {{ w.shape[a] }}; k{{ a }} += {{ "RUN" if loop.last else 1 }})
{% endfor %}
  {
    // Taps in the padding read the nearest element and drop it. With no branch, the loads overlap.
    {{ x.type4 }} values[RUN], weights[RUN];
    bool inside[RUN];
    [[unroll]] for (int i = 0; i < RUN; i++) {
{% for a in axes %}
      int tap{{ a }} = k{{ a }}{{ " + i" if loop.last else "" }}, wanted{{ a }} = p{{ a }} * {{ stride[a] }} - {{ padding[a] }} + tap{{ a }} * {{ dilation[a] }};
      int at{{ a }} = clamp(wanted{{ a }}, 0, {{ x.shape[1 + a] }} - 1);
{% endfor %}
      inside[i] = true{% for a in axes %} && at{{ a }} == wanted{{ a }}{% endfor %};
      values[i] = x_load4(n, {{ each("at") }}c);
      weights[i] = w_load4({{ each("tap") }}c);
    }
    load_fence();
    [[unroll]] for (int i = 0; i < RUN; i++) sums += mix({{ x.type4 }}(0), values[i] - ZERO_POINT, bvec4(inside[i])) * weights[i];
  }
  return sums;
}

{% include "include/places.glsl" %}
