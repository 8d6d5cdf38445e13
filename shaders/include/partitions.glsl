// Softmax-weighted sums over some of the keys, kept relative to the highest score among them.
struct Part { float peak, total; vec4 sums; };
#define NO_KEYS Part(LOWEST, 0.0, vec4(0.0))

// Defines a function that joins the COUNT parts of each of a cluster's threads.
#define JOINER(name, COUNT) \
  Part name(Part parts[COUNT]) { \
    Part own = NO_KEYS; \
    [[unroll]] for (int i = 0; i < COUNT; i++) own.peak = max(own.peak, parts[i].peak); \
    own.peak = cluster_max(vec4(own.peak)).x; \
    [[unroll]] for (int i = 0; i < COUNT; i++) { \
      float factor = exp(parts[i].peak - own.peak); \
      own.total += factor * parts[i].total, own.sums += factor * parts[i].sums; \
    } \
    return Part(own.peak, cluster_sum(vec4(own.total)).x, cluster_sum(own.sums)); \
  }

// Partitions take the keys by turns, PASS_KEYS at a time, so a short context needs only the first few.
int partitions_for(int keys) { return clamp((keys + PASS_KEYS - 1) / PASS_KEYS, 1, PARTITIONS); }
{% if out %}

void store_result(int b, int head, int d, Part whole) {
  out_store4(b, 0, head, d, whole.total == 0.0 ? vec4(0.0) : whole.sums / whole.total);
}
{% endif %}
{% if out and partial %}

#define OWN_PARTITIONS ((PARTITIONS + CLUSTER_SIZE - 1) / CLUSTER_SIZE)
JOINER(join_partitions, OWN_PARTITIONS)

// partial[b, head, partition] holds a texel with the peak and the total, and then the sums.
Part merged(int b, int head, int d, int count) {
  Part parts[OWN_PARTITIONS];
  [[unroll]] for (int i = 0; i < OWN_PARTITIONS; i++) {
    int wanted = i * CLUSTER_SIZE + THREAD_IN_CLUSTER, at = min(wanted, count - 1);
    vec4 statistics = partial_load4(b, head, at, 0);
    parts[i] = Part(wanted < count ? statistics.x : -INFINITY, statistics.y, partial_load4(b, head, at, 4 + d));
  }
  return join_partitions(parts);
}
{% endif %}
