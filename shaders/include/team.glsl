// The workgroup is split into teams of LANES threads, a power of two. `team_sum` and `team_max`
// give each thread its team's result. Every thread of the workgroup must call them together.
{% set weave = WEAVE | default(1) %}
{% if weave == 1 %}
#define LANE (THREAD % LANES)
#define TEAM (THREAD / LANES)
{% else %}
// Neighbouring threads belong to WEAVE teams by turns: a texture keeps rows together in memory.
#define LANE (THREAD / WEAVE % LANES)
#define TEAM (THREAD / (WEAVE * LANES) * WEAVE + THREAD % WEAVE)
{% endif %}
{% set width = device.subgroup_size if device.subgroups and THREADS % device.subgroup_size == 0 else 1 %}
{% set span = LANES * weave %}
{% if span > width %}
shared float team_partials[{{ THREADS // width }}][{{ weave }}];
{% endif %}
{% for name, builtin, join in [("sum", "subgroupAdd", "%s + %s"), ("max", "subgroupMax", "max(%s, %s)")] %}

float team_{{ name }}(float value) {
{% if span < width or weave > 1 %}
  [[unroll]] for (int step = {{ [span, width] | min // 2 }}; step >= {{ weave }}; step /= 2) {
    value = {{ join | format("value", "subgroupShuffleXor(value, step)") }};
  }
{% elif width > 1 %}
  value = {{ builtin }}(value);
{% endif %}
{% if span > width %}
  int turn = THREAD % {{ weave }}, first = THREAD / {{ span }} * {{ span // width }};
  if (THREAD % {{ width }} == turn) team_partials[THREAD / {{ width }}][turn] = value;
  barrier();
  value = team_partials[first][turn];
  for (int other = 1; other < {{ span // width }}; other++) {
    value = {{ join | format("value", "team_partials[first + other][turn]") }};
  }
  barrier();
{% endif %}
  return value;
}
{% endfor %}
