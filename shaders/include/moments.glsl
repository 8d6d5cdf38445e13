// A cluster of threads shares one of a row's PARTITIONS, and each thread takes four elements at a time.
{% include "include/cluster.glsl" %}

#define PARTITION_LENGTH (PARTITIONS == 1 ? LENGTH : (LENGTH + 4 * PARTITIONS - 1) / (4 * PARTITIONS) * 4)
#define OWN_ROW (GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID)
#define OWN_BEGIN (PARTITIONS == 1 ? 0 : GROUP.y * PARTITION_LENGTH)
// A cluster past the last row has nothing to read, but must still reach the barriers.
#define OWN_END min(OWN_BEGIN + PARTITION_LENGTH, OWN_ROW < ROWS ? LENGTH : 0)

struct Moments { float count, mean, squares; };  // the last sums the squared distances from the mean

Moments own_moments() {
  int row = OWN_ROW, first = OWN_BEGIN + 4 * THREAD_IN_CLUSTER, end = OWN_END;
  float count = float(clamp(LENGTH - OWN_BEGIN, 0, PARTITION_LENGTH)), total = 0.0;
  for (int i = first; i < end; i += 4 * CLUSTER_SIZE) total += sum4(x_load4(row, i));
  float mean = cluster_sum(total) / max(count, 1.0);

  // A second pass keeps the digits that mean(x^2) - mean(x)^2 loses when the mean is large.
  float squares = 0.0;
  for (int i = first; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 distances = mix(vec4(0.0), x_load4(row, i) - mean, lessThan(i + ivec4(0, 1, 2, 3), ivec4(end)));
    squares += dot(distances, distances);
  }
  return Moments(count, mean, cluster_sum(squares));
}
