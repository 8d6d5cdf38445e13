// out[b, head, s, key] = SCALE * q[b, s, head] . k[b, key, head / SHARING], or -inf where masked.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; out: [B, H, S, L]. A workgroup owns 64 rows by 64 keys,
// and stages 32 elements of each in shared memory at a time. A thread sums eight rows by four keys.
{% include "include/score.glsl" %}

// Transposed: an element holds four rows, or four keys, at one d.
shared vec4 queries[32][16], keys[32][16];

void main() {
  int first_key = 64 * GROUP.x, first_s = 64 * GROUP.y, b = GROUP.z / H, head = GROUP.z % H;
  if (first_key >= L || first_s >= S || b >= B) return;
  int across = THREAD % 16, down = THREAD / 16;

  mat4 products[2] = {mat4(0.0), mat4(0.0)};
  bool seen = first_key < visible_keys(first_s + 64) && first_key + 64 > first_visible_key(first_s);
  int depth = seen ? D : 0;  // a tile that is all masked needs no sums
  for (int start = 0; start < depth; start += 32) {
    int quad = THREAD / 8, column = 4 * (THREAD % 8), d = start + column;
    mat4 qs, ks;
    [[unroll]] for (int i = 0; i < 4; i++) {
      int s = first_s + 4 * quad + i, key = first_key + 4 * quad + i;
      qs[i] = s < S && d < D ? q_load4(b, s, head, d) : vec4(0.0);
      ks[i] = key < L && d < D ? k_load4(b, key, head / SHARING, d) : vec4(0.0);
    }
    [[unroll]] for (int i = 0; i < 4; i++) {
      queries[column + i][quad] = transpose(qs)[i];
      keys[column + i][quad] = transpose(ks)[i];
    }
    barrier();
    for (int i = 0; i < min(32, D); i++) {
      products[0] += outerProduct(keys[i][across], queries[i][down]);
      products[1] += outerProduct(keys[i][across], queries[i][down + 8]);
    }
    barrier();
  }

  int key = first_key + 4 * across;
  {{ gpu_unroll }} for (int row = 0; row < 8; row++) {
    int s = first_s + 4 * down + row / 4 * 32 + row % 4;
    vec4 scores;
    [[unroll]] for (int i = 0; i < 4; i++) scores[i] = score(b, head, s, key + i, products[row / 4][row % 4][i]);
    if (s < S && key < L) out_store4(b, head, s, key, scores);
  }
}
