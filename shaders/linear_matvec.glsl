// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), for very few rows m.
//
// x: [B, M, K]; w: [B, PARTS * N, K]; out: [B, M, N]. Each weight is used once, so memory sets the
// speed. A cluster of threads walks along COLUMNS rows of w together, CHUNK weights to a thread,
// which makes neighbouring threads read neighbouring bytes.
#ifdef EPSILON
// An RMS norm of x is merged in: its weight scales x, and its divisor scales the sum.
#endif
{% set cluster_type = "Number4" %}
{% include "include/operands.glsl" %}
{% include "include/cluster.glsl" %}
{% include "include/epilogue.glsl" %}

#define Result4 {{ out.type4 }}
#define PRODUCTS (PARTS * COLUMNS)
#define SUM(i) sums[(i) / 4][(i) % 4]

// The i'th four elements of the chunk of x that starts at k, and of the norm's weight.
{% if CHUNK == 4 %}
#define INPUT4(batch, m, k, i) input4(batch, m, k)
#define NORM_WEIGHT4(k, i) norm_weight_load4(k)
{% else %}
#define INPUT4(batch, m, k, i) x_load2x4(batch, m, k + i / 2 * 8)[i % 2]
#define NORM_WEIGHT4(k, i) norm_weight_load2x4(k + i / 2 * 8)[i % 2]
{% endif %}

// A chunk of weights stays packed, in one register for each 32 bits, until it is used.
{% if CHUNK == 4 %}
#define Chunk Number4
#define ZEROS Chunk(0)
Chunk load_chunk(int batch, int n, int k) { return weight4(batch, n, k); }
Number chunk_product(Chunk chunk, Number4 inputs[1]) { return dot4(inputs[0], chunk); }
{% elif scales %}
struct Chunk { ivec4 words; float scale; };
#define ZEROS Chunk(ivec4(0), 0.0)
Chunk load_chunk(int batch, int n, int k) { return Chunk(w_load4(batch, n, k >> 3), scales_load(n, divide(k, GROUP_SIZE))); }

float chunk_product(Chunk chunk, vec4 inputs[8]) {
  vec4 sums = vec4(0.0);
  [[unroll]] for (int i = 0; i < 8; i++) {
    int word = i / 2, pair = 2 * (i % 2);
    vec4 low = inputs[2 * word], high = inputs[2 * word + 1];
    sums += vec4(low[pair], high[pair], low[pair + 1], high[pair + 1]) * crossed_nibbles(uint(chunk.words[word]) >> 4 * pair);
  }
  return dot(sums, vec4(1.0, 1.0, 1.0 / 16.0, 1.0 / 16.0)) * chunk.scale;
}
{% else %}
#define Chunk uvec4
#define ZEROS Chunk(0)
Chunk load_chunk(int batch, int n, int k) { return w_load_halves(batch, n, k); }

float chunk_product(Chunk chunk, vec4 inputs[2]) { return dot8(mat2x4(inputs[0], inputs[1]), unpack_eight(chunk)); }
{% endif %}

void main() {
  int first = (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID) * COLUMNS, m = GROUP.y, batch = GROUP.z;
  if (m >= M || batch >= B) return;

  Number4 sums[PRODUCTS / 4 + 1];  // after the products comes the sum of x's squares
  [[unroll]] for (int i = 0; i <= PRODUCTS / 4; i++) sums[i] = Number4(0);

#if FEW_PASSES
  {{ gpu_unroll }}
#endif
  for (int start = 0; start < K; start += CHUNK * CLUSTER_SIZE) {
    // With no branch among them, all the loads can start at once. So a thread past the end reads
    // the first chunk again, and takes zeros instead. Clusters past the last column repeat it.
    int k = start + CHUNK * THREAD_IN_CLUSTER;
    bool inside = K % (CHUNK * CLUSTER_SIZE) == 0 || k < K;
    if (!inside) k = 0;
    Chunk chunks[PRODUCTS];
    [[unroll]] for (int i = 0; i < PRODUCTS; i++) {
      chunks[i] = load_chunk(batch, i / COLUMNS * N + min(first + i % COLUMNS, N - 1), k);
      if (!inside) chunks[i] = ZEROS;
    }
    Number4 inputs[CHUNK / 4];
    [[unroll]] for (int i = 0; i < CHUNK / 4; i++) {
      inputs[i] = mix(Number4(0), INPUT4(batch, m, k, i), bvec4(inside));
#ifdef EPSILON
      SUM(PRODUCTS) += dot(inputs[i], inputs[i]);
#endif
#if HAS_NORM_WEIGHT
      inputs[i] *= NORM_WEIGHT4(k, i);
#endif
    }
{% if scales %}
    load_fence();
{% endif %}
    [[unroll]] for (int i = 0; i < PRODUCTS; i++) SUM(i) += chunk_product(chunks[i], inputs);
  }

#ifdef EPSILON
  [[unroll]] for (int i = 0; i <= PRODUCTS / 4; i++) sums[i] = cluster_sum(sums[i]);
  float scale = inversesqrt(SUM(PRODUCTS) / float(K) + EPSILON);
#else
  [[unroll]] for (int i = 0; 4 * i < PRODUCTS; i++) sums[i] = cluster_sum(sums[i]);
  Number scale = 1;
#endif
  if (THREAD_IN_CLUSTER != 0 || first >= N) return;

  Result4 results = Result4(0);
  [[unroll]] for (int i = 0; i < COLUMNS; i++) {
    int n = min(first + i, N - 1);
#define PRODUCT(part) scale * SUM(part * COLUMNS + i)
    results[i % 4] = finish(batch, m, n, EACH_PART(PRODUCT));
{% if COLUMNS < 4 %}
    if (first + i < N) out_store(batch, m, n, results[i]);
{% else %}
    if (i % 4 == 3 && first + i - 3 < N) out_store4(batch, m, first + i - 3, results);
{% endif %}
  }
}
