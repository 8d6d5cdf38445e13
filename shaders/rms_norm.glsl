// out[row, i] = x[row, i] / sqrt(mean over i of x[row, i]^2 + EPSILON) * weight[i] + residual[row, i]
//
// x, residual, out: [ROWS, LENGTH]; weight: [LENGTH]. The weight and the residual are optional. A
// cluster of threads shares a row. Squares are summed in fp32, so halves above 256 do not overflow.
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
    vec4 result = x_load4(row, i) * scale;
#if HAS_WEIGHT
    result *= weight_load4(i);
#endif
#if HAS_RESIDUAL
    result += residual_load4(row, i);
#endif
    out_store4(row, i, result);
  }
}
