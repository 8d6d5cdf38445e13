// out[b, 0, head, d] = sum(factor * sums[d]) / sum(factor * total), both over the partitions,
// where factor = exp(the partition's peak - the highest peak).
//
// partial: [B, H, PARTITIONS, 4 + DV]; out: [B, 1, H, DV]. Joins the partitions of
// attention_decode.glsl, on devices where that cannot do so itself. A cluster writes a texel.
{% set cluster_type = "vec4" %}
{% include "include/cluster.glsl" %}
{% set mask = none %}
{% include "include/score.glsl" %}
{% include "include/partitions.glsl" %}

void main() {
  int d = 4 * (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID), head = GROUP.y, b = GROUP.z;
  if (head >= H || b >= B || S == 0) return;
  Part whole = merged(b, head, d < DV ? d : 0, partitions_for(CACHED_KEYS));
  if (THREAD_IN_CLUSTER == 0 && d < DV) store_result(b, head, d, whole);
}
