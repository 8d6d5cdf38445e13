// `turned_q` and `turned_k` give a texel of a head, rotated by a row of the tables: see rotary.glsl.
{% for name in turned %}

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
