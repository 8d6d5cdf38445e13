// The workgroup is split into CLUSTERS clusters of CLUSTER_SIZE threads. A cluster takes one partition of one row.
{% if across %}
// Here it is rows that are neighbours in memory, so neighbouring threads take different rows.
#define THREAD_IN_CLUSTER (THREAD / CLUSTERS)
#define CLUSTER_ID (THREAD % CLUSTERS)
{% else %}
#define THREAD_IN_CLUSTER (THREAD % CLUSTER_SIZE)
#define CLUSTER_ID (THREAD / CLUSTER_SIZE)
{% endif %}

{% if reduction in ("max", "min") %}
// A NaN beats every number, as in PyTorch.
bool beats(VALUE a, VALUE b) {
  return a {{ ">" if reduction == "max" else "<" }} b{{ " || isnan(a) && !isnan(b)" if VALUE == "float" else "" }};
}

VALUE join(VALUE a, VALUE b) { return beats(b, a) ? b : a; }
{% else %}
VALUE join(VALUE a, VALUE b) { return a {{ "+" if reduction == "sum" else "*" }} b; }
{% endif %}
