// The workgroup is split into teams of LANES threads, a power of two. `team_sum` and `team_max`
// give each thread its team's result. Every thread of the workgroup must call them together.
#define LANE (THREAD % LANES)
#define TEAM (THREAD / LANES)
{% set width = device.subgroup_size if device.subgroups and THREADS % device.subgroup_size == 0 else 1 %}
{% if LANES > width %}
shared float team_partials[{{ THREADS // width }}];
{% endif %}
{% for name, builtin, join in [("sum", "subgroupAdd", "%s + %s"), ("max", "subgroupMax", "max(%s, %s)")] %}

float team_{{ name }}(float value) {
{% if LANES < width %}
  [[unroll]] for (int step = LANES / 2; step > 0; step /= 2) {
    value = {{ join | format("value", "subgroupShuffleXor(value, step)") }};
  }
{% elif width > 1 %}
  value = {{ builtin }}(value);
{% endif %}
{% if LANES > width %}
  if (THREAD % {{ width }} == 0) team_partials[THREAD / {{ width }}] = value;
  barrier();
  int first = TEAM * {{ LANES // width }};
  value = team_partials[first];
  for (int other = 1; other < {{ LANES // width }}; other++) {
    value = {{ join | format("value", "team_partials[first + other]") }};
  }
  barrier();
{% endif %}
  return value;
}
{% endfor %}
