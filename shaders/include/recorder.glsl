// What an instrumented shader calls, to log its accesses. gpu/instrumenter.py inserts the calls, and
// runtime/recorder.py sets the buffer up and reads it. The calls have no branches, since those
// make lavapipe take ten times as long to compile the shader.
layout(std430, binding = LAB_BINDING) buffer LabLog {
  // The workgroups that run are every lab_stride-th from lab_first, and lab_extra.
  int lab_stride, lab_first, lab_extra, lab_logged_threads;
  int lab_groups, lab_trusted_barriers, lab_max_turns;
  uint lab_all_events, lab_most_events, lab_idle_threads, lab_first_stopped;
  layout(offset = 48) int lab_watched[LAB_MAX_SITES];
  // A column for each thread. Row 0 ends up with its count, and until then takes what is not kept.
  ivec4 lab_events[];
};

int lab_local = int(gl_LocalInvocationIndex);
int lab_group = int(gl_WorkGroupID.x + gl_NumWorkGroups.x * (gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z));
bool lab_runs = lab_group % lab_stride == lab_first || lab_group == lab_extra;
bool lab_logs = lab_runs && lab_local < lab_logged_threads;
int lab_columns = lab_groups * lab_logged_threads + 1;  // the threads that do not log share the last
int lab_rank = lab_group == lab_extra ? lab_groups - 1 : lab_group / lab_stride;
int lab_column = lab_logs ? lab_rank * lab_logged_threads + lab_local : lab_columns - 1;
int lab_rows = lab_logs ? LAB_MAX_EVENTS / lab_columns : 0;

// Each call that is under way, and each turn of each loop that is, adds a number of its own to the
// path. So threads that run one instruction together have equal paths there.
int lab_path = 0;
int lab_line = 0;  // of the author's: the one that is running, or that called what is
int lab_count = 0, lab_turns = 0, lab_barriers = 0, lab_subgroup_barriers = 0;
bool lab_busy = false;
ivec3 lab_overrun = ivec3(-1);  // the first: its site, its index and its line

void lab_event(const int site, const int x, const int y, const int z, const int w) {
  int watched = lab_watched[site];
  lab_count += watched;  // it counts on past the last row, to tell the room that is needed
  int at = 2 * (lab_count * watched * int(lab_count < lab_rows) * lab_columns + lab_column);
  int thread = lab_group * LAB_THREADS + lab_local;
  int epoch = lab_barriers << 12 | lab_subgroup_barriers & 0xfff;
  lab_events[at] = ivec4(lab_line * LAB_MAX_SITES + site, thread, lab_path, epoch);
  lab_events[at + 1] = ivec4(x, y, z, w);
}

void lab_access(const int site, const int x, const int y, const int z, const int w) {
  lab_busy = true;
  lab_event(site, x, y, z, w);
}

int lab_index(const int site, const int index, const int count) {
  bool inside = uint(index) < uint(count);
  lab_overrun = mix(ivec3(site, index, lab_line), lab_overrun, bvec3(inside || lab_overrun.x >= 0));
  return index * int(inside);
}

// A barrier that some thread misses can hang a GPU, so threads wait only at those known to be safe.
void lab_barrier(const int site) {
  lab_event(site, 0, 0, 0, 0);
  lab_subgroup_barriers = 0;
  if (lab_barriers++ < lab_trusted_barriers) {
    barrier();
    // Never true. Lavapipe runs a short branch even if no thread takes it, unless it holds another.
    if (lab_groups == 0) lab_idle_threads = 0;
  }
}

void lab_subgroup_barrier() { lab_subgroup_barriers++; }

bool lab_turn() { return ++lab_turns < lab_max_turns; }

void lab_end() {
  lab_line = lab_overrun.z;
  if (lab_overrun.x >= 0) lab_event(lab_overrun.x, lab_overrun.y, 0, 0, 0);
  if (lab_turns >= lab_max_turns) atomicMin(lab_first_stopped, uint(lab_group * LAB_THREADS + lab_local));
  if (!lab_busy) atomicAdd(lab_idle_threads, 1u);
  if (!lab_logs) return;
  lab_events[2 * lab_column].x = lab_count;
  atomicAdd(lab_all_events, uint(lab_count));
  atomicMax(lab_most_events, uint(lab_count));
  // The compiler would drop functions that nothing calls yet.
  if (false) lab_access(0, 0, 0, 0, 0), lab_index(0, 0, 0), lab_barrier(0), lab_subgroup_barrier(), lab_turn();
}
