// out[row, i] = exp(x[row, i] - peak) / sum over i of exp(x[row, i] - peak)
//
// x, out: [ROWS, LENGTH]. `peak` is the row's maximum: without it, exp overflows above 88.
// A cluster of threads shares a row.
{% include "include/cluster.glsl" %}

// Lanes past the end must neither win the maximum nor add to the sum.
vec4 values_at(int row, int i) {
  return mix(vec4(-INFINITY), x_load4(row, i), lessThan(i + ivec4(0, 1, 2, 3), ivec4(LENGTH)));
}

void main() {
  int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
  int end = row < ROWS ? LENGTH : 0;

  float peak = -INFINITY;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) peak = max(peak, max4(values_at(row, i)));
  peak = cluster_max(peak);
#if SAFE
  if (peak == -INFINITY) peak = 0.0;
#endif

  float total = 0.0;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) total += sum4(exp(values_at(row, i) - peak));
  total = cluster_sum(total);
#if SAFE
  if (total == 0.0) total = 1.0;  // a row that is all masked gives zeros
#endif

  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 shifted = x_load4(row, i) - peak;
#if LOGARITHM
    out_store4(row, i, shifted - log(total));
#else
    out_store4(row, i, exp(shifted) / total);
#endif
  }
}
