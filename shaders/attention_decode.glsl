// out[b, 0, head] = sum over key of softmax(scores)[key] * values[b, key, head / SHARING], for one row.
//
// q: [B, 1, H, D]; keys: [B, L, KV_HEADS, D]; values: [B, L, KV_HEADS, DV]; out: [B, 1, H, DV]. One
// row would leave a GPU idle, so the keys are shared out: among PARTITIONS workgroups, and in each
// among clusters, whose threads hold eight elements of a head each. Every cluster keeps an online
// softmax, as in attention_flash.glsl, for TILE_ROWS heads that share a KV head.
{% if k %}
// The step's own k and v, [B, 1, KV_HEADS, D], are the last key. They are written to the caches
// here, and never read back, so no workgroup waits for another.
{% endif %}
{% set cluster_type = "vec4" %}
{% include "include/cluster.glsl" %}
{% include "include/score.glsl" %}
{% include "include/partitions.glsl" %}
{% if cosine %}
{% set turned = ["q", "k"] %}
{% include "include/rotation.glsl" %}
{% for name, epsilon in epsilons %}
#define {{ name | upper }}_EPSILON {{ "%.9e" % epsilon }}
{% endfor %}
{% endif %}

#define CLUSTERS (THREADS / CLUSTER_SIZE)
#define TEXELS ((DV + 3) / 4)
#define OWN (8 * THREAD_IN_CLUSTER)  // a thread's first element in a head
#define WITHIN(depth) (depth == 8 * CLUSTER_SIZE || OWN < depth)

shared vec2 cluster_statistics[TILE_ROWS][CLUSTERS];
shared vec4 cluster_sums[TILE_ROWS][CLUSTERS][2 * CLUSTER_SIZE + 1];
shared bool is_last;

mat2x4 queries[TILE_ROWS], sums[TILE_ROWS];
float peaks[TILE_ROWS], totals[TILE_ROWS];

// Halves stay packed until they are used. That saves registers, and nothing waits for them sooner.
{% if halves %}
#define Held uvec4
#define HELD_KEY keys_load_halves
#define HELD_VALUE values_load_halves
#define UNPACKED(held) unpack_eight(held)
{% else %}
#define Held mat2x4
#define HELD_KEY keys_load2x4
#define HELD_VALUE values_load2x4
#define UNPACKED(held) held
{% endif %}
Held own_keys[4], own_values[4];

// A thread's eight elements of a head, rotated by the function `turned`.
#define TURNED(turned, b, head) mat2x4( \
    WITHIN(D) ? turned(b, 0, head, OWN, 0) : vec4(0.0), \
    WITHIN(D) && (D % 8 == 0 || OWN + 4 < D) ? turned(b, 0, head, OWN + 4, 0) : vec4(0.0))

// The rotation has applied an RMS norm's weight, and this is the rest of that norm.
float norm_factor(mat2x4 plain, float epsilon) {
  return inversesqrt(cluster_sum(vec4(dot8(plain, plain))).x / float(D) + epsilon);
}

mat2x4 new_q(int b, int head) {
  mat2x4 plain = WITHIN(D) ? q_load2x4(b, 0, head, OWN) : mat2x4(0.0), result = plain;
#if HAS_COSINE
  result = TURNED(turned_q, b, head);
#endif
#ifdef Q_EPSILON
  result *= norm_factor(plain, Q_EPSILON);
#endif
  return result;
}

// A cluster takes four keys in each pass. Those past the end get no weight and no value.
void fetch(int b, int key_head, int start) {
  {{ gpu_unroll }} for (int i = 0; i < 4; i++) {
    int wanted = start + i * CLUSTERS + CLUSTER_ID, key = min(wanted, CACHED_KEYS - 1);
    own_keys[i] = WITHIN(D) ? HELD_KEY(b, key, key_head, OWN) : Held(0);
    own_values[i] = WITHIN(DV) && key == wanted ? HELD_VALUE(b, key, key_head, OWN) : Held(0);
  }
}

void add_keys(int b, int head, int row, int start) {
  vec4 scores;
  [[unroll]] for (int i = 0; i < 4; i++) scores[i] = dot8(queries[row], UNPACKED(own_keys[i]));
  scores = cluster_sum(scores);
  [[unroll]] for (int i = 0; i < 4; i++) {
    int key = start + i * CLUSTERS + CLUSTER_ID;
    scores[i] = key < CACHED_KEYS ? score(b, head, 0, key, scores[i]) : -INFINITY;
  }
  float peak = max(peaks[row], max4(scores)), shrink = exp(peaks[row] - peak);
  vec4 weights = exp(scores - peak);
  peaks[row] = peak;
  totals[row] = totals[row] * shrink + sum4(weights);
  sums[row] *= shrink;
  [[unroll]] for (int i = 0; i < 4; i++) sums[row] += weights[i] * UNPACKED(own_values[i]);
}
{% if k %}

// The new key and value are rounded as their caches will hold them.
#define AS_KEY(four) {{ roundings[0] }}(four)
#define AS_VALUE(four) {{ roundings[1] }}(four)

mat2x4 new_k(int b, int head) {
  mat2x4 plain = WITHIN(D) ? k_load2x4(b, 0, head, OWN) : mat2x4(0.0), result = plain;
#if HAS_COSINE
  result = TURNED(turned_k, b, head);
#endif
#ifdef K_EPSILON
  result *= norm_factor(plain, K_EPSILON);
#endif
  return result;
}

void add_new_key(int b, int first_head) {
  int key_head = first_head / SHARING;
  mat2x4 key = new_k(b, key_head), value = WITHIN(DV) ? v_load2x4(b, 0, key_head, OWN) : mat2x4(0.0);
  key = mat2x4(AS_KEY(key[0]), AS_KEY(key[1]));
  value = mat2x4(AS_VALUE(value[0]), AS_VALUE(value[1]));
  [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
    float own_score = SCALE * cluster_sum(vec4(dot8(queries[row], key))).x;
    // No `continue` here or below: threads that take one need not rejoin the next cluster_sum.
    if (CLUSTER_ID == 0) {
      peaks[row] = max(own_score, LOWEST);
      totals[row] = exp(own_score - peaks[row]);
      sums[row] = totals[row] * value;
    }
  }
  if (CLUSTER_ID != 0 || first_head % SHARING != 0) return;
  [[unroll]] for (int i = 0; i < 2; i++) {
    if (OWN + 4 * i < D) k_out_store4(b, 0, key_head, OWN + 4 * i, key[i]);
    if (OWN + 4 * i < DV) v_out_store4(b, 0, key_head, OWN + 4 * i, value[i]);
  }
}
{% endif %}

#define OWN_CLUSTERS ((CLUSTERS + CLUSTER_SIZE - 1) / CLUSTER_SIZE)
JOINER(join_clusters, OWN_CLUSTERS)

void store_part(int b, int head, int texel, Part part, int partitions) {
#if HAS_OUT
  if (partitions == 1) { store_result(b, head, 4 * texel, part); return; }
#endif
#if HAS_PARTIAL
  partial_store4(b, head, GROUP.y, 4 + 4 * texel, part.sums);
  if (texel == 0) partial_store4(b, head, GROUP.y, 0, vec4(part.peak, part.total, 0.0, 0.0));
#endif
}

// Joins the workgroup's clusters. Each now takes one texel, and its threads share the others' parts.
void store_rows(int b, int first_head, int partitions) {
  [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
    if (THREAD_IN_CLUSTER == 0) cluster_statistics[row][CLUSTER_ID] = vec2(peaks[row], totals[row]);
    [[unroll]] for (int i = 0; i < 2; i++) cluster_sums[row][CLUSTER_ID][2 * THREAD_IN_CLUSTER + i] = sums[row][i];
  }
  barrier();
  for (int first = 0; first < TILE_ROWS * TEXELS; first += CLUSTERS) {
    int own = min(first + CLUSTER_ID, TILE_ROWS * TEXELS - 1), row = own / TEXELS, texel = own % TEXELS;
    Part parts[OWN_CLUSTERS];
    [[unroll]] for (int i = 0; i < OWN_CLUSTERS; i++) {
      int wanted = i * CLUSTER_SIZE + THREAD_IN_CLUSTER, at = min(wanted, CLUSTERS - 1);
      vec2 statistics = cluster_statistics[row][at];
      parts[i] = Part(wanted < CLUSTERS ? statistics.x : -INFINITY, statistics.y, cluster_sums[row][at][texel]);
    }
    Part part = join_clusters(parts);
    if (THREAD_IN_CLUSTER == 0 && own == first + CLUSTER_ID) store_part(b, first_head + row, texel, part, partitions);
  }
}

void main() {
  int first_head = GROUP.x * TILE_ROWS, key_head = first_head / SHARING, b = GROUP.z;
  int start = GROUP.y * PASS_KEYS, partitions = partitions_for(CACHED_KEYS);
  if (GROUP.y >= partitions || first_head >= H || b >= B || S == 0) return;

  if (start < CACHED_KEYS) fetch(b, key_head, start);  // first, since it takes the longest
  [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
    queries[row] = new_q(b, first_head + row);
    peaks[row] = LOWEST, totals[row] = 0.0, sums[row] = mat2x4(0.0);
  }
{% if k %}
  if (GROUP.y == partitions - 1) add_new_key(b, first_head);
{% endif %}
  while (start < CACHED_KEYS) {
    {{ gpu_unroll }} for (int row = 0; row < TILE_ROWS; row++) add_keys(b, first_head + row, row, start);
    start += partitions * PASS_KEYS;
    if (start < CACHED_KEYS) fetch(b, key_head, start);
  }
  store_rows(b, first_head, partitions);

#if HAS_ARRIVALS
  // The workgroup that finishes last joins the partitions, which saves a dispatch.
  if (partitions == 1) return;
  int counter = arrivals_offset(b, first_head);
  memoryBarrierBuffer();
  barrier();
  if (THREAD == 0) is_last = atomicAdd(arrivals_data[counter], 1) == partitions - 1;
  barrier();
  if (!is_last) return;
  memoryBarrierBuffer();
  if (THREAD == 0) arrivals_data[counter] = 0;  // for the next call
  for (int first = 0; first < TILE_ROWS * TEXELS; first += CLUSTERS) {
    int own = min(first + CLUSTER_ID, TILE_ROWS * TEXELS - 1), head = first_head + own / TEXELS, d = 4 * (own % TEXELS);
    Part whole = merged(b, head, d, partitions);
    if (THREAD_IN_CLUSTER == 0 && own == first + CLUSTER_ID) store_result(b, head, d, whole);
  }
#endif
}
