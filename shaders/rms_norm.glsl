// out[row, i] = x[row, i] / sqrt(mean over i of x[row, i]^2 + EPSILON) * weight[i]
//
// x, out: [ROWS, LENGTH]; weight: [LENGTH]. A team of threads shares a row. Squares are summed in
// fp32, so halves above 256 do not overflow.
{% include "include/team.glsl" %}

void main() {
  int row = GROUP.x * (THREADS / LANES) + TEAM;
  // A team past the last row has nothing to read, but must still join the sum.
  int end = row < ROWS ? LENGTH : 0;

  float squares = 0.0;
  for (int i = 4 * LANE; i < end; i += 4 * LANES) {
    vec4 values = x_load4(row, i);
    squares += dot(values, values);
  }
  float scale = inversesqrt(team_sum(squares) / float(LENGTH) + EPSILON);

  for (int i = 4 * LANE; i < end; i += 4 * LANES) {
    out_store4(row, i, x_load4(row, i) * scale{{ " * weight_load4(i)" if weight else "" }});
  }
}
