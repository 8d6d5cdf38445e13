// out[b, head, s, key] = SCALE * q[b, s, head] . k[b, key, head / SHARING], or -inf where masked.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; out: [B, H, S, L]. A thread computes four rows by four
// keys, so each texel that it reads is used four times.
{% include "include/score.glsl" %}

void main() {
  int key = 4 * GLOBAL.x, s = 4 * GLOBAL.y, b = GROUP.z / H, head = GROUP.z % H;
  if (key >= L || s >= S || b >= B) return;

  mat4 products = mat4(0.0);
  int depth = key < visible_keys(s + 4) ? D : 0;  // a tile in the future needs no sums
  for (int d = 0; d < depth; d += 4) {
    mat4 queries, keys;
    [[unroll]] for (int i = 0; i < 4; i++) {
      queries[i] = q_load4(b, min(s + i, S - 1), head, d);
      keys[i] = k_load4(b, min(key + i, L - 1), head / SHARING, d);
    }
    products += transpose(keys) * queries;
  }

  for (int row = 0; row < min(4, S - s); row++) {
    vec4 scores;
    [[unroll]] for (int i = 0; i < 4; i++) scores[i] = score(b, head, s + row, key + i, products[row][i]);
    out_store4(b, head, s + row, key, scores);
  }
}
