// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV]. A workgroup
// walks its PARTITION_KEYS of the keys a tile at a time, for TILE_ROWS pairs (s, head) that share a
// KV head; a cluster of threads serves each pair. The softmax is online: a cluster keeps its
// highest score so far, and shrinks its sums whenever that rises. No score is stored.
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}
{% set key_texels = (largest(D) + 3) // 4 %}
{% set value_texels = (largest(DV) + 3) // 4 %}

#define KEY_TEXELS {{ key_texels }}
#define VALUE_TEXELS {{ value_texels }}
#define OWN_KEYS (TILE_KEYS / CLUSTER_SIZE)
#define OWN_TEXELS ((VALUE_TEXELS + CLUSTER_SIZE - 1) / CLUSTER_SIZE)

// The spare texel in each row of `keys` spreads rows over the memory banks.
shared vec4 queries[TILE_ROWS][KEY_TEXELS], keys[TILE_KEYS][KEY_TEXELS + 1], values[TILE_KEYS][VALUE_TEXELS];
shared float weights[TILE_ROWS][TILE_KEYS];

void main() {
  int b = GROUP.z / KV_HEADS, key_head = GROUP.z % KV_HEADS, row = GROUP.y * TILE_ROWS + CLUSTER_ID;
  int s = row / SHARING, head = key_head * SHARING + row % SHARING;
  int first = GROUP.x * PARTITION_KEYS;
  int end = min(first + PARTITION_KEYS, visible_keys(((GROUP.y + 1) * TILE_ROWS - 1) / SHARING + 1));
  if (b >= B || first >= max(L, 1)) return;

  for (int i = THREAD_IN_CLUSTER; i < KEY_TEXELS; i += CLUSTER_SIZE) {
    queries[CLUSTER_ID][i] = s < S && 4 * i < D ? q_load4(b, s, head, 4 * i) : vec4(0.0);
  }
  float peak = -INFINITY, total = 0.0;
  vec4 sums[OWN_TEXELS];
  [[unroll]] for (int i = 0; i < OWN_TEXELS; i++) sums[i] = vec4(0.0);

  for (int start = max(first, first_visible_key(GROUP.y * TILE_ROWS / SHARING) / TILE_KEYS * TILE_KEYS); start < end; start += TILE_KEYS) {
{% for tile, binding, texels, depth in [("keys", "k", "KEY_TEXELS", "D"), ("values", "v", "VALUE_TEXELS", "DV")] %}
    {{ gpu_unroll }} for (int pass = 0; pass < TILE_KEYS * {{ texels }}; pass += THREADS) {
      int key = (pass + THREAD) / {{ texels }}, i = (pass + THREAD) % {{ texels }};
      bool inside = start + key < end && 4 * i < {{ depth }};
      if (key < TILE_KEYS) {{ tile }}[key][i] = inside ? {{ binding }}_load4(b, start + key, key_head, 4 * i) : vec4(0.0);
    }
{% endfor %}
    barrier();

    float scores[OWN_KEYS], highest = peak;
    [[unroll]] for (int own = 0; own < OWN_KEYS; own++) {
      int key = own * CLUSTER_SIZE + THREAD_IN_CLUSTER;
      vec4 products = vec4(0.0);
      for (int i = 0; i < KEY_TEXELS; i++) products += queries[CLUSTER_ID][i] * keys[key][i];
      scores[own] = score(b, head, s, start + key, sum4(products));
      highest = max(highest, scores[own]);
    }
    highest = cluster_max(highest);
    float base = highest == -INFINITY ? 0.0 : highest;  // -inf - -inf would be NaN
    float shrink = exp(peak - base);
    peak = highest;
    total *= shrink;
    [[unroll]] for (int own = 0; own < OWN_KEYS; own++) {
      float weight = exp(scores[own] - base);
      weights[CLUSTER_ID][own * CLUSTER_SIZE + THREAD_IN_CLUSTER] = weight;
      total += weight;
    }
    barrier();

    [[unroll]] for (int own = 0; own < OWN_TEXELS; own++) {
      int i = min(own * CLUSTER_SIZE + THREAD_IN_CLUSTER, VALUE_TEXELS - 1);
      sums[own] *= shrink;
      for (int key = 0; key < TILE_KEYS; key++) sums[own] += weights[CLUSTER_ID][key] * values[key][i];
    }
    barrier();
  }

  total = cluster_sum(total);
  if (s >= S) return;
  [[unroll]] for (int own = 0; own < OWN_TEXELS; own++) {
    int d = 4 * (own * CLUSTER_SIZE + THREAD_IN_CLUSTER);
#if HAS_OUT
    if (d < DV) out_store4(b, s, head, d, total == 0.0 ? vec4(0.0) : sums[own] / total);
#else
    if (d < DV) partial_store4(b, head, GROUP.x, d, sums[own]);
#endif
  }
#if !HAS_OUT
  // attention_merge.glsl joins the partitions.
  if (THREAD_IN_CLUSTER < 2) totals_store(b, head, GROUP.x, THREAD_IN_CLUSTER, THREAD_IN_CLUSTER == 0 ? peak : total);
#endif
}
