// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV], all halves.
// The online softmax of attention_flash.glsl, on cooperative matrix 2, which can reduce a matrix's
// rows where they lie. A workgroup stages the keys and values of one head in shared memory, and each
// of its subgroups holds OWN_ROWS rows. A value for each row is a matrix with equal columns.
{% include "include/score.glsl" %}

#define MASKED {{ "true" if mask else "false" }}
// Scores in units of ln 2 save each exponential a product. A mask's lowest float would overflow.
#define UNIT (MASKED ? 1.0 : 1.442695041)
#define OWN_ROWS (TILE_ROWS * SUBGROUP_SIZE / THREADS)
#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, gl_MatrixUse##use>
#define Scores Matrix(float, OWN_ROWS, TILE_KEYS, Accumulator)
#define Sums Matrix(float, OWN_ROWS, DEPTH, Accumulator)
#define PerRow Matrix(float, OWN_ROWS, 16, Accumulator)
#define REDUCE_ROWS(result, matrix, combine) coopMatReduceNV(result, matrix, gl_CooperativeMatrixReduceRowNV, combine)

#define WORDS (DEPTH / 8)  // of eight halves
#define PITCH (WORDS + 1)  // the spare one spreads rows over the memory banks
#define VALUES (TILE_KEYS * PITCH)
#define LOADS(rows) (rows * WORDS / THREADS)

shared uvec4 tile[2 * VALUES];  // first the queries, then keys and values, and last the results
uvec4 next_keys[LOADS(TILE_KEYS)], next_values[LOADS(TILE_KEYS)];

// What a thread copies in its i'th load: a row of the tile, and eight elements from d on.
int row_of(int i) { return (THREAD + i * THREADS) / WORDS; }
int d_of(int i) { return (THREAD + i * THREADS) % WORDS * 8; }
int place_of(int i) { return row_of(i) * PITCH + d_of(i) / 8; }

// Keys past the end repeat the last one, since a test here would hold up the loads.
void fetch(int b, int key_head, int start, int end) {
  [[unroll]] for (int i = 0; i < LOADS(TILE_KEYS); i++) {
    int key = min(start + row_of(i), end - 1), d = d_of(i);
    next_keys[i] = D == DEPTH || d < D ? k_load_halves(b, key, key_head, d) : uvec4(0);
    next_values[i] = DV == DEPTH || d < DV ? v_load_halves(b, key, key_head, d) : uvec4(0);
  }
}

float masked(const in uint row, const in uint column, const in float product, const in int s, const in int key) {
  return precise_multiply(score(GROUP.z, GROUP.x, s + int(row), key + int(column), product), UNIT);
}
// Rounded by itself, so that the highest score less the peak is exactly zero, however large it is.
float scaled(const in uint row, const in uint column, const in float product) { return precise_multiply(product, SCALE * UNIT); }
float larger(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return a + b; }
float either(const in float a, const in float b) { return a; }
float larger_element(const in uint row, const in uint column, const in float a, const in float b) { return max(a, b); }
float exponential(const in uint row, const in uint column, const in float x) { return MASKED ? exp(x) : exp2(x); }
float divided(const in uint row, const in uint column, const in float sum, const in float total) {
  return total == 0.0 ? 0.0 : sum / total;
}

void main() {
  // Late rows see the most keys, so they start first.
  int s = ((S + TILE_ROWS - 1) / TILE_ROWS - 1 - GROUP.y) * TILE_ROWS, head = GROUP.x, b = GROUP.z;
  if (s < 0 || head >= H || b >= B) return;
  int own = int(gl_SubgroupID) * OWN_ROWS;
  int first = first_visible_key(s) / TILE_KEYS * TILE_KEYS, end = visible_keys(s + TILE_ROWS);

  if (first < end) fetch(b, head / SHARING, first, end);
  [[unroll]] for (int i = 0; i < LOADS(TILE_ROWS); i++) {
    tile[place_of(i)] = s + row_of(i) < S && d_of(i) < D ? q_load_halves(b, s + row_of(i), head, d_of(i)) : uvec4(0);
  }
  barrier();
  Matrix(float16_t, OWN_ROWS, DEPTH, A) queries;
  coopMatLoad(queries, tile, own * PITCH, PITCH, gl_CooperativeMatrixLayoutRowMajor);
  barrier();

  PerRow peak = PerRow(LOWEST), totals = PerRow(0.0);
  Sums sums = Sums(0.0);
  [[dont_unroll]] for (int key = first; key < end; key += TILE_KEYS) {
    [[unroll]] for (int i = 0; i < LOADS(TILE_KEYS); i++) {
      tile[place_of(i)] = next_keys[i];
      tile[VALUES + place_of(i)] = key + row_of(i) < end ? next_values[i] : uvec4(0);
    }
    barrier();
    if (key + TILE_KEYS < end) fetch(b, head / SHARING, key + TILE_KEYS, end);  // it arrives while this tile is summed

    Matrix(float16_t, DEPTH, TILE_KEYS, B) keys;
    coopMatLoad(keys, tile, 0, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
    Scores scores = coopMatMulAdd(queries, keys, Scores(0.0));
    if (!MASKED && sees_all(s + own, OWN_ROWS, key, TILE_KEYS)) coopMatPerElementNV(scores, scores, scaled);
    else coopMatPerElementNV(scores, scores, masked, s + own, key);

    PerRow highest, shrink, added_up;
    REDUCE_ROWS(highest, scores, larger);
    coopMatPerElementNV(highest, highest, larger_element, peak);
    coopMatPerElementNV(shrink, peak - highest, exponential);
    peak = highest;
    Scores peaks, weights;
    REDUCE_ROWS(peaks, peak, either);  // which only repeats the columns
    coopMatPerElementNV(weights, scores - peaks, exponential);
    REDUCE_ROWS(added_up, weights, added);
    totals = totals * shrink + added_up;

    Matrix(float16_t, TILE_KEYS, DEPTH, B) values;
    coopMatLoad(values, tile, VALUES, PITCH, gl_CooperativeMatrixLayoutRowMajor);
    Sums shrink_sums;
    REDUCE_ROWS(shrink_sums, shrink, either);
    sums = coopMatMulAdd(Matrix(float16_t, OWN_ROWS, TILE_KEYS, A)(weights), values, sums * shrink_sums);
    barrier();
  }

  Sums total;
  REDUCE_ROWS(total, totals, either);
  coopMatPerElementNV(sums, sums, divided, total);
  // Which thread holds which element is the driver's secret, so results pass through shared memory.
  coopMatStore(Matrix(float16_t, OWN_ROWS, DEPTH, Accumulator)(sums), tile, own * PITCH, PITCH, gl_CooperativeMatrixLayoutRowMajor);
  barrier();
  [[unroll]] for (int i = 0; i < 2 * LOADS(TILE_ROWS); i++) {
    int at = THREAD + i * THREADS, row = at / (2 * WORDS), d = at % (2 * WORDS) * 4;
    uvec4 eight = tile[row * PITCH + d / 8];
    if (s + row < S && d < DV) out_store4(b, s + row, head, d, unpack_halves(d % 8 == 0 ? eight.xy : eight.zw));
  }
}
