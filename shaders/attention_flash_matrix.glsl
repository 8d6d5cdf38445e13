// out[b, s, head] = sum over key of softmax(scores)[key] * v[b, key, head / SHARING], in one pass.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; v: [B, L, KV_HEADS, DV]; out: [B, S, H, DV], all buffers
// with aligned rows. The online softmax of attention_flash.glsl, on cooperative matrix 2: a
// workgroup holds TILE_ROWS rows of one head. A value for each row is a matrix with equal columns.
{% include "include/tensor_layouts.glsl" %}
{% include "include/score.glsl" %}

#define DEPTH ((D + 31) / 32 * 32)
#define VALUE_DEPTH ((DV + 31) / 32 * 32)
#define Scores Matrix(float, TILE_ROWS, TILE_KEYS, Accumulator)
#define Sums Matrix(float, TILE_ROWS, VALUE_DEPTH, Accumulator)
#define PITCH(offset) aligned(offset(0, 1, 0, 0) - offset(0, 0, 0, 0))
#define LOWEST (-3.4028235e38)  // as a first peak, it keeps -inf - peak from being NaN

float masked(const in uint row, const in uint column, const in float product, const in int s, const in int key) {
  return score(GROUP.z, GROUP.x, s + int(row), key + int(column), product);
}
float larger(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return a + b; }
float either(const in float a, const in float b) { return a; }
float larger_element(const in uint row, const in uint column, const in float a, const in float b) { return max(a, b); }
float exponential(const in uint row, const in uint column, const in float x) { return exp(x); }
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
  Clamped q_layout = CLAMPED(S, D, PITCH(q_offset)), k_layout = CLAMPED(L, D, PITCH(k_offset)), v_layout = CLAMPED(L, DV, PITCH(v_offset));

  Matrix(float16_t, TILE_ROWS, DEPTH, A) queries;
  coopMatLoadTensorNV(queries, q_data, aligned(q_offset(b, 0, head, 0)), sliceTensorLayoutNV(q_layout, s, TILE_ROWS, 0, DEPTH));
  Scores peak = Scores(LOWEST), totals = Scores(0.0);
  Sums sums = Sums(0.0);

  [[dont_unroll]] for (int key = first_visible_key(s) / TILE_KEYS * TILE_KEYS; key < visible_keys(s + TILE_ROWS); key += TILE_KEYS) {
    Matrix(float16_t, DEPTH, TILE_KEYS, B) keys;
    coopMatLoadTensorNV(keys, k_data, k_start, sliceTensorLayoutNV(k_layout, key, TILE_KEYS, 0, DEPTH), TRANSPOSED);
    Scores scores = coopMatMulAdd(queries, keys, Scores(0.0));
    if ({{ "true" if mask else "key < first_visible_key(s + TILE_ROWS - 1) || key + TILE_KEYS > visible_keys(s + 1)" }}) {
      coopMatPerElementNV(scores, scores, masked, s, key);
    } else {
      scores = scores * SCALE;
    }

    Scores highest, shrink, weights;
    coopMatReduceNV(highest, scores, gl_CooperativeMatrixReduceRowNV, larger);
    coopMatPerElementNV(highest, highest, larger_element, peak);
    coopMatPerElementNV(shrink, peak - highest, exponential);
    coopMatPerElementNV(weights, scores - highest, exponential);
    peak = highest;
    totals = totals * shrink + weights;

    Matrix(float16_t, TILE_KEYS, VALUE_DEPTH, B) values;
    coopMatLoadTensorNV(values, v_data, v_start, sliceTensorLayoutNV(v_layout, key, TILE_KEYS, 0, VALUE_DEPTH));
    Sums shrink_sums;
    coopMatReduceNV(shrink_sums, shrink, gl_CooperativeMatrixReduceRowNV, either);
    sums = coopMatMulAdd(Matrix(float16_t, TILE_ROWS, TILE_KEYS, A)(weights), values, sums * shrink_sums);
  }

  Sums total;
  coopMatReduceNV(total, totals, gl_CooperativeMatrixReduceRowNV, added);
  coopMatPerElementNV(sums, sums, divided, total);
{% if out.format.is_texture %}
  store_texels(Texels(sums));
{% else %}
  Clamped out_layout = CLAMPED(S, DV, PITCH(out_offset));
  coopMatStoreTensorNV(Matrix({{ "float16_t" if out.format.stored.itemsize == 2 else "float" }}, TILE_ROWS, VALUE_DEPTH, Accumulator)(sums),
      out_data, aligned(out_offset(b, 0, head, 0)), sliceTensorLayoutNV(out_layout, s, TILE_ROWS, 0, VALUE_DEPTH));
{% endif %}
}
