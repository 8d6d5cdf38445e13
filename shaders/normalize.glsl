// out[row, i] = (x[row, i] - mean) / sqrt(variance + EPSILON) * weight[row, i] + bias[row, i]
//
// x, weight, bias, out: [ROWS, LENGTH]; mean, scale: [ROWS]. The statistics are the row's own. A
// row is a token in a layer norm and a group of channels in a group norm; weight and bias arrive
// broadcast to suit. A cluster of threads shares a row.
{% include "include/cluster.glsl" %}

void main() {
  int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
  int end = row < ROWS ? LENGTH : 0;

  float total = 0.0;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) total += sum4(x_load4(row, i));
  float mean = cluster_sum(total) / float(max(LENGTH, 1));

  // A second pass keeps the digits that mean(x^2) - mean(x)^2 loses when the mean is large.
  float squares = 0.0;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 distances = mix(vec4(0.0), x_load4(row, i) - mean, lessThan(i + ivec4(0, 1, 2, 3), ivec4(end)));
    squares += dot(distances, distances);
  }
  float scale = inversesqrt(cluster_sum(squares) / float(LENGTH) + EPSILON);

  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 normed = (x_load4(row, i) - mean) * scale;
    out_store4(row, i, normed{{ " * weight_load4(row, i)" if weight else "" }}{{ " + bias_load4(row, i)" if bias else "" }});
  }
#if HAS_MEAN
  if (THREAD_IN_CLUSTER == 0 && row < ROWS) mean_store(row, mean);
#endif
#if HAS_SCALE
  if (THREAD_IN_CLUSTER == 0 && row < ROWS) scale_store(row, scale);
#endif
}
