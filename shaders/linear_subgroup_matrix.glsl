// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), on the matrix units.
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N]. As in linear_tiled.glsl, a workgroup owns a tile and
// stages its operands in shared memory, here as halves. Each of its four subgroups sums a quarter
// of the tile in KHR cooperative matrices, in fp32.
{% set store_four = true %}
{% set eight_weights = true %}
{% include "include/weights.glsl" %}
{% include "include/epilogue.glsl" %}
{% include "include/fragments.glsl" %}

#define DOWN (TILE_M / 2 / FRAGMENT_M)
#define ACROSS (TILE_N / 2 / FRAGMENT_N)
#define WORDS (TILE_K / 8)  // of eight halves
#define PITCH (WORDS + 1)   // the spare one spreads rows over the memory banks
#define LOADS(rows) ((rows * WORDS + THREADS - 1) / THREADS)

shared uvec4 x_tile[TILE_M * PITCH], w_tile[TILE_N * PITCH];
shared vec4 results[4 * FRAGMENT_M * FRAGMENT_N / 4];
uvec4 next_x[LOADS(TILE_M)], next_w[LOADS(TILE_N)];

int row_of(int load) { return (THREAD + load * THREADS) / WORDS; }

// Rows past an edge repeat the last one, and their sums are never stored.
void fetch(int start) {
  int k = start + 8 * (THREAD % WORDS);
  bool inside = K % TILE_K == 0 || k < K;
  {{ gpu_unroll }} for (int i = 0; i < LOADS(TILE_M); i++) {
    next_x[i] = inside ? x_load_halves(GROUP.z, min(GROUP.x * TILE_M + row_of(i), M - 1), k) : uvec4(0);
  }
  {{ gpu_unroll }} for (int i = 0; i < LOADS(TILE_N); i++) {
    next_w[i] = inside ? fetch_weights(GROUP.z, min(GROUP.y * TILE_N + row_of(i), N - 1), k) : uvec4(0);
  }
}

void main() {
  if (GROUP.x * TILE_M >= M || GROUP.y * TILE_N >= N || GROUP.z >= {{ out.shape[0] }}) return;
  int subgroup = int(gl_SubgroupID);
  int own_m = subgroup / 2 * (TILE_M / 2), own_n = subgroup % 2 * (TILE_N / 2);

  Sums sums[DOWN * ACROSS];
  [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0.0);

  if (K > 0) fetch(0);
  for (int start = 0; start < K; start += TILE_K) {
    {{ gpu_unroll }} for (int i = 0; i < LOADS(TILE_M); i++) {
      if (TILE_M * WORDS % THREADS == 0 || row_of(i) < TILE_M) x_tile[row_of(i) * PITCH + THREAD % WORDS] = next_x[i];
    }
    {{ gpu_unroll }} for (int i = 0; i < LOADS(TILE_N); i++) {
      if (TILE_N * WORDS % THREADS == 0 || row_of(i) < TILE_N) w_tile[row_of(i) * PITCH + THREAD % WORDS] = as_halves(next_w[i]);
    }
    barrier();
    if (start + TILE_K < K) fetch(start + TILE_K);  // it arrives while this tile is summed
    {{ gpu_unroll }} for (int k = 0; k < TILE_K; k += FRAGMENT_K) {
      Right ws[ACROSS];
      [[unroll]] for (int j = 0; j < ACROSS; j++) {
        coopMatLoad(ws[j], w_tile, (own_n + j * FRAGMENT_N) * PITCH + k / 8, PITCH, BY_COLUMNS);
      }
      [[unroll]] for (int i = 0; i < DOWN; i++) {
        Left xs;
        coopMatLoad(xs, x_tile, (own_m + i * FRAGMENT_M) * PITCH + k / 8, PITCH, BY_ROWS);
        [[unroll]] for (int j = 0; j < ACROSS; j++) {
          sums[i * ACROSS + j] = coopMatMulAdd(xs, ws[j], sums[i * ACROSS + j]);
        }
      }
    }
    barrier();
  }

  // Which thread holds which element is the driver's secret, so sums pass through shared memory.
  const int quads = FRAGMENT_N / 4, count = FRAGMENT_M * quads;
  [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++) {
    coopMatStore(sums[i], results, subgroup * count, quads, BY_ROWS);
    barrier();
    int m = GROUP.x * TILE_M + own_m + i / ACROSS * FRAGMENT_M, n = GROUP.y * TILE_N + own_n + i % ACROSS * FRAGMENT_N;
    {{ gpu_unroll }} for (int pass = 0; pass < count; pass += SUBGROUP_SIZE) {
      int at = pass + int(gl_SubgroupInvocationID);
      if (at < count) finish4(GROUP.z, m + at / quads, n + 4 * (at % quads), results[subgroup * count + at]);
    }
    barrier();
  }
}
