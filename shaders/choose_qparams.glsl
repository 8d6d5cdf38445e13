// The scale and zero point that map each row of x, and 0, onto the integers LOW to HIGH:
//
//   asymmetric: scale = (max - min) / (HIGH - LOW), zero = LOW - round(min / scale)
//   symmetric:  scale = max(|x|) / ((HIGH - LOW) / 2), zero = the middle
//
// x: [ROWS, LENGTH]; scales, zeros: [ROWS]. A cluster of threads shares a row.
{% if rounded %}
// rounded: [ROWS, LENGTH] is x, quantised with these and turned back into floats.
{% endif %}
{% include "include/cluster.glsl" %}

#define ASYMMETRIC 0
#define SYMMETRIC 1
#define PER_TOKEN 3

void main() {
  int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
  // A cluster past the last row has nothing to read, but must still join the others.
  int end = row < ROWS ? LENGTH : 0;

  float above = 0.0, below = 0.0;
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 values = x_load4(row, i);
    above = max(above, max4(values));
    below = max(below, max4(-values));
  }
  above = cluster_max(above);
  below = cluster_max(below);

#if MAPPING == ASYMMETRIC
  float scale = max(precise_divide(above + below, float(HIGH - LOW)), EPSILON);
  float zero = clamp(float(LOW) + roundEven(precise_divide(below, scale)), float(LOW), float(HIGH));
#elif MAPPING == PER_TOKEN
  float scale = max(precise_divide(above + below, float(HIGH - LOW)), EPSILON);
  above = precise_divide(above, scale);
  below = precise_divide(below, scale);
  precise float zero = (float(LOW) - below) + (float(HIGH) + above) > 0.0 ? float(LOW) + below : float(HIGH) - above;
  zero = roundEven(clamp(zero, float(LOW), float(HIGH)));
#else
#if MAPPING == SYMMETRIC
  float scale = precise_divide(max(above, below), float(HIGH - LOW) / 2.0);
#else
  float scale = max(precise_divide(-below, float(LOW)), precise_divide(above, float(HIGH)));
#endif
  scale = max(scale, EPSILON);
  float zero = trunc(float(HIGH + LOW + 1) / 2.0);
#endif

{% if rounded %}
  float inverse = precise_divide(1.0, scale);
  for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
    vec4 levels = clamp(roundEven(x_load4(row, i) * inverse) + zero, float(LOW), float(HIGH));
    rounded_store4(row, i, (levels - zero) * scale);
  }
{% else %}
  if (THREAD_IN_CLUSTER == 0 && row < ROWS) {
    scales_store(row, scale);
    zeros_store(row, {{ zeros.type }}(zero));
  }
{% endif %}
}
