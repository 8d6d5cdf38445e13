// partial[row, partition] = the count, the mean and the sum of (x[row, i] - mean)^2 over the partition
//
// x: [ROWS, LENGTH]; partial: [ROWS, PARTITIONS, 4]. A few long rows would leave most of a GPU idle,
// so they are cut into partitions, whose moments normalize.glsl then joins.
{% include "include/moments.glsl" %}

void main() {
  Moments own = own_moments();
  if (THREAD_IN_CLUSTER == 0 && OWN_ROW < ROWS) partial_store4(OWN_ROW, GROUP.y, 0, vec4(own.count, own.mean, own.squares, 0.0));
}
