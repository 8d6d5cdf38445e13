// out[b, 0, head, d] = sum(factor * partial) / sum(factor * total), both over the partitions,
// where factor = exp(the partition's peak - the highest peak).
//
// partial: [B, H, partitions, DV]; totals: [B, H, partitions, (peak, total)]; out: [B, 1, H, DV].
// Joins the partitions of a split attention_flash.glsl. A cluster writes a texel, with a thread to
// a partition.
{% include "include/cluster.glsl" %}

void main() {
  int d = 4 * (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID), head = GROUP.y, b = GROUP.z;
  if (head >= H || b >= B) return;
  bool used = THREAD_IN_CLUSTER * PARTITION_KEYS < L && d < DV;
  float peak = used ? totals_load(b, head, THREAD_IN_CLUSTER, 0) : -INFINITY;
  float total = used ? totals_load(b, head, THREAD_IN_CLUSTER, 1) : 0.0;
  vec4 sums = used ? partial_load4(b, head, THREAD_IN_CLUSTER, d) : vec4(0.0);

  float highest = cluster_max(peak);
  float factor = peak == -INFINITY ? 0.0 : exp(peak - highest);
  total = cluster_sum(factor * total);
  [[unroll]] for (int i = 0; i < 4; i++) sums[i] = cluster_sum(factor * sums[i]);
  if (THREAD_IN_CLUSTER == 0 && d < DV && S > 0) out_store4(b, 0, head, d, total == 0.0 ? vec4(0.0) : sums / total);
}
