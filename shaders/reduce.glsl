// out[row, run] = finish(the sum, product, maximum or minimum over the run of term(x[row, i]))
//
// x: [ROWS, LENGTH]; out, indices: [ROWS, runs]. A run is RUN elements: the whole row, unless rows
// are few and long, when a second dispatch folds the runs' results. `indices` gets the place of the
// first extreme. Each thread folds its own elements, and then the team halves its results in turn.
{% include "include/fold.glsl" %}

shared VALUE totals[TEAMS][LANES];
VALUE total = IDENTITY;
{% if indices %}
shared int winners[TEAMS][LANES];
int winner = 0x7fffffff;

void take(VALUE value, int index) {
  if (beats(value, total) || !beats(total, value) && index < winner) {
    total = value;
    winner = index;
  }
}
{% else %}

void take(VALUE value) { total = join(total, value); }
{% endif %}

void main() {
  int row = GROUP.x * TEAMS + TEAM, run = GROUP.y;
  // A team past the last row has nothing to read, but must still reach the barriers.
  int end = row < ROWS ? min((run + 1) * RUN, LENGTH) : 0;

  for (int start = run * RUN + 4 * LANE; start < end; start += 4 * LANES) {
    {{ x.type4 }} values = x_load4(row, start);
    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      int i = start + lane;
      {{ x.type }} x = values[lane];
      if (i < end) take({{ term }}{% if indices %}, {{ "places_load(row, i)" if places else "i" }}{% endif %});
    }
  }

  [[unroll]] for (int step = LANES / 2; step > 0; step /= 2) {
    if (LANE >= step && LANE < 2 * step) {
      totals[TEAM][LANE] = total;
{% if indices %}
      winners[TEAM][LANE] = winner;
{% endif %}
    }
    barrier();
    if (LANE < step) take(totals[TEAM][LANE + step]{{ ", winners[TEAM][LANE + step]" if indices else "" }});
  }

  if (LANE != 0 || row >= ROWS) return;
{% if out %}
  out_store(row, run, {{ finish }});
{% endif %}
{% if indices %}
  indices_store(row, run, winner);
{% endif %}
}
