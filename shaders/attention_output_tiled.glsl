// out[b, s, head, d] = sum over key of weights[b, head, s, key] * v[b, key, head / SHARING, d]
//
// weights: [B, H, S, L]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV]. attention_output.glsl for many
// rows: a matrix product for each head, of which a workgroup owns TILE_M rows by TILE_N elements.
{% set mask = none %}
{% set right_along_columns = true %}
{% include "include/floats.glsl" %}
{% include "include/score.glsl" %}

int first_s, first_d, b, head, end;

vec4 left4(int row, int key) { return key < end ? weights_load4(b, head, min(first_s + row, S - 1), key) : vec4(0.0); }
vec4 right4(int column, int key) {
  return key < end && first_d + column < DV ? v_load4(b, key, head / SHARING, first_d + column) : vec4(0.0);
}
{% include "include/tiles.glsl" %}

void main() {
  // Late rows see the most keys, so they start first.
  first_s = ((S + TILE_M - 1) / TILE_M - 1 - GROUP.y) * TILE_M;
  head = GROUP.x % H, first_d = GROUP.x / H * TILE_N, b = GROUP.z, end = visible_keys(first_s + TILE_M);
  if (first_s < 0 || b >= B) return;

  sum_tile(first_visible_key(first_s) / 4 * 4, end);

  {{ gpu_unroll }} for (int i = 0; i < 2 * ROWS; i++) {
    int s = first_s + own_row(i / 2), d = first_d + own_column(i % 2);
    if (s < S && d < DV) out_store4(b, s, head, d, sums[i / 2][i % 2]);
  }
}
