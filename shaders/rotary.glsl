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
{% for name, count in heads if name != "v" %}

{% for lanes, type in [("", "float"), ("4", "vec4")] %}
{{ type }} weighted{{ lanes }}_{{ name }}(int b, int s, int head, int d) {
  return {{ name }}_load{{ lanes }}(b, s, head, d){{ " * %s_weight_load%s(d)" % (name, lanes) if epsilons else "" }};
}
{% endfor %}

vec4 turned_{{ name }}(int b, int s, int head, int d, int row) {
{% if pairing == "halves" and TABLE_WIDTH is integer and TABLE_WIDTH % 8 == 0 %}
  vec4 own = weighted4_{{ name }}(b, s, head, d);
  if (d >= TABLE_WIDTH) return own;
  bool first = d < TABLE_WIDTH / 2;
  vec4 partner = weighted4_{{ name }}(b, s, head, first ? d + TABLE_WIDTH / 2 : d - TABLE_WIDTH / 2);
  return own * cosine_load4(b, row, d) + (first ? -partner : partner) * sine_load4(b, row, d);
{% elif pairing == "halves" %}
  vec4 result = weighted4_{{ name }}(b, s, head, d);
  for (int i = d; i < min(d + 4, TABLE_WIDTH); i++) {
    bool first = i < TABLE_WIDTH / 2;
    float partner = weighted_{{ name }}(b, s, head, first ? i + TABLE_WIDTH / 2 : i - TABLE_WIDTH / 2);
    result[i - d] = result[i - d] * cosine_load(b, row, i) + (first ? -partner : partner) * sine_load(b, row, i);
  }
  return result;
{% elif pairing == "neighbours" %}
  vec4 own = weighted4_{{ name }}(b, s, head, d);
  int column = d / 8 * 4;  // two texels of a head share one of each table
  vec4 cosine4 = cosine_load4(b, row, column), sine4 = sine_load4(b, row, column);
  vec2 cosines = d % 8 == 0 ? cosine4.xy : cosine4.zw, sines = d % 8 == 0 ? sine4.xy : sine4.zw;
  return own * cosines.xxyy + vec4(-own.y, own.x, -own.w, own.z) * sines.xxyy;
{% else %}
  // Every a' comes first, and then every b'.
  vec4 result = vec4(0.0);
  for (int at = d; at < min(d + 4, D); at++) {
    int i = at % TABLE_WIDTH;
    float first = weighted_{{ name }}(b, s, head, 2 * i), second = weighted_{{ name }}(b, s, head, 2 * i + 1);
    vec2 angle = vec2(cosine_load(b, row, i), sine_load(b, row, i));
    result[at - d] = at < TABLE_WIDTH ? first * angle.x - second * angle.y : first * angle.y + second * angle.x;
  }
  return result;
{% endif %}
}
{% endfor %}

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
