// out[b, head, s, key] = SCALE * q[b, s, head] . k[b, key, head / SHARING], or -inf where masked.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; out: [B, H, S, L]. One row offers too little work for a
// thread to each tile, so a cluster of threads shares the sums over D for four keys.
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}

void main() {
  int key = 4 * (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID), s = GROUP.y, b = GROUP.z / H, head = GROUP.z % H;
  if (s >= S || b >= B) return;

  vec4 products = vec4(0.0);
  for (int d = 4 * THREAD_IN_CLUSTER; d < D && key < L; d += 4 * CLUSTER_SIZE) {
    vec4 query = q_load4(b, s, head, d);
    [[unroll]] for (int i = 0; i < 4; i++) {
      products[i] += dot(query, k_load4(b, min(key + i, L - 1), head / SHARING, d));
    }
  }

  vec4 scores;
  [[unroll]] for (int i = 0; i < 4; i++) scores[i] = score(b, head, s, key + i, cluster_sum(products[i]));
  if (THREAD_IN_CLUSTER == 0 && key < L) out_store4(b, head, s, key, scores);
}
