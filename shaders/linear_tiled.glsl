// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k])
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N]. A workgroup owns a square tile of out. It copies
// TILE_K columns of x and w to shared memory at a time, and each thread sums an 8 x 8 patch, so a
// value read from memory is used TILE_M times. Runs on any device.
{% set store_four = true %}
{% include "include/weights.glsl" %}
{% include "include/epilogue.glsl" %}

#define SIDE (TILE_M / 8)  // threads along each edge of the tile

// Transposed: an element holds four rows at one k.
shared vec4 x_tile[TILE_K][TILE_M / 4], w_tile[TILE_K][TILE_N / 4];

void main() {
  int first_m = GROUP.x * TILE_M, first_n = GROUP.y * TILE_N, batch = GROUP.z;
  if (first_m >= M || batch >= {{ out.shape[0] }}) return;
  int down = THREAD / SIDE, across = THREAD % SIDE;

  mat4 sums[2][2];
  [[unroll]] for (int i = 0; i < 4; i++) sums[i / 2][i % 2] = mat4(0.0);

  for (int start = 0; start < K; start += TILE_K) {
    for (int block = THREAD; block < TILE_M / 4 * TILE_K / 4; block += THREADS) {
      int quad = block / (TILE_K / 4), column = 4 * (block % (TILE_K / 4)), k = start + column;
      mat4 xs, ws;
      {{ gpu_unroll }} for (int i = 0; i < 4; i++) {
        int m = first_m + 4 * quad + i, n = first_n + 4 * quad + i;
        xs[i] = m < M && k < K ? x_load4(batch, m, k) : vec4(0.0);
        ws[i] = n < N && k < K ? weight4(batch, n, k) : vec4(0.0);
      }
      xs = transpose(xs);
      ws = transpose(ws);
      [[unroll]] for (int i = 0; i < 4; i++) {
        x_tile[column + i][quad] = xs[i];
        w_tile[column + i][quad] = ws[i];
      }
    }
    barrier();
    for (int k = 0; k < TILE_K; k++) {
      [[unroll]] for (int i = 0; i < 4; i++) {
        sums[i / 2][i % 2] += outerProduct(w_tile[k][across + i % 2 * SIDE], x_tile[k][down + i / 2 * SIDE]);
      }
    }
    barrier();
  }

  {{ gpu_unroll }} for (int i = 0; i < 4; i++) {
    int m = first_m + 4 * (down + i / 2 * SIDE), n = first_n + 4 * (across + i % 2 * SIDE);
    {{ gpu_unroll }} for (int row = 0; row < 4; row++) finish4(batch, m + row, n, sums[i / 2][i % 2][row]);
  }
}
