// out[start + step * j] = x[j], for each piece x; FILL where no piece lies
//
// The pieces have out's rank, and the first that covers an element gives it. Concatenation,
// constant padding and replacing a slice are all of this form.
{{ out.type }} element({% for axis in range(rank) %}int i{{ axis }}{{ "" if loop.last else ", " }}{% endfor %}) {
{% for starts, step in places %}
{% set x, cut = bindings[loop.index0], dict(starts) %}
  {
    bool inside = true;
{% for axis, start in starts %}
    int j{{ axis }} = i{{ axis }} - {{ start }};
    inside = inside && uint(j{{ axis }}) < uint({{ x.shape[axis] * step }});
{% if step > 1 %}
    inside = inside && uint(j{{ axis }}) % {{ step }}u == 0u;
    j{{ axis }} = divide(j{{ axis }}, {{ step }});
{% endif %}
{% endfor %}
    if (inside) return {{ x.name }}_load({% for axis in range(rank) %}{{ "j" if axis in cut else "i" }}{{ axis }}{{ "" if loop.last else ", " }}{% endfor %});
  }
{% endfor %}
  return FILL;
}

{% include "include/each_element.glsl" %}
