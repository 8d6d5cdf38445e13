// One pass of a stable merge sort: each WAYS sorted runs of a row become one, cut to its first KEEP.
//
// x, places: [ROWS, RUNS * PITCH]; out, indices: [ROWS, ceil(RUNS / WAYS) * KEEP]. A run stands for
// SPAN of the row's LENGTH elements, and holds the first PITCH of them in order. At the start, SPAN
// is 1. A thread takes one element, and counts what goes before it by a binary search of each run.
// That count is its place, so no thread waits for another.

#define Key {{ "int" if x.type == "float" else x.type }}

// An integer in the order of the result. As in PyTorch, NaN is the largest number, and -0 equals 0.
Key key_at(int row, int column) {
{% if x.type == "float" %}
  int bits = floatBitsToInt(x_load(row, column)), magnitude = bits & 0x7fffffff;
  Key key = magnitude > 0x7f800000 ? 0x7fffffff : bits < 0 ? -magnitude : magnitude;
{% else %}
  Key key = x_load(row, column);
{% endif %}
  return DESCENDING != 0 ? ~key : key;
}

int run_length(int run) { return min(PITCH, LENGTH - run * SPAN); }

void main() {
  if (GLOBAL.x >= ROWS * RUNS * PITCH) return;
  int row = divide(GLOBAL.x, RUNS * PITCH), column = GLOBAL.x - row * RUNS * PITCH;
  int own_run = column / PITCH, first_run = own_run / WAYS * WAYS, rank = column % PITCH;
  if (rank >= run_length(own_run)) return;
  Key own = key_at(row, column);

  for (int run = first_run; run < min(first_run + WAYS, RUNS); run++) {
    int count = 0, length = run == own_run ? 0 : run_length(run);
    for (int step = FIRST_STEP; step > 0; step /= 2) {
      Key other = key_at(row, run * PITCH + max(min(count + step, length) - 1, 0));
      // Of equal elements, those of earlier runs go first.
      bool goes_before = other < own || other == own && run < own_run;
      if (goes_before && count + step <= length) count += step;
    }
    rank += count;
  }
  if (rank >= KEEP) return;

  int place = own_run / WAYS * KEEP + rank;
#if HAS_OUT
  out_store(row, place, x_load(row, column));
#endif
{% if indices %}
  indices_store(row, place, {{ "places_load(row, column)" if places else "column" }});
{% endif %}
}
