// out[row, partition] = finish(the sum, product, maximum or minimum of term(x[row, i]) over it)
//
// x: [ROWS, LENGTH]; out, indices: [ROWS, partitions]. A partition is PARTITION_LENGTH elements:
// the whole row, unless rows are few and long, when a second dispatch reduces the partitions'
// results. `indices` gets the place of the first extreme. Each thread reduces its own elements,
// and then the cluster combines its threads' results in pairs.
{% include "include/reduction.glsl" %}

shared VALUE totals[CLUSTERS][CLUSTER_SIZE];
VALUE total = IDENTITY;
{% if in_texels %}
shared {{ out.type }} results[CLUSTERS];
{% endif %}
#if HAS_INDICES
shared int places_of_best[CLUSTERS][CLUSTER_SIZE];
int place_of_best = 0x7fffffff;

void take(VALUE value, int index) {
  if (beats(value, total) || !beats(total, value) && index < place_of_best) {
    total = value;
    place_of_best = index;
  }
}
#else

void take(VALUE value) { total = join(total, value); }
#endif

void main() {
  int row = GROUP.x * CLUSTERS + CLUSTER_ID, part = GROUP.y;
  // A cluster past the last row has nothing to read, but must still reach the barriers.
  int end = row < ROWS ? min((part + 1) * PARTITION_LENGTH, LENGTH) : 0;

  for (int start = part * PARTITION_LENGTH + 4 * THREAD_IN_CLUSTER; start < end; start += 4 * CLUSTER_SIZE) {
    {{ x.type4 }} values = x_load4(row, start);
    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      int i = start + lane;
      {{ x.type }} x = values[lane];
      if (i < end) take({{ term }}{% if indices %}, {{ "places_load(row, i)" if places else "i" }}{% endif %});
    }
  }

  [[unroll]] for (int step = CLUSTER_SIZE / 2; step > 0; step /= 2) {
    if (THREAD_IN_CLUSTER >= step && THREAD_IN_CLUSTER < 2 * step) {
      totals[CLUSTER_ID][THREAD_IN_CLUSTER] = total;
#if HAS_INDICES
      places_of_best[CLUSTER_ID][THREAD_IN_CLUSTER] = place_of_best;
#endif
    }
    barrier();
    if (THREAD_IN_CLUSTER < step)
      take(totals[CLUSTER_ID][THREAD_IN_CLUSTER + step]{{ ", places_of_best[CLUSTER_ID][THREAD_IN_CLUSTER + step]" if indices else "" }});
  }

{% if in_texels %}
  // Here out is [ROWS], in a texture, so four clusters' results are stored together.
  if (THREAD_IN_CLUSTER == 0) results[CLUSTER_ID] = {{ finish }};
  barrier();
{% endif %}
  if (THREAD_IN_CLUSTER != 0 || row >= ROWS) return;
{% if in_texels %}
  int own = CLUSTER_ID;
  if (own % 4 == 0) out_store4(row, {{ out.type4 }}(results[own], results[own + 1], results[own + 2], results[own + 3]));
{% elif out and out.shape[1] == 1 %}
  out_store4(row, 0, {{ out.type4 }}({{ finish }}));  // a texel of its own, if it is in a texture
{% elif out %}
  out_store(row, part, {{ finish }});
{% endif %}
#if HAS_INDICES
  indices_store(row, part, place_of_best);
#endif
}
