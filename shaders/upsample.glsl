// out[n, c, p...] = x[n, c] at the point p * step..., blended from TAPS neighbours along each axis
//
// x: [N, C, *space]; out: [N, C, *output space]. One tap is the nearest element, two are linear
// interpolation, and four are cubic. Points outside x take the value at its edge.
{% set axes = range(steps | length) %}
{% macro each(letter) %}{% for a in axes %}, {{ letter }}{{ a }}{% endfor %}{% endmacro %}
{% if TAPS == 4 %}
{% include "include/cubic.glsl" %}
{% endif %}

// a / b, correctly rounded. A GPU's own division may be off by a bit, which would move a point that
// lies on the border of two elements into the other one.
float ratio(int a, int b) {
  if (a == 0 || b == 0) return 0.0;
  int whole = a / b, rest = a % b, shift = 0;
  for (; whole < 1 << 24; shift++) {
    whole = 2 * whole + 2 * rest / b;
    rest = 2 * rest % b;
  }
  return ldexp(float((whole + 1) / 2), 1 - shift);
}

float element(int n, int c{{ each("int p") }}) {
{% for a in axes %}
#if TAPS == 1
  precise float point{{ a }} = (float(p{{ a }}) + {{ shift }}) * {{ steps[a] }};
  int at{{ a }} = min(int(point{{ a }}), {{ x.shape[2 + a] }} - 1);
{% if is_nearest_2d %}
  // In a small image, PyTorch copies or doubles an axis of such a length, whatever its factor.
  if ({{ space[0] }} + {{ space[1] }} <= 128) {
    if ({{ space[a] }} == {{ x.shape[2 + a] }}) at{{ a }} = p{{ a }};
    if ({{ space[a] }} == 2 * {{ x.shape[2 + a] }}) at{{ a }} = p{{ a }} / 2;
  }
{% endif %}
#else
  float point{{ a }} = (float(p{{ a }}) + {{ shift }}) * {{ steps[a] }} - {{ shift }};
#if TAPS == 2
  // An axis that keeps its length is copied, whatever its scale factor.
  point{{ a }} = {{ space[a] }} == {{ x.shape[2 + a] }} ? float(p{{ a }}) : max(point{{ a }}, 0.0);
  vec2 weights{{ a }} = vec2(1.0 - fract(point{{ a }}), fract(point{{ a }}));
#else
  vec4 weights{{ a }} = cubic_weights(fract(point{{ a }}));
#endif
  int first{{ a }} = int(floor(point{{ a }})) - (TAPS / 2 - 1);
#endif
{% endfor %}

#if TAPS == 1
  return x_load(n, c{{ each("at") }});
#else
  float total = 0.0;
{% for a in axes %}
  for (int k{{ a }} = 0; k{{ a }} < TAPS; k{{ a }}++) {
    int at{{ a }} = clamp(first{{ a }} + k{{ a }}, 0, {{ x.shape[2 + a] }} - 1);
{% endfor %}
    total += x_load(n, c{{ each("at") }}){% for a in axes %} * weights{{ a }}[k{{ a }}]{% endfor %};
  {{ "}" * axes | length }}
  return total;
#endif
}

{% include "include/each_element.glsl" %}
