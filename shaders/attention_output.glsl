// out[b, s, head, d] = sum over key of weights[b, head, s, key] * v[b, key, head / SHARING, d]
//
// weights: [B, H, S, L]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV]. A cluster of threads shares
// the keys for one texel of TILE_ROWS rows: many threads and one row to decode, the reverse to
// prefill.
{% set mask = none %}
{% set cluster_type = "vec4" %}
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}

void main() {
  int texels = (DV + 3) / 4, cluster = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
  int s = cluster / texels * TILE_ROWS, d = 4 * (cluster % texels), head = GROUP.y, b = GROUP.z;
  if (head >= H || b >= B) return;

  vec4 sums[TILE_ROWS];
  [[unroll]] for (int row = 0; row < TILE_ROWS; row++) sums[row] = vec4(0.0);
  int end = s < S ? visible_keys(s + TILE_ROWS) : 0;
  for (int key = 4 * (first_visible_key(s) / 4 + THREAD_IN_CLUSTER); key < end; key += 4 * CLUSTER_SIZE) {
    mat4 values;
    [[unroll]] for (int i = 0; i < 4; i++) {
      values[i] = key + i < end ? v_load4(b, key + i, head / SHARING, d) : vec4(0.0);
    }
    [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
      sums[row] = multiply_add(values, weights_load4(b, head, min(s + row, S - 1), key), sums[row]);
    }
  }

  [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
    vec4 total = cluster_sum(sums[row]);
    if (THREAD_IN_CLUSTER == 0 && s + row < S) out_store4(b, s + row, head, d, total);
  }
}
