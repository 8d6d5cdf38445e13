// out[b, 0, head, d] = sum over spans of factor * partial / sum over spans of factor * total,
// where factor = exp(the span's peak - the highest peak).
//
// partial: [B, H, spans, DV]; totals: [B, H, spans, (peak, total)]; out: [B, 1, H, DV].
// Joins the spans of a split attention_flash.glsl. A team writes a texel, with a thread to a span.
{% include "include/team.glsl" %}

void main() {
  int d = 4 * (GROUP.x * (THREADS / LANES) + TEAM), head = GROUP.y, b = GROUP.z;
  if (head >= H || b >= B) return;
  bool used = LANE * SPAN < L && d < DV;
  float peak = used ? totals_load(b, head, LANE, 0) : -INFINITY;
  float total = used ? totals_load(b, head, LANE, 1) : 0.0;
  vec4 sums = used ? partial_load4(b, head, LANE, d) : vec4(0.0);

  float highest = team_max(peak);
  float factor = peak == -INFINITY ? 0.0 : exp(peak - highest);
  total = team_sum(factor * total);
  [[unroll]] for (int i = 0; i < 4; i++) sums[i] = team_sum(factor * sums[i]);
  if (LANE == 0 && d < DV && S > 0) out_store4(b, 0, head, d, total == 0.0 ? vec4(0.0) : sums / total);
}
