{% include "include/own_texel.glsl" %}

// A thread fills one texel of the output by calling `element` for each of its lanes.
void main() {
  int i0 = own_texel().x, column = own_texel().y;
  if (i0 >= OUT_ROWS) return;
  {{ out.type4 }} results = {{ out.type4 }}(0);
  for (int lane = 0; lane < min(4, OUT_COLUMNS - column); lane++) {
    int i1 = column + lane;
    results[lane] = element({% for index in element_index %}{{ index }}{{ "" if loop.last else ", " }}{% endfor %});
  }
  out_store4(i0, column, results);
}
