// out[row, i] = the sum or product of x[row, 0], ..., x[row, i]
//
// x, out: [ROWS, LENGTH]; earlier: [ROWS, runs], the total of each run of RUN elements, if rows are
// cut into runs. A team walks along its run, four elements to a thread. At each stop its threads
// combine their totals over distances 1, 2, 4, ..., so that each learns what lies before it.
{% include "include/fold.glsl" %}

shared VALUE totals[TEAMS][LANES];

void main() {
  int row = GROUP.x * TEAMS + TEAM, run = GROUP.y;
  int end = row < ROWS ? min((run + 1) * RUN, LENGTH) : 0;

  VALUE carried = IDENTITY;
{% if earlier %}
  for (int other = 0; other < run && row < ROWS; other++) carried = join(carried, earlier_load(row, other));
{% endif %}

  for (int stop = 0; stop < RUN; stop += 4 * LANES) {
    int start = run * RUN + stop + 4 * LANE;
    {{ x.type4 }} values = start < end ? x_load4(row, start) : {{ x.type4 }}(0);
    {{ out.type4 }} results;
    VALUE own = IDENTITY;
    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      {{ x.type }} x = values[lane];
      results[lane] = own = join(own, {{ term }});
    }

    [[unroll]] for (int step = 1; step < LANES; step *= 2) {
      totals[TEAM][LANE] = own;
      barrier();
      if (LANE >= step) own = join(totals[TEAM][LANE - step], own);
      barrier();
    }
    totals[TEAM][LANE] = own;
    barrier();
    VALUE before = LANE > 0 ? join(carried, totals[TEAM][LANE - 1]) : carried;
    carried = join(carried, totals[TEAM][LANES - 1]);
    barrier();

    [[unroll]] for (int lane = 0; lane < 4; lane++) {
      VALUE total = join(before, results[lane]);
      results[lane] = {{ finish }};
    }
    if (start < end) out_store4(row, start, results);
  }
}
