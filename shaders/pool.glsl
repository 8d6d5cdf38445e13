// out[n, c, p...] = the maximum of x[n, c] over window p, the place of that maximum, or the average
//
// x: [N, C, *space]; out: [N, C, *output space]. Window p starts at p * stride - padding. An
// adaptive pool cuts each axis into nearly equal windows instead, which may overlap by one.
{% set axes = range(space | length) %}
{% macro each(letter) %}{% for a in axes %}, {{ letter }}{{ a }}{% endfor %}{% endmacro %}

{{ out.type }} element(int n, int c{{ each("int p") }}) {
  int count = 1;
{% for a in axes %}
{% set length = x.shape[2 + a] %}
{% if window %}
  int start{{ a }} = p{{ a }} * {{ window.stride[a] }} - {{ window.padding[a] }};
  int end{{ a }} = min(start{{ a }} + {{ window.spans[a] }}, {{ length }} + {{ window.padding[a] }});
{% if counts_padding %}
  count *= end{{ a }} - start{{ a }};
{% endif %}
  while (start{{ a }} < 0) start{{ a }} += {{ window.dilation[a] }};
  end{{ a }} = min(end{{ a }}, {{ length }});
{% else %}
  int start{{ a }} = divide(p{{ a }} * {{ length }}, {{ space[a] }});
  int end{{ a }} = divide((p{{ a }} + 1) * {{ length }} + {{ space[a] }} - 1, {{ space[a] }});
{% endif %}
{% if not counts_padding %}
  count *= end{{ a }} - start{{ a }};
{% endif %}
{% endfor %}

  float total = 0.0, peak = -INFINITY;
  int place = 0{% for a in axes %} + start{{ a }} * {{ pitch[a] }}{% endfor %};
{% for a in axes %}
  for (int at{{ a }} = start{{ a }}; at{{ a }} < end{{ a }}; at{{ a }} += {{ window.dilation[a] if window else 1 }})
{% endfor %}
  {
    float value = x_load(n, c{{ each("at") }});
    total += value;
    if (value > peak || isnan(value)) {
      peak = value;
      place = 0{% for a in axes %} + at{{ a }} * {{ pitch[a] }}{% endfor %};
    }
  }
  return {{ out.type }}({{ result }});
}

{% include "include/each_element.glsl" %}
