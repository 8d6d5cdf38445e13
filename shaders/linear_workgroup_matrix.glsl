// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), on the matrix units.
//
// x: [B, M, K]; w: [B, PARTS * N, K]; out: [B, M, N], all buffers with aligned rows, but out may be a texture.
// With cooperative matrix 2 a whole workgroup holds one matrix, and the driver stages and pipelines its loads.
{% include "include/tensor_layouts.glsl" %}
{% include "include/epilogue.glsl" %}

#define Sums Matrix(float, TILE_M, TILE_N, Accumulator)
// Bounds checks slow every load, so a tile that would cross an edge moves back inside it.
#define FIRST_M {{ "min(GROUP.x * TILE_M, M - TILE_M)" if whole_m else "(GROUP.x * TILE_M)" }}
#define FIRST_N {{ "min(GROUP.y * TILE_N, N - TILE_N)" if whole_n else "(GROUP.y * TILE_N)" }}

float finish_element(const in uint row, const in uint column{% for part in range(PARTS) %}, const in float product{{ part }}{% endfor %}) {
  int m = FIRST_M + int(row), n = FIRST_N + int(column);
  return finish(GROUP.z, {{ "m" if whole_m else "min(m, M - 1)" }}, {{ "n" if whole_n else "min(n, N - 1)" }}{% for part in range(PARTS) %}, product{{ part }}{% endfor %});
}

{% if out.format.is_texture %}
#define TEXEL_PITCH (TILE_N / 4 + 2)  // the two spare texels spread rows over the memory banks
#define Texels Matrix(float16_t, TILE_M, TILE_N, Accumulator)
shared f16vec4 texels[TILE_M * TEXEL_PITCH];

// Which thread holds which element is the driver's secret, and a texel must be written whole, so
// the tile passes through shared memory.
void store_texels(Texels results) {
  coopMatStore(results, texels, 0, TEXEL_PITCH, gl_CooperativeMatrixLayoutRowMajor);
  barrier();
  // A texture's neighbours in memory form a patch, so threads go down eight rows, then across.
  const int across = TILE_N / 4;
  [[unroll]] for (int pass = 0; pass < TILE_M * across; pass += THREADS) {
    int at = pass + THREAD, row = at / (8 * across) * 8 + at % 8, texel = at / 8 % across;
    int m = FIRST_M + row, n = FIRST_N + 4 * texel;
    bool own = row < TILE_M && m >= GROUP.x * TILE_M && m < M && n >= GROUP.y * TILE_N && n < N;
    if (own) out_store4(GROUP.z, m, n, vec4(texels[row * TEXEL_PITCH + texel]));
  }
}

{% endif %}
#define STEP(k, X_LAYOUT, W_LAYOUT) { \
  Matrix(float16_t, TILE_M, TILE_K, A) xs; \
  coopMatLoadTensorNV(xs, x_data, x_start, sliceTensorLayoutNV(X_LAYOUT(M, K, x_pitch), FIRST_M, TILE_M, k, TILE_K)); \
  [[unroll]] for (int part = 0; part < PARTS; part++) { \
    Matrix(float16_t, TILE_K, TILE_N, B) ws; \
    coopMatLoadTensorNV(ws, w_data, w_start, \
        sliceTensorLayoutNV(W_LAYOUT(PARTS * N, K, w_pitch), part * N + FIRST_N, TILE_N, k, TILE_K), TRANSPOSED); \
    sums[part] = coopMatMulAdd(xs, ws, sums[part]); \
  } \
}
#define WHOLE_STEP(k) STEP(k, {{ "UNCLAMPED" if whole_m else "CLAMPED" }}, {{ "UNCLAMPED" if whole_n else "CLAMPED" }})

void main() {
  int own_m = GROUP.x * TILE_M, own_n = GROUP.y * TILE_N, batch = GROUP.z;
  if (own_m >= M || own_n >= N || batch >= {{ out.shape[0] }}) return;
  uint x_start = aligned(x_offset(batch, 0, 0)), x_pitch = aligned(x_offset(0, 1, 0) - x_offset(0, 0, 0));
  uint w_start = aligned(w_offset(batch, 0, 0)), w_pitch = aligned(w_offset(0, 1, 0) - w_offset(0, 0, 0));
  Sums sums[PARTS];
  [[unroll]] for (int part = 0; part < PARTS; part++) sums[part] = Sums(0.0);

  // The driver overlaps loads with products only within one pass of a loop.
  const int pass = UNROLL * TILE_K;
  [[dont_unroll]] for (int k = 0; k + pass <= K; k += pass) {
    [[unroll]] for (int i = 0; i < UNROLL; i++) WHOLE_STEP(k + i * TILE_K)
  }
  {{ "[[unroll]]" if K is integer else "[[dont_unroll]]" }} for (int k = K / pass * pass; k + TILE_K <= K; k += TILE_K) WHOLE_STEP(k)
  if (K % TILE_K != 0) STEP(K / TILE_K * TILE_K, CLAMPED, CLAMPED)

  Sums finished;
  coopMatPerElementNV(finished, sums[0], finish_element{% for part in range(1, PARTS) %}, sums[{{ part }}]{% endfor %});
{% if out.format.is_texture %}
  store_texels(Texels(finished));
{% else %}
  {% set Stored = "Matrix(%s, TILE_M, TILE_N, Accumulator)" % ("float16_t" if out.format.stored.itemsize == 2 else "float") %}
  {{ Stored }} results = {{ Stored }}(finished);
  uint start = aligned(out_offset(batch, own_m, own_n)), pitch = aligned(out_offset(0, 1, 0) - out_offset(0, 0, 0));
  if ((M % TILE_M == 0 || own_m + TILE_M <= M) && (N % TILE_N == 0 || own_n + TILE_N <= N)) {
    coopMatStoreTensorNV(results, out_data, start, UNCLAMPED(TILE_M, TILE_N, pitch));
  } else {
    // What a tile gained by moving lies at negative indices here, and is dropped.
    Clamped own = CLAMPED(M - own_m, N - own_n, pitch);
    coopMatStoreTensorNV(results, out_data, start, sliceTensorLayoutNV(own, FIRST_M - own_m, TILE_M, FIRST_N - own_n, TILE_N));
  }
{% endif %}
}
