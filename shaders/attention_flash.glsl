// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV]. A workgroup
// walks the keys a tile at a time, for TILE_ROWS pairs (s, head) that share a KV head. A cluster of
// threads serves four such rows, one in each component of a vector. The softmax is online: a cluster
// keeps its highest scores so far, and shrinks its sums whenever they rise. No score is stored.
{% set cluster_type = "vec4" %}
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}

#define KEY_TEXELS {{ (largest(D) + 3) // 4 }}
#define VALUE_TEXELS {{ (largest(DV) + 3) // 4 }}
#define OWN_KEYS (TILE_KEYS / CLUSTER_SIZE)
#define OWN_TEXELS ((VALUE_TEXELS + CLUSTER_SIZE - 1) / CLUSTER_SIZE)

// The spare vectors spread rows over the memory banks.
shared vec4 queries[TILE_ROWS / 4][4 * KEY_TEXELS + 1], weights[TILE_ROWS / 4][TILE_KEYS + 1];
shared vec4 keys[TILE_KEYS][KEY_TEXELS + 1], values[TILE_KEYS][VALUE_TEXELS];

#define FOUR(row, at) mat4(row[at], row[at + 1], row[at + 2], row[at + 3])

void main() {
  // Late rows see the most keys, so they start first.
  int first_row = ((S * SHARING + TILE_ROWS - 1) / TILE_ROWS - 1 - GROUP.y) * TILE_ROWS, key_head = GROUP.x, b = GROUP.z;
  if (first_row < 0 || key_head >= KV_HEADS || b >= B) return;
  ivec4 rows = first_row + 4 * CLUSTER_ID + ivec4(0, 1, 2, 3), s = rows / SHARING, head = key_head * SHARING + rows % SHARING;
  int end = visible_keys((first_row + TILE_ROWS - 1) / SHARING + 1);

  for (int i = THREAD_IN_CLUSTER; i < KEY_TEXELS; i += CLUSTER_SIZE) {
    mat4 block;
    [[unroll]] for (int row = 0; row < 4; row++) block[row] = s[row] < S && 4 * i < D ? q_load4(b, s[row], head[row], 4 * i) : vec4(0.0);
    [[unroll]] for (int d = 0; d < 4; d++) queries[CLUSTER_ID][4 * i + d] = transpose(block)[d];
  }
  vec4 peak = vec4(LOWEST), total = vec4(0.0);
  mat4 sums[OWN_TEXELS];  // a column for each element of a texel
  [[unroll]] for (int i = 0; i < OWN_TEXELS; i++) sums[i] = mat4(0.0);

  for (int start = first_visible_key(first_row / SHARING) / TILE_KEYS * TILE_KEYS; start < end; start += TILE_KEYS) {
{% for tile, binding, texels, depth in [("keys", "k", "KEY_TEXELS", "D"), ("values", "v", "VALUE_TEXELS", "DV")] %}
    {{ gpu_unroll }} for (int pass = 0; pass < TILE_KEYS * {{ texels }}; pass += THREADS) {
      int key = (pass + THREAD) / {{ texels }}, i = (pass + THREAD) % {{ texels }};
      vec4 texel = 4 * i < {{ depth }} ? {{ binding }}_load4(b, min(start + key, end - 1), key_head, 4 * i) : vec4(0.0);
      if (pass + THREADS <= TILE_KEYS * {{ texels }} || key < TILE_KEYS) {{ tile }}[key][i] = mix(vec4(0.0), texel, bvec4(start + key < end));
    }
{% endfor %}
    barrier();

    vec4 scores[OWN_KEYS], highest = peak;
    [[unroll]] for (int own = 0; own < OWN_KEYS; own++) scores[own] = vec4(0.0);
    for (int i = 0; i < KEY_TEXELS; i++) {
      mat4 block = FOUR(queries[CLUSTER_ID], 4 * i);
      [[unroll]] for (int own = 0; own < OWN_KEYS; own++) {
        scores[own] = multiply_add(block, keys[own * CLUSTER_SIZE + THREAD_IN_CLUSTER][i], scores[own]);
      }
    }
    {{ gpu_unroll }} for (int own = 0; own < OWN_KEYS; own++) {
      int key = start + own * CLUSTER_SIZE + THREAD_IN_CLUSTER;
      [[unroll]] for (int row = 0; row < 4; row++) scores[own][row] = score(b, head[row], s[row], key, scores[own][row]);
      highest = max(highest, scores[own]);
    }
    highest = cluster_max(highest);
    vec4 shrink = exp(peak - highest);
    peak = highest;
    total *= shrink;
    [[unroll]] for (int own = 0; own < OWN_KEYS; own++) {
      vec4 weight = exp(scores[own] - peak);
      weights[CLUSTER_ID][own * CLUSTER_SIZE + THREAD_IN_CLUSTER] = weight;
      total += weight;
    }
    barrier();

    [[unroll]] for (int own = 0; own < OWN_TEXELS; own++) sums[own] = matrixCompMult(sums[own], mat4(shrink, shrink, shrink, shrink));
    for (int key = 0; key < TILE_KEYS; key++) {
      [[unroll]] for (int own = 0; own < OWN_TEXELS; own++) {
        sums[own] += outerProduct(weights[CLUSTER_ID][key], values[key][min(own * CLUSTER_SIZE + THREAD_IN_CLUSTER, VALUE_TEXELS - 1)]);
      }
    }
    barrier();
  }

  total = cluster_sum(total);
  {{ gpu_unroll }} for (int own = 0; own < OWN_TEXELS; own++) {
    int d = 4 * (own * CLUSTER_SIZE + THREAD_IN_CLUSTER);
    [[unroll]] for (int row = 0; row < 4; row++) {
      vec4 result = total[row] == 0.0 ? vec4(0.0) : transpose(sums[own])[row] / total[row];
      if (s[row] < S && d < DV) out_store4(b, s[row], head[row], d, result);
    }
  }
}
