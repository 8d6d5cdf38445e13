{% set parts = PARTS | default(1) %}
// What follows the product (a bias, an activation, a residual) is applied before it is stored.
float finish(int batch, int m, int n{% for part in range(parts) %}, float product{{ part }}{% endfor %}) {
{% for binding in bindings if binding.name in operands %}
  {{ binding.type }} {{ binding.name }} = {{ binding.name }}_load(batch, m, n);
{% endfor %}
  float result;
  {{ epilogue | indent(2) }}
  return result;
}
{% if store_four | default(false) %}

void finish4(int batch, int m, int n, vec4 products) {
  if (m >= M || n >= N) return;
  [[unroll]] for (int lane = 0; lane < 4; lane++) {
    if (n + lane < N) products[lane] = finish(batch, m, n + lane, products[lane]);
  }
  out_store4(batch, m, n, products);
}
{% endif %}
