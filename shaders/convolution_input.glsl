// out[n, p..., c] = x[n, c, p - before...], or ZERO_POINT where that falls outside x
//
// x: [N, C, *space]; out: [N, *padded space, C]. A convolution is a matrix product of its filters
// with the patches of its input. Once the input has its border of zeros, and its channels side by
// side, those patches are a plain view of it: the product reads them in place, four channels a
// load. Floats whose channels come in eights need no such copy: their loads check for the border.
{% set axes = range(before | length) %}

{{ out.type }} element(int n{% for a in axes %}, int p{{ a }}{% endfor %}, int c) {
{% for a in axes %}
  p{{ a }} -= {{ before[a] }};
  if (p{{ a }} < 0 || p{{ a }} >= {{ x.shape[2 + a] }}) return ZERO_POINT;
{% endfor %}
  return x_load(n, c{% for a in axes %}, p{{ a }}{% endfor %});
}

{% include "include/each_element.glsl" %}
