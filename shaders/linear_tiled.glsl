// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k])
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N]. A workgroup owns a square tile of out. It copies
// TILE_K columns of x and w to shared memory at a time, and each thread sums an 8 x 8 patch, so a
// value read from memory is used TILE_M times. Runs on any device, for floats or int8.
{% set store_four = true %}
{% include "include/operands.glsl" %}
{% include "include/epilogue.glsl" %}

#define SIDE (TILE_M / 8)  // threads along each edge of the tile

// Transposed: an element holds four rows at one k.
shared Number4 x_tile[TILE_K][TILE_M / 4], w_tile[TILE_K][TILE_N / 4];

void main() {
  int first_m = GROUP.x * TILE_M, first_n = GROUP.y * TILE_N, batch = GROUP.z;
  if (first_m >= M || batch >= {{ out.shape[0] }}) return;
  int down = THREAD / SIDE, across = THREAD % SIDE;

  Number4 sums[8][2];  // two groups of four rows, each with two groups of four columns
  [[unroll]] for (int i = 0; i < 16; i++) sums[i / 2][i % 2] = Number4(0);

  for (int start = 0; start < K; start += TILE_K) {
    for (int block = THREAD; block < TILE_M / 4 * TILE_K / 4; block += THREADS) {
      int quad = block / (TILE_K / 4), column = 4 * (block % (TILE_K / 4)), k = start + column;
      Number4 xs[4], ws[4];
      {{ gpu_unroll }} for (int i = 0; i < 4; i++) {
        int m = first_m + 4 * quad + i, n = first_n + 4 * quad + i;
        xs[i] = m < M && k < K ? input4(batch, m, k) : Number4(0);
        ws[i] = n < N && k < K ? weight4(batch, n, k) : Number4(0);
      }
      [[unroll]] for (int i = 0; i < 4; i++) {
        x_tile[column + i][quad] = Number4(xs[0][i], xs[1][i], xs[2][i], xs[3][i]);
        w_tile[column + i][quad] = Number4(ws[0][i], ws[1][i], ws[2][i], ws[3][i]);
      }
    }
    barrier();
    for (int k = 0; k < TILE_K; k++) {
      Number4 xs[2] = {x_tile[k][down], x_tile[k][down + SIDE]};
      Number4 ws[2] = {w_tile[k][across], w_tile[k][across + SIDE]};
      [[unroll]] for (int i = 0; i < 16; i++) sums[i / 2][i % 2] += times(ws[i % 2], xs[i / 8][i / 2 % 4]);
    }
    barrier();
  }

  {{ gpu_unroll }} for (int i = 0; i < 16; i++) {
    int m = first_m + 4 * (down + i / 8 * SIDE) + i / 2 % 4, n = first_n + 4 * (across + i % 2 * SIDE);
    finish4(batch, m, n, sums[i / 2][i % 2]);
  }
}
