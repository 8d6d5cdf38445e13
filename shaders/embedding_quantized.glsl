// out[row, k] = (w[t, k] - zeros[t, g]) * scales[t, g], where t = indices[row], g = k / GROUP_SIZE
//
// indices: [ROWS]; scales, zeros: [VOCABULARY, K / GROUP_SIZE]; out: [ROWS, K].
{% if BITS == 4 %}
// w: [VOCABULARY, K / 8] words of eight values, each offset by 8, as a 4-bit linear holds them.
{% else %}
// w: [VOCABULARY, K] bytes.
{% endif %}

float element(int row, int k) {
  {{ indices.type }} index = indices_load(row);
  if (index < 0 || index >= VOCABULARY) {
    fault();
    return 0.0;
  }
  int token = int(index), group = divide(k, GROUP_SIZE);
{% if BITS == 4 %}
  int place = {{ "(k & 7) ^ 1" if high_first else "k & 7" }};
  float value = float((w_load(token, k >> 3) >> 4 * place & 15) - 8);
{% else %}
  float value = float(w_load(token, k));
{% endif %}
  return (value{{ " - float(zeros_load(token, group))" if zeros else "" }}) * scales_load(token, group);
}

{% include "include/each_element.glsl" %}
