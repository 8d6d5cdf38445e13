// out[row, i] = x[row, i] / sqrt(mean over i of x[row, i]^2 + EPSILON) * weight[i]
//
// x, out: [ROWS, LENGTH]; weight: [LENGTH]. A cluster of threads shares a row. Squares are summed
// in fp32, so halves above 256 do not overflow.
{% include "include/cluster.glsl" %}

void main() {
  int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
  // A cluster past the last row has nothing to read, but must still join the sum.
  int end = row < ROWS ? LENGTH : 0;

  float squares = 0.0;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 values = x_load4(row, i);
    squares += dot(values, values);
  }
  float scale = inversesqrt(cluster_sum(squares) / float(LENGTH) + EPSILON);

  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
#if HAS_WEIGHT
    out_store4(row, i, x_load4(row, i) * scale * weight_load4(i));
#else
    out_store4(row, i, x_load4(row, i) * scale);
#endif
  }
}
