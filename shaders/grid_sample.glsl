// out[n, c, i, j] = x[n, c] at the point grid[n, i, j], blended from TAPS x TAPS neighbours
//
// x: [N, C, H, W]; grid: [N, I, J, 2], holding (across, down) with the image from -1 to 1; out:
// [N, C, I, J]. Outside the image lie zeros, its border, or its reflection.
{% if TAPS == 4 %}
{% include "include/cubic.glsl" %}
{% endif %}

#define SIZE vec2({{ x.shape[3] }}, {{ x.shape[2] }})
// From the image's edge to the centre of its first element. With aligned corners they are one.
#define MARGIN {{ 0.0 if align_corners else 0.5 }}
#define EXTENT (SIZE - 1.0 + 2.0 * MARGIN)

vec2 padded(vec2 point) {
{% if padding == "reflection" %}
  vec2 extent = max(EXTENT, 1.0);
  point = extent - abs(mod(point + MARGIN, 2.0 * extent) - extent) - MARGIN;
{% endif %}
  return {{ "point" if padding == "zeros" else "clamp(point, vec2(0.0), SIZE - 1.0)" }};
}

float element_at(int n, int c, vec2 point) {
  bool inside = all(greaterThanEqual(point, vec2(0.0))) && all(lessThan(point, SIZE));
  return inside ? x_load(n, c, int(point.y), int(point.x)) : 0.0;
}

float element(int n, int c, int i, int j) {
  precise vec2 point = (vec2(grid_load(n, i, j, 0), grid_load(n, i, j, 1)) + 1.0) * (0.5 * EXTENT) - MARGIN;
#if TAPS == 1
  return element_at(n, c, roundEven(padded(point)));
#else
#if TAPS == 2
  point = padded(point);
  vec2 t = fract(point), across = vec2(1.0 - t.x, t.x), down = vec2(1.0 - t.y, t.y);
#else
  vec4 across = cubic_weights(fract(point.x)), down = cubic_weights(fract(point.y));
#endif
  float total = 0.0;
  for (int k = 0; k < TAPS * TAPS; k++) {
    vec2 tap = floor(point) + vec2(k % TAPS, k / TAPS) - float(TAPS / 2 - 1);
    total += across[k % TAPS] * down[k / TAPS] * element_at(n, c, {{ "padded(tap)" if TAPS == 4 else "tap" }});
  }
  return total;
#endif
}

{% include "include/each_element.glsl" %}
