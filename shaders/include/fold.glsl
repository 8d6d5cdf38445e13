// The workgroup is split into TEAMS teams of LANES threads. A team takes one run of one row.
{% if across %}
// Here it is rows that are neighbours in memory, so neighbouring threads take different rows.
#define LANE (THREAD / TEAMS)
#define TEAM (THREAD % TEAMS)
{% else %}
#define LANE (THREAD % LANES)
#define TEAM (THREAD / LANES)
{% endif %}

{% if fold in ("max", "min") %}
// A NaN beats every number, as in PyTorch.
bool beats(VALUE a, VALUE b) {
  return a {{ ">" if fold == "max" else "<" }} b{{ " || isnan(a) && !isnan(b)" if VALUE == "float" else "" }};
}

VALUE join(VALUE a, VALUE b) { return beats(b, a) ? b : a; }
{% else %}
VALUE join(VALUE a, VALUE b) { return a {{ "+" if fold == "sum" else "*" }} b; }
{% endif %}
