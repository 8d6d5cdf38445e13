// out[0, row, i] = finish((x[row, i] - mean) / sqrt(variance + EPSILON))
//
// x: [ROWS, LENGTH]; out: [1, ROWS, LENGTH]; mean, scale: [ROWS]. The statistics are the row's own.
// A row is a token in a layer norm and a group of channels in a group norm. `finish` applies the
// weight, the bias and any ops that were merged in.
#define M ROWS
#define N LENGTH
{% set PARTS, store_four = 1, true %}
{% include "include/moments.glsl" %}
{% include "include/epilogue.glsl" %}
#if HAS_PARTIAL

// The whole row's, from those that moments.glsl found for its partitions.
Moments joined_moments() {
  int row = OWN_ROW, end = row < ROWS ? PARTITIONS : 0;
  float total = 0.0, squares = 0.0;
  for (int i = THREAD_IN_CLUSTER; i < end; i += CLUSTER_SIZE) {
    vec4 part = partial_load4(row, i, 0);
    total += part.x * part.y;
  }
  float mean = cluster_sum(total) / float(LENGTH);
  for (int i = THREAD_IN_CLUSTER; i < end; i += CLUSTER_SIZE) {
    vec4 part = partial_load4(row, i, 0);
    if (part.x > 0.0) squares += part.z + part.x * (part.y - mean) * (part.y - mean);
  }
  return Moments(float(LENGTH), mean, cluster_sum(squares));
}
#endif

void main() {
#if HAS_PARTIAL
  Moments whole = joined_moments();
#else
  Moments whole = own_moments();
#endif
  int row = OWN_ROW, end = OWN_END;
  float scale = inversesqrt(whole.squares / whole.count + EPSILON);
  for (int i = OWN_BEGIN + 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    finish4(0, row, i, (x_load4(row, i) - whole.mean) * scale);
  }
  if (THREAD_IN_CLUSTER != 0 || row >= ROWS || OWN_BEGIN > 0) return;
#if HAS_MEAN
  mean_store(row, whole.mean);
#endif
#if HAS_SCALE
  scale_store(row, scale);
#endif
}
