// Rotates each pair (a, b) of a head's elements by its position's angle:
//
//   a' = a cos - b sin        b' = a sin + b cos
//
// q, k: [B, S, heads, D]; cosine, sine: [B, TABLE_ROWS, TABLE_WIDTH].
{% if pairing == "halves" %}
// Partners lie TABLE_WIDTH / 2 apart, and elements past TABLE_WIDTH stay as they are.
{% else %}
// Partners are neighbours, (2i, 2i + 1), and share column i of the tables.
{% endif %}
// One dispatch serves every head of every tensor, and a thread writes one texel.
{% if epsilons %}
// An RMS norm of each head is merged in: its weight scales the elements, and its divisor scales
// the result. A cluster of threads shares a head.
{% include "include/cluster.glsl" %}
{% endif %}
{% set turned = heads | map("first") | reject("equalto", "v") | list %}
{% include "include/rotation.glsl" %}

void main() {
  int texels = {{ "CLUSTER_SIZE" if epsilons else "(D + 3) / 4" }};
  int line = divide(GLOBAL.x, texels), d = 4 * (GLOBAL.x - line * texels);
  int token = divide(line, HEADS), head = line - token * HEADS;
  int b = B == 1 ? 0 : divide(token, S), s = token - b * S;
  bool inside = token < B * S && d < D;
{% if epsilons %}
  vec4 own = vec4(0.0);
  if (inside && head < {{ heads[0][1] }}) own = {{ heads[0][0] }}_load4(b, s, head, d);
{% if heads | length > 1 %}
  else if (inside && head < {{ heads[0][1] + heads[1][1] }}) own = k_load4(b, s, head - {{ heads[0][1] }}, d);
{% endif %}
  float mean_square = cluster_sum(dot(own, own)) / float(D);
{% endif %}
  if (!inside) return;
{% if positions %}
  if (positions_load(s) < 0 || positions_load(s) >= TABLE_ROWS) { fault(); return; }
  int row = int(positions_load(s));
{% else %}
  int row = s;
{% endif %}
{% for name, count in heads %}

  if (head < {{ count }}) {
    vec4 result = {{ "v_load4(b, s, head, d)" if name == "v" else "turned_%s(b, s, head, d, row)" % name }};
{% for normed, epsilon in epsilons if normed == name %}
    result *= inversesqrt(mean_square + {{ "%.9e" % epsilon }});
{% endfor %}
    {{ name }}_out_store4(b, s, head, d, result);
    return;
  }
{% if not loop.last %}
  head -= {{ count }};
{% endif %}
{% endfor %}
}
