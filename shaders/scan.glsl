// out[row, i] = the sum or product of x[row, 0], ..., x[row, i]
//
// x, out: [ROWS, LENGTH]; earlier: [ROWS, partitions], the total of each partition of
// PARTITION_LENGTH elements, if rows are cut into partitions. A cluster walks along its partition,
// four elements to a thread. At each stop its threads combine their totals over distances 1, 2, 4,
// ..., so that each learns what lies before it.
{% include "include/reduction.glsl" %}

shared VALUE totals[CLUSTERS][CLUSTER_SIZE];

void main() {
  int row = GROUP.x * CLUSTERS + CLUSTER_ID, part = GROUP.y;
  int end = row < ROWS ? min((part + 1) * PARTITION_LENGTH, LENGTH) : 0;

  VALUE carried = IDENTITY;
#if HAS_EARLIER
  for (int other = 0; other < part && row < ROWS; other++) carried = join(carried, earlier_load(row, other));
#endif

  for (int stop = 0; stop < PARTITION_LENGTH; stop += 4 * CLUSTER_SIZE) {
    int start = part * PARTITION_LENGTH + stop + 4 * THREAD_IN_CLUSTER;
    {{ x.type4 }} values = start < end ? x_load4(row, start) : {{ x.type4 }}(0);
    {{ out.type4 }} results;
    VALUE own = IDENTITY;
    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      {{ x.type }} x = values[lane];
      results[lane] = own = join(own, {{ term }});
    }

    [[unroll]] for (int step = 1; step < CLUSTER_SIZE; step *= 2) {
      totals[CLUSTER_ID][THREAD_IN_CLUSTER] = own;
      barrier();
      if (THREAD_IN_CLUSTER >= step) own = join(totals[CLUSTER_ID][THREAD_IN_CLUSTER - step], own);
      barrier();
    }
    totals[CLUSTER_ID][THREAD_IN_CLUSTER] = own;
    barrier();
    VALUE before = THREAD_IN_CLUSTER > 0 ? join(carried, totals[CLUSTER_ID][THREAD_IN_CLUSTER - 1]) : carried;
    carried = join(carried, totals[CLUSTER_ID][CLUSTER_SIZE - 1]);
    barrier();

    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      VALUE total = join(before, results[lane]);
      results[lane] = {{ finish }};
    }
    if (start < end) out_store4(row, start, results);
  }
}
