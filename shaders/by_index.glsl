// out[batch, row, column] = f(row, column, x[batch, row, column])
//
// Ranges, identity matrices and triangles. Only the triangles have an x, of out's shape.
{{ out.type }} element(int batch, int row, int column) {
{% if x %}
  {{ x.type }} x = x_load(batch, row, column);
{% endif %}
  return {{ value }};
}

{% include "include/each_element.glsl" %}
