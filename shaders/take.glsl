// out[i] = x[at0, at1, ...], where each `at` is a part of i, or index[i]
//
// The index tensors arrive broadcast to out's shape. This is gather, index_select and x[indices].
{% set rank = bindings[1].shape | length %}
{% set position %}{% for axis in range(rank) %}i{{ axis }}{{ "" if loop.last else ", " }}{% endfor %}{% endset %}
{% set escape = "return " ~ out.type ~ "(0);" %}
{{ out.type }} element({{ position | replace("i", "int i") }}) {
{% include "include/lookup.glsl" %}
  return x_load(at{{ range(places | length) | join(", at") }});
}

{% include "include/each_element.glsl" %}
