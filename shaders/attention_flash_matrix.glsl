// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV], all buffers
// with aligned rows. The online softmax of attention_flash.glsl, on cooperative matrix 2: a
// workgroup holds TILE_ROWS rows of one head. A value for each row is a matrix with equal columns.
{% include "include/tensor_layouts.glsl" %}
{% include "include/score.glsl" %}

// Scores in units of ln 2 save each exponential a product. A mask's lowest float would overflow.
#define UNIT {{ "1.0" if mask else "1.442695041" }}
#define Scores Matrix(float, TILE_ROWS, TILE_KEYS, Accumulator)
#define Sums Matrix(float, TILE_ROWS, VALUE_DEPTH, Accumulator)
#define PITCH(offset) aligned(offset(0, 1, 0, 0) - offset(0, 0, 0, 0))

float masked(const in uint row, const in uint column, const in float product, const in int s, const in int key) {
  return precise_multiply(score(GROUP.z, GROUP.x, s + int(row), key + int(column), product), UNIT);
}
// Rounded by itself, so that the highest score less the peak is exactly zero, however large it is.
float scaled(const in uint row, const in uint column, const in float product) { return precise_multiply(product, SCALE * UNIT); }
float larger(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return a + b; }
float either(const in float a, const in float b) { return a; }
float larger_element(const in uint row, const in uint column, const in float a, const in float b) { return max(a, b); }
float exponential(const in uint row, const in uint column, const in float x) { return {{ "exp" if mask else "exp2" }}(x); }
float divided(const in uint row, const in uint column, const in float sum, const in float total) {
  return total == 0.0 ? 0.0 : sum / total;
}

// Late rows see the most keys, so they start first.
int first_row() { return ((S + TILE_ROWS - 1) / TILE_ROWS - 1 - GROUP.y) * TILE_ROWS; }

{% if out.format.is_texture %}
void store_texel(int row, int d, vec4 values) {
  if (first_row() + row < S && d < DV) out_store4(GROUP.z, first_row() + row, GROUP.x, d, values);
}
{% set stored_rows, stored_columns = "TILE_ROWS", "VALUE_DEPTH" %}
{% include "include/matrix_texels.glsl" %}

{% endif %}
void main() {
  int head = GROUP.x, b = GROUP.z, s = first_row();
  if (s < 0 || head >= H || b >= B) return;
  uint k_start = aligned(k_offset(b, 0, head / SHARING, 0)), v_start = aligned(v_offset(b, 0, head / SHARING, 0));

  Matrix(float16_t, TILE_ROWS, DEPTH, A) queries;
  Clamped q_layout = CLAMPED(S, D, PITCH(q_offset));
  coopMatLoadTensorNV(queries, q_data, aligned(q_offset(b, 0, head, 0)), sliceTensorLayoutNV(q_layout, s, TILE_ROWS, 0, DEPTH));
  Scores peak = Scores(LOWEST), totals = Scores(0.0);
  Sums sums = Sums(0.0);

  // Most tiles need neither masks nor bounds checks, so they have a loop of their own.
  int key = first_visible_key(s) / TILE_KEYS * TILE_KEYS, end = visible_keys(s + TILE_ROWS);
{% for plain in ([false] if mask or WINDOW else [true, false]) %}
{% set LAYOUT = "UNCLAMPED" if plain and D == DEPTH and DV == VALUE_DEPTH else "CLAMPED" %}
{% if plain %}
  [[dont_unroll]] while (sees_all(s, TILE_ROWS, key, UNROLL * TILE_KEYS))
  [[unroll]] for (int step = 0; step < UNROLL; step++, key += TILE_KEYS) {
{% else %}
  [[dont_unroll]] for (; key < end; key += TILE_KEYS) {
{% endif %}
    Matrix(float16_t, DEPTH, TILE_KEYS, B) keys;
    coopMatLoadTensorNV(keys, k_data, k_start, sliceTensorLayoutNV({{ LAYOUT }}(L, D, PITCH(k_offset)), key, TILE_KEYS, 0, DEPTH), TRANSPOSED);
    Scores scores = coopMatMulAdd(queries, keys, Scores(0.0));
{% if plain %}
    coopMatPerElementNV(scores, scores, scaled);
{% elif WINDOW and not mask %}
    if (sees_all(s, TILE_ROWS, key, TILE_KEYS)) coopMatPerElementNV(scores, scores, scaled);
    else coopMatPerElementNV(scores, scores, masked, s, key);
{% else %}
    coopMatPerElementNV(scores, scores, masked, s, key);
{% endif %}

    Scores highest, shrink, weights, added_up;
    coopMatReduceNV(highest, scores, gl_CooperativeMatrixReduceRowNV, larger);
    coopMatPerElementNV(highest, highest, larger_element, peak);
    coopMatPerElementNV(shrink, peak - highest, exponential);
    coopMatPerElementNV(weights, scores - highest, exponential);
    peak = highest;
    coopMatReduceNV(added_up, weights, gl_CooperativeMatrixReduceRowNV, added);
    totals = totals * shrink + added_up;

    Matrix(float16_t, TILE_KEYS, VALUE_DEPTH, B) values;
    coopMatLoadTensorNV(values, v_data, v_start, sliceTensorLayoutNV({{ LAYOUT }}(L, DV, PITCH(v_offset)), key, TILE_KEYS, 0, VALUE_DEPTH));
    Sums shrink_sums;
    coopMatReduceNV(shrink_sums, shrink, gl_CooperativeMatrixReduceRowNV, either);
    sums = coopMatMulAdd(Matrix(float16_t, TILE_ROWS, TILE_KEYS, A)(weights), values, sums * shrink_sums);
  }
{% endfor %}

  Sums total;
  coopMatReduceNV(total, totals, gl_CooperativeMatrixReduceRowNV, either);
  coopMatPerElementNV(sums, sums, divided, total);
{% if out.format.is_texture %}
  store_texels(Texels(sums));
{% else %}
  Clamped out_layout = CLAMPED(S, DV, PITCH(out_offset));
  coopMatStoreTensorNV(Matrix({{ "float16_t" if out.format.stored.itemsize == 2 else "float" }}, TILE_ROWS, VALUE_DEPTH, Accumulator)(sums),
      out_data, aligned(out_offset(b, 0, head, 0)), sliceTensorLayoutNV(out_layout, s, TILE_ROWS, 0, VALUE_DEPTH));
{% endif %}
}
