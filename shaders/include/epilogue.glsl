{% set parts = PARTS | default(1) %}
{% set number = "int" if INT8_LENGTH is defined else "float" %}
// What follows the product (a bias, an activation, a residual) is applied before it is stored.
{{ out.type }} finish(int batch, int m, int n{% for part in range(parts) %}, {{ number }} product{{ part }}{% endfor %}) {
{% for binding in bindings if binding.name in operands %}
  {{ binding.type }} {{ binding.name }} = {{ binding.name }}_load(batch, m, n);
{% endfor %}
  {{ out.type }} result;
  {{ epilogue | indent(2) }}
  return result;
}
{% if store_four | default(false) %}

void finish4(int batch, int m, int n, {{ "ivec4" if number == "int" else "vec4" }} products) {
  if (m >= M || n >= N) return;
  {{ out.type4 }} results = {{ out.type4 }}(0);
  [[unroll]] for (int lane = 0; lane < 4; lane++) {
    if (n + lane < N) results[lane] = finish(batch, m, n + lane, products[lane]);
  }
  out_store4(batch, m, n, results);
}
{% endif %}
