// out[place, c] = finish(sum of x[n, i..., k..., c] wherever i * stride - padding + k * dilation = p)
//
// x: [N, *input space, *kernel, C]; out: [N * output space, C], where a place is (n, p...). In a
// transposed convolution each input adds a copy of the kernel to the output. A matrix product has
// computed those copies, x, and this adds them where they overlap. No work goes to the zeros that
// an ordinary convolution would need between the inputs.
{% set axes = range(space | length) %}
{% macro each(name) %}{% for a in axes %}{{ name }}{{ a }}, {% endfor %}{% endmacro %}

{{ x.type4 }} sum_at(int n, {{ each("int p") }}int c) {
  {{ x.type4 }} sums = {{ x.type4 }}(0);
{% for a in axes %}
{% set length, taps = x.shape[1 + a], x.shape[1 + axes | length + a] %}
  for (int i{{ a }} = min(divide(p{{ a }} + {{ padding[a] }}, {{ stride[a] }}), {{ length }} - 1); i{{ a }} >= 0; i{{ a }}--) {
    int reach{{ a }} = p{{ a }} + {{ padding[a] }} - i{{ a }} * {{ stride[a] }}, k{{ a }} = divide(reach{{ a }}, {{ dilation[a] }});
    if (k{{ a }} >= {{ taps }}) break;
    if (k{{ a }} * {{ dilation[a] }} != reach{{ a }}) continue;
{% endfor %}
    sums += x_load4(n, {{ each("i") }}{{ each("k") }}c);
{% for a in axes %}
  }
{% endfor %}
  return sums;
}

{% include "include/places.glsl" %}
