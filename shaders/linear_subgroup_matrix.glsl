// out[batch, m, n] = finish(sum over k of x[batch, m, k] * w[batch, n, k]), on the matrix units.
//
// x: [B, M, K]; w: [B, N, K]; out: [B, M, N]. As in linear_tiled.glsl, a workgroup owns a tile and
// stages its operands in shared memory, here as halves. Each of its four subgroups sums a quarter
// of the tile in KHR cooperative matrices, in fp32.
{% set store_four = true %}
{% include "include/weights.glsl" %}
{% include "include/epilogue.glsl" %}

#define DOWN (TILE_M / 2 / FRAGMENT_M)
#define ACROSS (TILE_N / 2 / FRAGMENT_N)
#define PITCH (TILE_K / 4 + 2)  // the two spare vectors spread rows over the memory banks
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>

shared f16vec4 x_tile[TILE_M * PITCH], w_tile[TILE_N * PITCH];
shared vec4 results[4 * FRAGMENT_M * FRAGMENT_N / 4];

void main() {
  int first_m = GROUP.x * TILE_M, first_n = GROUP.y * TILE_N, batch = GROUP.z;
  if (first_m >= M || batch >= {{ out.shape[0] }}) return;
  int subgroup = int(gl_SubgroupID);
  int own_m = subgroup / 2 * (TILE_M / 2), own_n = subgroup % 2 * (TILE_N / 2);

  Sums sums[DOWN * ACROSS];
  [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0.0);

  for (int start = 0; start < K; start += TILE_K) {
    {{ gpu_unroll }} for (int pass = 0; pass < TILE_M * TILE_K / 4; pass += THREADS) {
      int row = (pass + THREAD) / (TILE_K / 4), quad = (pass + THREAD) % (TILE_K / 4);
      int m = first_m + row, n = first_n + row, k = start + 4 * quad;
      x_tile[row * PITCH + quad] = f16vec4(m < M && k < K ? x_load4(batch, m, k) : vec4(0.0));
      w_tile[row * PITCH + quad] = f16vec4(n < N && k < K ? weight4(batch, n, k) : vec4(0.0));
    }
    barrier();
    {{ gpu_unroll }} for (int k = 0; k < TILE_K; k += FRAGMENT_K) {
      coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB> ws[ACROSS];
      [[unroll]] for (int j = 0; j < ACROSS; j++) {
        int at = (own_n + j * FRAGMENT_N) * PITCH + k / 4;
        coopMatLoad(ws[j], w_tile, at, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
      }
      [[unroll]] for (int i = 0; i < DOWN; i++) {
        coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA> xs;
        int at = (own_m + i * FRAGMENT_M) * PITCH + k / 4;
        coopMatLoad(xs, x_tile, at, PITCH, gl_CooperativeMatrixLayoutRowMajor);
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
    coopMatStore(sums[i], results, subgroup * count, quads, gl_CooperativeMatrixLayoutRowMajor);
    barrier();
    int m = first_m + own_m + i / ACROSS * FRAGMENT_M, n = first_n + own_n + i % ACROSS * FRAGMENT_N;
    for (int at = int(gl_SubgroupInvocationID); at < count; at += SUBGROUP_SIZE) {
      finish4(batch, m + at / quads, n + 4 * (at % quads), results[subgroup * count + at]);
    }
    barrier();
  }
}
