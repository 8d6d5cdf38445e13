// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), for very few rows m.
//
// x: [B, M, K]; w: [B, PARTS * N, K]; out: [B, M, N]. Each weight is used once, so memory sets the
// speed. A cluster of threads walks along COLUMNS rows of w together, CHUNK weights to a thread,
// which makes neighbouring threads read neighbouring bytes.
#ifdef EPSILON
// An RMS norm of x is merged in: its weight scales x, and its divisor scales the sum.
#endif
{% set cluster_type = "Number" %}
{% include "include/operands.glsl" %}
{% include "include/cluster.glsl" %}
{% include "include/epilogue.glsl" %}

Number chunk_product(int batch, int n, int k, Number4 inputs[CHUNK / 4]) {
{% if CHUNK == 32 %}
  uvec4 words = uvec4(w_load4(batch, n, k >> 3));
  vec4 sums = vec4(0.0);
  [[unroll]] for (int i = 0; i < 8; i++) sums += inputs[i] * unpack_nibbles(words[i / 2] >> 16 * (i % 2));
  return sum4(sums) * scales_load(n, divide(k, GROUP_SIZE));
{% elif CHUNK == 8 %}
  uvec4 words = w_words[w_offset(batch, n, k) >> 3];
  return dot(inputs[0], unpack_halves(words.xy)) + dot(inputs[1], unpack_halves(words.zw));
{% else %}
  return dot4(inputs[0], weight4(batch, n, k));
{% endif %}
}

void main() {
  int first = (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID) * COLUMNS, m = GROUP.y, batch = GROUP.z;
  if (m >= M || batch >= {{ out.shape[0] }}) return;

  Number sums[PARTS][COLUMNS], squares = 0;
  [[unroll]] for (int i = 0; i < PARTS * COLUMNS; i++) sums[i / COLUMNS][i % COLUMNS] = 0;

  // A count that all threads share lets the compiler unroll, and so start all the loads at once.
  {{ gpu_unroll ~ " " if K is integer and K <= 8 * CHUNK * CLUSTER_SIZE else "" }}for (int start = 0; start < K; start += CHUNK * CLUSTER_SIZE) {
    int k = start + CHUNK * THREAD_IN_CLUSTER;
    if (k >= K) break;
    Number4 inputs[CHUNK / 4];
    [[unroll]] for (int i = 0; i < CHUNK / 4; i++) {
      inputs[i] = input4(batch, m, k + 4 * i);
#ifdef EPSILON
      squares += dot(inputs[i], inputs[i]);
#endif
#if HAS_NORM_WEIGHT
      inputs[i] *= norm_weight_load4(k + 4 * i);
#endif
    }
    [[unroll]] for (int i = 0; i < PARTS * COLUMNS; i++) {
      // Clusters past the last column repeat it, and store nothing.
      int n = i / COLUMNS * N + min(first + i % COLUMNS, N - 1);
      sums[i / COLUMNS][i % COLUMNS] += chunk_product(batch, n, k, inputs);
    }
  }

#ifdef EPSILON
  float scale = inversesqrt(cluster_sum(squares) / float(K) + EPSILON);
#else
  Number scale = 1;
#endif
  [[unroll]] for (int i = 0; i < PARTS * COLUMNS; i++) {
    sums[i / COLUMNS][i % COLUMNS] = scale * cluster_sum(sums[i / COLUMNS][i % COLUMNS]);
  }
  if (THREAD_IN_CLUSTER != 0 || first >= N) return;

  {{ out.type4 }} results = {{ out.type4 }}(0);
  [[unroll]] for (int i = 0; i < COLUMNS; i++) {
    if (first + i >= N) break;
    results[i] = finish(batch, m, first + i{% for part in range(PARTS) %}, sums[{{ part }}][i]{% endfor %});
{% if COLUMNS < 4 %}
    out_store(batch, m, first + i, results[i]);
{% endif %}
  }
{% if COLUMNS == 4 %}
  out_store4(batch, m, first, results);
{% endif %}
}
