{% set number = "int" if INT8_LENGTH is defined else "float" %}
{% set given = bindings | selectattr("name", "in", operands) | list %}
{% macro products(type="") %}{% for part in range(PARTS) %}{{ ", " if part else "" }}{{ type }}product{{ part }}{% endfor %}{% endmacro %}
// What follows the product (a bias, an activation, a residual) is applied before it is stored.
{{ out.type }} finish_values({{ products(number ~ " ") }}{% for x in given %}, {{ x.type }} {{ x.name }}{% endfor %}) {
  {{ out.type }} result;
  {{ epilogue | indent(2) }}
  return result;
}
{% if store_four | default(false) %}

void finish4(int batch, int m, int n, {{ "ivec4" if number == "int" else "vec4" }} products) {
  if (m >= M || n >= N) return;
{% for x in given %}
  {{ x.type4 }} {{ x.name }} = {{ x.name }}_load4(batch, m, n);
{% endfor %}
  {{ out.type4 }} results = {{ out.type4 }}(0);
  [[unroll]] for (int i = 0; i < 4; i++) {
    if (N % 4 == 0 || n + i < N) results[i] = finish_values(products[i]{% for x in given %}, {{ x.name }}[i]{% endfor %});
  }
  out_store4(batch, m, n, results);
}
{% else %}

// f(0), f(1) and so on: a product for each of the matrices that are stacked in w.
#define EACH_PART(f) {% for part in range(PARTS) %}{{ ", " if part else "" }}f({{ part }}){% endfor +%}

{{ out.type }} finish(int batch, int m, int n, {{ products(number ~ " ") }}) {
  return finish_values({{ products() }}{% for x in given %}, {{ x.name }}_load(batch, m, n){% endfor %});
}
{% endif %}
