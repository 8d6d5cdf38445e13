// The workgroup is split into clusters of CLUSTER_SIZE threads, a power of two. `cluster_sum` and
// `cluster_max` give each thread its cluster's result. Every thread of the workgroup must call them
// together. They are right at whatever subgroup size the driver picks.
{% set interleave = INTERLEAVE | default(1) %}
{% set type = cluster_type | default("float") %}
{% if interleave == 1 %}
#define THREAD_IN_CLUSTER (THREAD % CLUSTER_SIZE)
#define CLUSTER_ID (THREAD / CLUSTER_SIZE)
{% else %}
// Neighbouring threads belong to INTERLEAVE clusters by turns: a texture keeps rows together in memory.
#define THREAD_IN_CLUSTER (THREAD / INTERLEAVE % CLUSTER_SIZE)
#define CLUSTER_ID (THREAD / (INTERLEAVE * CLUSTER_SIZE) * INTERLEAVE + THREAD % INTERLEAVE)
{% endif %}
{% set full = device.subgroups and THREADS % device.subgroup_range[1] == 0 %}
{% set narrowest, widest = device.subgroup_range if full else (1, 1) %}
{% set width = widest if narrowest == widest else "int(gl_SubgroupSize)" %}
{% set span = CLUSTER_SIZE * interleave %}
{% if span > narrowest %}
shared {{ type }} cluster_partials[{{ THREADS // narrowest }}][{{ interleave }}];
{% endif %}
{% for name, builtin, join in [("sum", "subgroupAdd", "%s + %s"), ("max", "subgroupMax", "max(%s, %s)")] %}

{{ type }} cluster_{{ name }}({{ type }} value) {
{% if full and span >= widest and interleave == 1 %}
  value = {{ builtin }}(value);
{% elif full %}
  [[unroll]] for (int step = {{ [span, widest] | min // 2 }}; step >= {{ interleave }}; step /= 2) {
    if (step < {{ width }}) value = {{ join | format("value", "subgroupShuffleXor(value, step)") }};
  }
{% endif %}
{% if span > narrowest %}
  if ({{ span }} > {{ width }}) {
    int slot = THREAD % {{ interleave }}, first = THREAD / {{ span }} * ({{ span }} / {{ width }});
    if (THREAD % {{ width }} == slot) cluster_partials[THREAD / {{ width }}][slot] = value;
    barrier();
    value = cluster_partials[first][slot];
    for (int other = 1; other < {{ span }} / {{ width }}; other++) {
      value = {{ join | format("value", "cluster_partials[first + other][slot]") }};
    }
    barrier();
  }
{% endif %}
  return value;
}
{% endfor %}
