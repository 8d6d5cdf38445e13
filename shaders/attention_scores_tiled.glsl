// out[b, head, s, key] = SCALE * q[b, s, head] . k[b, key, head / SHARING], or -inf where masked.
//
// q: [B, S, H, D]; k: [B, L, KV_HEADS, D]; out: [B, H, S, L]. For each head this is a matrix product,
// of which a workgroup owns TILE_M rows by TILE_N keys.
{% include "include/floats.glsl" %}
{% include "include/score.glsl" %}

int first_key, first_s, b, head;

vec4 left4(int row, int d) { return d < D ? q_load4(b, min(first_s + row, S - 1), head, d) : vec4(0.0); }
vec4 right4(int column, int d) { return d < D ? k_load4(b, min(first_key + column, L - 1), head / SHARING, d) : vec4(0.0); }
{% include "include/tiles.glsl" %}

void main() {
  first_key = GROUP.x * TILE_N, first_s = GROUP.y * TILE_M, b = GROUP.z / H, head = GROUP.z % H;
  if (first_key >= L || first_s >= S || b >= B) return;

  bool seen = first_key < visible_keys(first_s + TILE_M) && first_key + TILE_N > first_visible_key(first_s);
  sum_tile(0, seen ? D : 0);  // a tile that is all masked needs no sums

  {{ gpu_unroll }} for (int i = 0; i < 2 * ROWS; i++) {
    int s = first_s + own_row(i / 2), key = first_key + own_column(i % 2);
    vec4 scores;
    [[unroll]] for (int j = 0; j < 4; j++) scores[j] = score(b, head, s, key + j, sums[i / 2][i % 2][j]);
    if (s < S && key < L) out_store4(b, head, s, key, scores);
  }
}
