// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k])
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N]. A workgroup owns a tile of out, which it sums through
// shared memory: see include/tiles.glsl. Runs on any device, for floats or int8.
{% set store_four = true %}
{% include "include/operands.glsl" %}
{% include "include/epilogue.glsl" %}

#define FIRST_M (GROUP.x * TILE_M)
#define FIRST_N (GROUP.y * TILE_N)
#define WITHIN(k) (K % TILE_K == 0 || k < K)

// Rows past an edge repeat the last one, and their sums are never stored.
Number4 left4(int row, int k) { return WITHIN(k) ? input4(GROUP.z, min(FIRST_M + row, M - 1), k) : Number4(0); }
Number4 right4(int column, int k) { return WITHIN(k) ? weight4(GROUP.z, min(FIRST_N + column, N - 1), k) : Number4(0); }
{% include "include/tiles.glsl" %}

void main() {
  if (FIRST_M >= M || FIRST_N >= N || GROUP.z >= {{ out.shape[0] }}) return;
  sum_tile(0, K);
  {{ gpu_unroll }} for (int i = 0; i < 2 * ROWS; i++) {
    finish4(GROUP.z, FIRST_M + own_row(i / 2), FIRST_N + own_column(i % 2), sums[i / 2][i % 2]);
  }
}
