// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV]. The online
// softmax of attention_flash.glsl, with both products on KHR cooperative matrices. A workgroup holds
// TILE_ROWS rows of one head, FRAGMENT_M to a subgroup. Which thread holds which element of a matrix
// is the driver's secret, so scores pass through shared memory, to a cluster of threads for each row.
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}
{% include "include/fragments.glsl" %}

#define ROW CLUSTER_ID
#define FIRST_ROW (int(gl_SubgroupID) * FRAGMENT_M)
#define OWN_WORDS (TILE_KEYS / 8 / CLUSTER_SIZE)
// Tiles hold words of eight halves. The spare one in each row spreads rows over the memory banks.
#define KEY_PITCH (DEPTH / 8 + 1)
#define VALUE_PITCH (VALUE_DEPTH / 8 + 1)
#define WEIGHT_PITCH (TILE_KEYS / 8 + 1)
#define SCORE_PITCH (TILE_KEYS / 4 + 1)

shared uvec4 keys[TILE_KEYS * KEY_PITCH], values[TILE_KEYS * VALUE_PITCH], weights[TILE_ROWS * WEIGHT_PITCH];
shared vec4 scores[TILE_ROWS * SCORE_PITCH];
shared float factors[TILE_ROWS];
Sums sums[VALUE_DEPTH / FRAGMENT_N];
{% set tiles = [("keys", "k", DEPTH // 8, "D"), ("values", "v", VALUE_DEPTH // 8, "DV")] %}
{% for tile, _, words, _ in tiles %}
uvec4 next_{{ tile }}[(TILE_KEYS * {{ words }} + THREADS - 1) / THREADS];
{% endfor %}

// Keys past the end repeat the last, which saves a branch here. `stage` puts zeros in their place.
void fetch(int b, int key_head, int start, int end) {
{% for tile, binding, words, depth in tiles %}
  {{ gpu_unroll }} for (int i = 0; i < next_{{ tile }}.length(); i++) {
    int key = min(start + (THREAD + i * THREADS) / {{ words }}, end - 1), d = 8 * ((THREAD + i * THREADS) % {{ words }});
    bool inside = {{ depth }} == 8 * {{ words }} || d < {{ depth }};
    next_{{ tile }}[i] = inside ? {{ binding }}_load_halves(b, key, key_head, d) : uvec4(0);
  }
{% endfor %}
}

void stage(int count) {
{% for tile, _, words, _ in tiles %}
  {{ gpu_unroll }} for (int i = 0; i < next_{{ tile }}.length(); i++) {
    int at = THREAD + i * THREADS;
    if (at < TILE_KEYS * {{ words }}) {{ tile }}[at + at / {{ words }}] = mix(uvec4(0), next_{{ tile }}[i], bvec4(at / {{ words }} < count));
  }
{% endfor %}
}

void main() {
  // Late rows see the most keys, so they start first.
  int head = GROUP.x, b = GROUP.z, first_s = ((S + TILE_ROWS - 1) / TILE_ROWS - 1 - GROUP.y) * TILE_ROWS, s = first_s + ROW;
  if (first_s < 0 || head >= H || b >= B) return;
  int start = first_visible_key(first_s) / TILE_KEYS * TILE_KEYS, end = visible_keys(first_s + TILE_ROWS);
  if (start < end) fetch(b, head / SHARING, start, end);

  // The queries borrow the weights' memory on their way into matrices.
  Left queries[DEPTH / FRAGMENT_K];
  [[unroll]] for (int first = 0; first < DEPTH; first += TILE_KEYS) {
    {{ gpu_unroll }} for (int i = 0; i < OWN_WORDS; i++) {
      int word = THREAD_IN_CLUSTER * OWN_WORDS + i, d = first + 8 * word;
      weights[ROW * WEIGHT_PITCH + word] = s < S && d < D ? q_load_halves(b, s, head, d) : uvec4(0);
    }
    barrier();
    [[unroll]] for (int d = first; d < min(first + TILE_KEYS, DEPTH); d += FRAGMENT_K) {
      coopMatLoad(queries[d / FRAGMENT_K], weights, FIRST_ROW * WEIGHT_PITCH + (d - first) / 8, WEIGHT_PITCH, BY_ROWS);
    }
    barrier();
  }
  float peak = LOWEST, total = 0.0;
  [[unroll]] for (int j = 0; j < sums.length(); j++) sums[j] = Sums(0.0);

  for (; start < end; start += TILE_KEYS) {
    stage(end - start);
    barrier();
    if (start + TILE_KEYS < end) fetch(b, head / SHARING, start + TILE_KEYS, end);

    {{ gpu_unroll }} for (int key = 0; key < TILE_KEYS; key += FRAGMENT_N) {
      Sums products = Sums(0.0);
      [[unroll]] for (int i = 0; i < queries.length(); i++) {
        Right block;
        coopMatLoad(block, keys, key * KEY_PITCH + i * FRAGMENT_K / 8, KEY_PITCH, BY_COLUMNS);
        products = coopMatMulAdd(queries[i], block, products);
      }
      coopMatStore(products, scores, FIRST_ROW * SCORE_PITCH + key / 4, SCORE_PITCH, BY_ROWS);
    }
    barrier();

    vec4 own[2 * OWN_WORDS], highest = vec4(peak);
    bool unmasked = {{ "false" if mask else "sees_all(first_s, TILE_ROWS, start, TILE_KEYS)" }};
    int first = THREAD_IN_CLUSTER * own.length();
    {{ gpu_unroll }} for (int i = 0; i < own.length(); i++) own[i] = scores[ROW * SCORE_PITCH + first + i];
    if (unmasked) {
      {{ gpu_unroll }} for (int i = 0; i < own.length(); i++) own[i] *= SCALE;
    } else {
      {{ gpu_unroll }} for (int i = 0; i < 4 * own.length(); i++) own[i / 4][i % 4] = score(b, head, s, start + 4 * first + i, own[i / 4][i % 4]);
    }
    {{ gpu_unroll }} for (int i = 0; i < own.length(); i++) highest = max(highest, own[i]);
    float new_peak = cluster_max(max4(highest)), shrink = exp(peak - new_peak);
    peak = new_peak;
    total *= shrink;
    {{ gpu_unroll }} for (int i = 0; i < OWN_WORDS; i++) {
      mat2x4 eight = mat2x4(exp(own[2 * i] - peak), exp(own[2 * i + 1] - peak));
      weights[ROW * WEIGHT_PITCH + THREAD_IN_CLUSTER * OWN_WORDS + i] = pack_eight(eight);
      total += sum4(eight[0] + eight[1]);
    }
    if (THREAD_IN_CLUSTER == 0) factors[ROW] = shrink;
    barrier();

    Sums shrinks;  // with a stride of 0, every column is the same
    coopMatLoad(shrinks, factors, FIRST_ROW, 0, BY_COLUMNS);
    [[unroll]] for (int j = 0; j < sums.length(); j++) sums[j] *= shrinks;
    {{ gpu_unroll }} for (int key = 0; key < TILE_KEYS; key += FRAGMENT_K) {
      Left block;
      coopMatLoad(block, weights, FIRST_ROW * WEIGHT_PITCH + key / 8, WEIGHT_PITCH, BY_ROWS);
      [[unroll]] for (int j = 0; j < sums.length(); j++) {
        Right rows;
        coopMatLoad(rows, values, key * VALUE_PITCH + j * FRAGMENT_N / 8, VALUE_PITCH, BY_ROWS);
        sums[j] = coopMatMulAdd(block, rows, sums[j]);
      }
    }
    barrier();
  }

  // The sums leave through the scores' memory.
  total = cluster_sum(total);
  [[unroll]] for (int first = 0; first < VALUE_DEPTH; first += TILE_KEYS) {
    [[unroll]] for (int d = first; d < min(first + TILE_KEYS, VALUE_DEPTH); d += FRAGMENT_N) {
      coopMatStore(sums[d / FRAGMENT_N], scores, FIRST_ROW * SCORE_PITCH + (d - first) / 4, SCORE_PITCH, BY_ROWS);
    }
    barrier();
    for (int texel = THREAD_IN_CLUSTER; texel < TILE_KEYS / 4 && first + 4 * texel < DV && s < S; texel += CLUSTER_SIZE) {
      out_store4(b, s, head, first + 4 * texel, total == 0.0 ? vec4(0.0) : scores[ROW * SCORE_PITCH + texel] / total);
    }
    barrier();
  }
}
