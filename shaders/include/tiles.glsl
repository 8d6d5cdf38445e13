// A workgroup sums a TILE_M x TILE_N tile of a matrix product. It copies TILE_K of both operands to
// shared memory at a time, so a value read from memory is used TILE_N or TILE_M times. A thread sums
// ROWS rows of two texels. The includer defines left4(row, k) and right4(column, k), which give
// four Numbers along k; with `right_along_columns`, right4 gives four columns at one k instead.
{% set along_columns = right_along_columns | default(false) %}
#define ACROSS (TILE_N / 8)  // threads along each edge of the tile
#define DOWN (THREADS / ACROSS)
#define ROWS (TILE_M / DOWN)
#define QUADS (TILE_K / 4)
#define FOUR(line, at) Number4(line[at], line[at + 1], line[at + 2], line[at + 3])

// The spare elements spread the threads that fill a tile over the memory banks.
{% set two_tiles = TILE_K <= 8 and device.max_shared_bytes >= 32768 and not device.few_registers %}
{% if two_tiles %}
// Steps this short would spend much of their time at barriers. Two tiles, used by turns, save half.
shared Number left_tiles[2][TILE_K][TILE_M + 4], right_tiles[2][TILE_K][TILE_N + 4];
int turn = 0;
#define left_tile left_tiles[turn]
#define right_tile right_tiles[turn]
{% else %}
shared Number left_tile[TILE_K][TILE_M + 4], right_tile[TILE_K][TILE_N + 4];
{% endif %}
Number4 next_left[TILE_M * QUADS / THREADS], next_right[TILE_N * QUADS / THREADS], sums[ROWS][2];

// Where sums[i][j] lies in the tile. Each 32 threads form a block of 4 x 8, in which pairs read the
// same columns: shared memory serves a value to several threads at once.
int own_row(int i) { return 4 * (THREAD / (4 * ACROSS) * 4 + THREAD / 16 % 2 * 2 + THREAD % 2 + i / 4 * DOWN) + i % 4; }
int own_column(int j) { return 4 * (THREAD / 32 % (ACROSS / 8) * 8 + THREAD % 16 / 2 + j * ACROSS); }

void fetch(int start) {
  {{ gpu_unroll }} for (int i = 0; i < next_left.length(); i++) {
    next_left[i] = left4((THREAD + i * THREADS) / QUADS, start + THREAD % QUADS * 4);
  }
  {{ gpu_unroll }} for (int i = 0; i < next_right.length(); i++) {
    int at = THREAD + i * THREADS;
    next_right[i] = right4({{ "4 * at % TILE_N, start + 4 * at / TILE_N" if along_columns else "at / QUADS, start + THREAD % QUADS * 4" }});
  }
}

void stage() {
  {{ gpu_unroll }} for (int i = 0; i < 4 * next_left.length(); i++) {
    left_tile[THREAD % QUADS * 4 + i % 4][(THREAD + i / 4 * THREADS) / QUADS] = next_left[i / 4][i % 4];
  }
  {{ gpu_unroll }} for (int i = 0; i < 4 * next_right.length(); i++) {
    int at = THREAD + i / 4 * THREADS;
    right_tile{{ "[4 * at / TILE_N][4 * at % TILE_N + i % 4]" if along_columns else "[THREAD % QUADS * 4 + i % 4][at / QUADS]" }} = next_right[i / 4][i % 4];
  }
}

void sum_tile(int begin, int end) {
  [[unroll]] for (int i = 0; i < 2 * ROWS; i++) sums[i / 2][i % 2] = Number4(0);
  // Fetching a step ahead hides memory's latency behind the sums, but takes registers.
  const bool ahead = {{ "false" if device.few_registers else "true" }};
  if (ahead && begin < end) fetch(begin);
  for (int start = begin; start < end; start += TILE_K) {
    if (!ahead) fetch(start);
    stage();
    barrier();
{% if two_tiles %}
    if (start + TILE_K < end) fetch(start + TILE_K);
{% else %}
    if (ahead) fetch(start + TILE_K < end ? start + TILE_K : start);  // a branch would wait for it
{% endif %}
    {{ "[[dont_unroll]]" if device.few_registers else gpu_unroll }} for (int k = 0; k < TILE_K; k++) {
      Number4 rights[2] = {FOUR(right_tile[k], own_column(0)), FOUR(right_tile[k], own_column(1))};
      [[unroll]] for (int i = 0; i < ROWS; i += 4) {
        Number4 lefts = FOUR(left_tile[k], own_row(i));
        [[unroll]] for (int j = 0; j < 8; j++) sums[i + j / 2][j % 2] += times(rights[j % 2], lefts[j / 2]);
      }
    }
    {{ "turn ^= 1;" if two_tiles else "barrier();" }}
  }
}
