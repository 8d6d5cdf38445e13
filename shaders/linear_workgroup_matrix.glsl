// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), on the matrix units.
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N], all buffers with aligned rows, but out may be a texture.
// With cooperative matrix 2 a whole workgroup holds one matrix, and the driver stages and pipelines its loads.
{% include "include/tensor_layouts.glsl" %}
{% include "include/epilogue.glsl" %}

float finish_element(const in uint row, const in uint column, const in float product) {
  int m = GROUP.x * TILE_M + int(row), n = GROUP.y * TILE_N + int(column);
  return finish(GROUP.z, min(m, M - 1), min(n, N - 1), product);
}

{% if out.format.is_texture %}
void store_texel(int row, int column, vec4 values) {
  int m = GROUP.x * TILE_M + row, n = GROUP.y * TILE_N + column;
  if (m < M && n < N) out_store4(GROUP.z, m, n, values);
}
{% set stored_rows, stored_columns = "TILE_M", "TILE_N" %}
{% include "include/matrix_texels.glsl" %}

{% endif %}
#define STEP(k) { \
  Matrix(float16_t, TILE_M, TILE_K, A) xs; \
  Matrix(float16_t, TILE_K, TILE_N, B) ws; \
  coopMatLoadTensorNV(xs, x_data, x_start, sliceTensorLayoutNV(x_layout, first_m, TILE_M, k, TILE_K)); \
  coopMatLoadTensorNV(ws, w_data, w_start, sliceTensorLayoutNV(w_layout, first_n, TILE_N, k, TILE_K), TRANSPOSED); \
  sums = coopMatMulAdd(xs, ws, sums); \
}

void main() {
  int first_m = GROUP.x * TILE_M, first_n = GROUP.y * TILE_N, batch = GROUP.z;
  if (first_m >= M || batch >= {{ out.shape[0] }}) return;
  uint x_start = aligned(x_offset(batch, 0, 0)), x_pitch = aligned(x_offset(0, 1, 0) - x_offset(0, 0, 0));
  uint w_start = aligned(w_offset(batch, 0, 0)), w_pitch = aligned(w_offset(0, 1, 0) - w_offset(0, 0, 0));
  Matrix(float, TILE_M, TILE_N, Accumulator) sums = Matrix(float, TILE_M, TILE_N, Accumulator)(0.0);

  // Tiles that touch no edge skip the bounds checks. Where no tile can, that code is left out,
  // since it costs registers even when it does not run.
  bool inside = (M % TILE_M == 0 || first_m + TILE_M <= M) && (N % TILE_N == 0 || first_n + TILE_N <= N);
  int k = 0;
  if (inside) {
    Unclamped x_layout = UNCLAMPED(M, K, x_pitch), w_layout = UNCLAMPED(N, K, w_pitch);
    // The driver overlaps loads with products only within one pass of a loop.
    [[dont_unroll]] for (; k + 8 * TILE_K <= K; k += 8 * TILE_K) {
      [[unroll]] for (int i = 0; i < 8; i++) STEP(k + i * TILE_K)
    }
    [[dont_unroll]] for (; k + TILE_K <= K; k += TILE_K) STEP(k)
  }
  if (!inside || K % TILE_K != 0) {
    Clamped x_layout = CLAMPED(M, K, x_pitch), w_layout = CLAMPED(N, K, w_pitch);
    [[dont_unroll]] for (; k < K; k += TILE_K) STEP(k)
  }

  coopMatPerElementNV(sums, sums, finish_element);
{% if out.format.is_texture %}
  store_texels(Texels(sums));
{% else %}
  {% set Stored = "Matrix(%s, TILE_M, TILE_N, Accumulator)" % ("float16_t" if out.format.stored.itemsize == 2 else "float") %}
  {{ Stored }} results = {{ Stored }}(sums);
  uint start = aligned(out_offset(batch, 0, 0)), pitch = aligned(out_offset(0, 1, 0) - out_offset(0, 0, 0));
  if (inside) {
    coopMatStoreTensorNV(results, out_data, start, sliceTensorLayoutNV(UNCLAMPED(M, N, pitch), first_m, TILE_M, first_n, TILE_N));
  } else {
    coopMatStoreTensorNV(results, out_data, start, sliceTensorLayoutNV(CLAMPED(M, N, pitch), first_m, TILE_M, first_n, TILE_N));
  }
{% endif %}
}
